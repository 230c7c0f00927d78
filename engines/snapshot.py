"""What an engine says of a cluster at one moment."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from muster.model import Resources

Strategy = Literal["PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"]

# NAME_group_ID, or NAME_group_BUNDLE_ID. Only the id's form tells it from a custom resource such as GPU_group_a.
_RESERVED_RESOURCE = re.compile(r".+_group_(?:\d+_)?([0-9a-f]{36})")


def reserving_group(resource: str) -> str | None:
    """Return the id of the placement group that a resource is reserved for, or None for an ordinary resource."""
    match = _RESERVED_RESOURCE.fullmatch(resource) if "_group_" in resource else None
    return match[1] if match else None


@dataclass(frozen=True)
class LabelRule:
    """A label that must have one of `values`, or none of them if `negated`."""

    key: str
    values: tuple[str, ...]
    negated: bool = False


@dataclass(frozen=True)
class Shape:
    """What one task, actor or bundle asks for."""

    resources: Resources
    selectors: tuple[tuple[LabelRule, ...], ...] = ()  # alternatives, preferred first; none: any node


@dataclass(frozen=True)
class Demand:
    """Waiting tasks or actors of one shape."""

    shape: Shape
    count: int
    moving: bool = field(default=False, compare=False)  # its queue got shorter lately; DemandFilter sets it


@dataclass(frozen=True)
class PlacementGroup:
    """A placement group's bundles that are not placed yet."""

    id: str
    strategy: Strategy
    bundles: tuple[Shape, ...]


@dataclass(frozen=True)
class EngineNode:
    """A live node of the engine."""

    instance_id: str  # empty when it was started without Muster's variables
    engine_id: str
    ip: str
    total: Resources  # without the engine's bookkeeping resources for placement groups
    available: Resources  # has every key of `total`
    labels: Mapping[str, str] = field(default_factory=dict)
    placement_groups: frozenset[str] = frozenset()  # the groups with a bundle here
    idle_s: float = 0.0  # zero while it is busy
    activity: str = ""
    is_head: bool = False
    draining: bool = False

    @property
    def reservable(self) -> Resources:
        """Return the resources that work claims, and so what holding the whole node takes."""
        unclaimed = ("node:", "object_store_memory")
        return {name: amount for name, amount in self.total.items() if amount and not name.startswith(unclaimed)}


@dataclass(frozen=True)
class Needs:
    """Everything that waits for resources, or asks for them."""

    demands: tuple[Demand, ...] = ()
    placement_groups: tuple[PlacementGroup, ...] = ()
    requested: tuple[Demand, ...] = ()  # a total capacity, not extra demand


@dataclass(frozen=True)
class Snapshot:
    """The engine's nodes and demand."""

    session: str  # changes when the engine restarts
    members: tuple[EngineNode, ...] = ()
    needs: Needs = Needs()
    demand_lag_s: float = math.inf  # how long work that has started can still show as waiting, if that is known
