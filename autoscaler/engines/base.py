"""What the monitor asks of the software that runs the users' work."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from muster.autoscaler.snapshot import Member, Snapshot
from muster.model import Instance, Resources, Status
from muster.updater.plan import NodeReport


@dataclass(frozen=True)
class StartedNode:
    """A node whose start commands have finished. An engine with no registry of its own builds on these."""

    instance: Instance
    resources: Resources
    labels: Mapping[str, str]
    report: NodeReport


@dataclass(frozen=True)
class NodeWiring:
    """What an engine needs on a node. The fields are NodePlan's."""

    env: Mapping[str, str] = field(default_factory=dict)
    start_env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict, repr=False)
    leave_commands: tuple[str, ...] = ()
    work_patterns: tuple[str, ...] = ()


class Engine(Protocol):
    """Calls have short timeouts, raise EngineDown, and are safe from several threads."""

    def read(self, started: Sequence[StartedNode], now: float) -> Snapshot: ...

    def drain_idle(self, member: Member) -> str | None:
        """Ask a worker to leave if it has no work. Returns the engine's objection, or None if it is leaving."""

    def drain_by(self, member: Member, deadline: float | None, why: str) -> None:
        """Send a worker no new work. Nothing is killed at the deadline."""

    def publish(self, status: Status) -> None:
        """Show pending nodes, failures and hopeless demand in the engine's own tools."""

    def tell_drivers(self, text: str) -> None: ...

    def running_jobs(self) -> int: ...

    def announce_metrics(self, address: str) -> None: ...
