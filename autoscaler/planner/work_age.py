"""Estimates how long a node's oldest work has run. The engine reports only what each node uses in all."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from muster.autoscaler.planner.shapes import Amounts

MOST_STARTS = 64  # that are remembered for one node


class _Start(NamedTuple):
    time: float
    amounts: Counter[str]


class WorkAge:
    """Takes each rise in one node's usage for a start, and a fall of the same size for its end.

    Work that takes the place of the same amounts between two readings cannot be seen, and so seems older than it is.
    """

    def __init__(self) -> None:
        self._starts: list[_Start] = []  # the oldest first
        self._used: Counter[str] = Counter()

    def observe(self, used: Amounts, now: float) -> None:
        before, after, starts = self._used, Counter(dict(used)), self._starts
        if after == before:
            return
        self._used, ended, left = after, before - after, before
        alike = [start for start in starts if start.amounts == ended]
        if alike and after <= before:
            starts.remove(alike[0])
            return
        while not left <= after or len(starts) >= MOST_STARTS:  # which has ended is unknown, so take the latest
            left = left - starts.pop().amounts
        if started := after - left:
            starts.append(_Start(now, started))

    def oldest_s(self, now: float) -> float:
        return now - self._starts[0].time if self._starts else 0.0
