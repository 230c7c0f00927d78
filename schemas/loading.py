"""From a path to a checked config: the one way in."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from muster.model import Problem
from muster.schemas.config import ClusterConfig


@dataclass(frozen=True)
class Overrides:
    """What the command line changes in a file."""

    name: str | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    min_workers: int | None = None
    max_workers: int | None = None


@dataclass(frozen=True)
class Checked:
    file: str
    problems: tuple[Problem, ...]
    config: ClusterConfig | None  # None when any problem is an error
    document: Mapping[str, Any] | None  # defaults filled and legacy forms converted, in today's key names


def check(path: str | os.PathLike[str], overrides: Overrides, *, launching: bool = False) -> Checked:
    """Every problem of a file. With `launching`, what would break a launch is an error, not a warning."""
    raise NotImplementedError


def load_existing(path: str | os.PathLike[str], overrides: Overrides) -> ClusterConfig:
    """Enough of a file to find and reach its running cluster, quickly, even if the rest no longer validates."""
    raise NotImplementedError
