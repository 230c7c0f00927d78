"""`ls` and `gc`: everything of Muster's in a region, with no cluster file."""

from __future__ import annotations

from dataclasses import dataclass

from muster.cluster.results import Confirm, agree
from muster.model import Reporter, ignore
from muster.providers.base import BakedImage


@dataclass(frozen=True)
class ClusterRow:
    name: str
    running: int
    stopped: int
    age_s: float
    cost_per_hour: float | None
    head_ip: str | None


@dataclass(frozen=True)
class Listing:
    region: str
    clusters: tuple[ClusterRow, ...]
    images: tuple[BakedImage, ...]
    leftovers: int  # how many things `gc` would remove


@dataclass(frozen=True)
class Collected:
    region: str
    found: tuple[str, ...]  # in words
    removed: tuple[str, ...] = ()
    left: tuple[str, ...] = ()  # what could not be removed; the command then fails


def list_clusters(region: str | None) -> Listing:
    """With no region, the SDK's own setting applies."""
    raise NotImplementedError


def collect_garbage(
    region: str | None,
    *,
    images: bool = False,
    dry_run: bool = False,
    confirm: Confirm = agree,
    report: Reporter = ignore,
) -> Collected:
    """Shows what belongs to no cluster through `confirm`, then removes it. `images` includes baked images."""
    raise NotImplementedError
