"""The software that runs the users' work, as the monitor sees it."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from muster.autoscaler.engines.base import Engine
    from muster.schemas.config import ClusterConfig


def open_engine(config: ClusterConfig, *, address: str, token: str) -> Engine:
    """`address` is the head's HOST:PORT. Opening calls nothing."""
    if config.engine == "none":
        from muster.autoscaler.engines.none import NoEngine

        return NoEngine()
    from muster.autoscaler.engines.ray.engine import RayEngine

    return RayEngine(address, token if config.token_auth else "")
