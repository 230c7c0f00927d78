"""The planner's input (a policy and nodes) and its output (a plan)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from muster.model import Resources
from muster.status import DemandStatus, WaitReason


@dataclass(frozen=True)
class Blocked:
    """Why a type cannot be bought just now."""

    code: WaitReason  # no_capacity, setup_failing or budget
    sentence: str


@dataclass(frozen=True)
class Mismatch:
    """What was expected of a node that then joined with less, or with other labels."""

    node_id: str
    resources: Resources
    labels: Mapping[str, str]


@dataclass(frozen=True)
class NodeTypePolicy:
    """A node type, as the planner sees it."""

    name: str
    resources: Resources
    labels: Mapping[str, str] = field(default_factory=dict)
    min_workers: int = 0
    max_workers: int = 0
    held: int = 0  # by `muster scale`
    idle_timeout_s: float = 300.0
    priority: int = 0
    price_per_hour: float | None = None
    blocked: Blocked | None = None
    alternatives: tuple[NodeTypePolicy, ...] = ()  # the type in other zones or markets, for work that selects those
    mismatch: Mismatch | None = None  # with one, `resources` and `labels` are already corrected


@dataclass(frozen=True)
class Policy:
    """The limits and targets of the whole cluster, and its worker types."""

    node_types: tuple[NodeTypePolicy, ...]  # the worker types, in the file's order
    min_workers: int = 0
    max_workers: int = 0
    upscaling_speed: float | None = None
    target_utilization_fraction: float | None = None


@dataclass(frozen=True)
class Node:
    """A machine that is, or will be, in the cluster."""

    id: str
    node_type: str
    total: Resources
    available: Resources  # all of `total` while it is pending
    labels: Mapping[str, str] = field(default_factory=dict)
    placement_groups: frozenset[str] = frozenset()
    is_head: bool = False
    pending: bool = False  # ordered, and not joined yet
    leaving: bool = False  # offers nothing and fills no minimum, but counts toward the maximum
    idle_s: float = 0.0  # zero while it is busy
    stuck: bool = False  # pending, with no work and no step that advances
    unchanged_s: float = 0.0  # how long its usage has stayed as it is
    activity: str = ""


@dataclass(frozen=True)
class Launch:
    """Nodes of one type to launch."""

    node_type: str
    count: int
    reason: str
    variant: int = 0  # 0 for the type itself, and N for its Nth alternative
    for_selector: bool = False  # the work selects labels, so a node from another zone or market may not do


class RemovalCause(Enum):
    """Why the planner removes a node."""

    IDLE = "idle"  # for longer than its timeout
    STUCK = "stuck"  # before it joined, and nothing needs it any more
    OVER_MAX_WORKERS = "over_max_workers"  # its type's, or the cluster's
    TYPE_REMOVED = "type_removed"  # from the cluster file
    SLOT_NEEDED = "slot_needed"  # waiting work needs its place under max_workers for another type


@dataclass(frozen=True)
class Removal:
    """A node to remove. It is always idle or pending."""

    id: str
    node_type: str
    cause: RemovalCause
    reason: str  # for people to read


@dataclass(frozen=True)
class Plan:
    """What to launch and remove, and why everything else waits or stays."""

    launches: tuple[Launch, ...] = ()
    removals: tuple[Removal, ...] = ()
    waiting: tuple[DemandStatus, ...] = ()  # every demand, grouped by shape and reason
    kept: Mapping[str, str] = field(default_factory=dict)  # by node id: why it stays
