"""Tells the users' drivers when workers are added, removed or lost."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable

from muster.autoscaler.monitor.state import ClusterState
from muster.status import Failure

PERIOD_S = 6.0  # changes within this time share a line; Ray holds back one that resembles another of the last 5 s
LOSSES_NAMED = 3

_LOSSES = ("reclaimed", "lost", "silent", "engine_died")


class AnnouncementsController:
    def __init__(self, state: ClusterState, tell_drivers: Callable[[str], None]) -> None:
        self._state = state
        self._tell_drivers = tell_drivers
        self._members: dict[str, str] | None = None  # the type of each worker that drivers know of, by id
        self._failures = set(state.checkpoint.failures)
        self._told_at = float("-inf")

    def reconcile(self) -> None:
        state = self._state
        read_at, listed_at = state.engine.read_at, state.cloud.listed_at
        if read_at is None or listed_at is None or (self._members is None and read_at <= listed_at):
            return  # a new monitor must not announce the workers that it finds
        losses = [each for each in state.checkpoint.failures if each.code in _LOSSES and each not in self._failures]
        if not losses and state.now - self._told_at < PERIOD_S:
            return
        members = {worker.id: worker.node_type for worker in state.workers.values() if worker.seen.engine_node}
        known, self._members = members if self._members is None else self._members, members
        self._failures = set(state.checkpoint.failures)
        changes = [
            f"{verb} {_count_types(types)}."
            for verb, types in (
                ("Added", [members[key] for key in members.keys() - known.keys()]),
                ("Removed", [known[key] for key in known.keys() - members.keys()]),
            )
            if types
        ]
        if sentences := _describe(losses) + changes + ([f"Workers now: {len(members)}."] if changes else []):
            self._tell_drivers(" ".join(sentences))
            self._told_at = state.now


def _count_types(types: Iterable[str]) -> str:
    return ", ".join(f"{count} x {name}" for name, count in sorted(Counter(types).items()))


def _describe(losses: list[Failure]) -> list[str]:
    named = [
        f"{each.message}." if each.node in each.message else f"{each.node}: {each.message}."
        for each in losses[:LOSSES_NAMED]
    ]
    return named + (["`muster status` lists more losses."] if losses[LOSSES_NAMED:] else [])
