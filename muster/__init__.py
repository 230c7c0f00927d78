"""Muster launches and autoscales Ray clusters on EC2."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from muster.constants import VERSION

if TYPE_CHECKING:
    from muster.cluster.api import Cluster
    from muster.cluster.results import UpOptions
    from muster.errors import MusterError

__all__ = ["Cluster", "MusterError", "UpOptions"]
__version__ = VERSION

_HOMES = {"Cluster": "muster.cluster.api", "MusterError": "muster.errors", "UpOptions": "muster.cluster.results"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'muster' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
