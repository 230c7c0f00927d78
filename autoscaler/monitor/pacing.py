"""When a slow call is made: one at a time, with back-off after a failure, and within the cloud's rates."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from muster.autoscaler.monitor.ports import Lane, Ports
from muster.constants import LONGEST_BACKOFF_S
from muster.errors import MusterError

T = TypeVar("T")


def backoff_s(failures: int) -> float:
    return float(min(LONGEST_BACKOFF_S, 0.5 * 2 ** min(failures, 10)))


def _nothing(result: object) -> None:
    pass


class Bucket:
    """The monitor's copy of one of the cloud's rate buckets, so that it waits rather than being throttled."""

    def __init__(self, clock: Callable[[], float], size: int, refill: float) -> None:
        self._clock, self._size, self._refill = clock, size, refill
        self._level, self._at = float(size), clock()

    def available(self) -> int:
        now = self._clock()
        self._level, self._at = min(self._size, self._level + max(0.0, now - self._at) * self._refill), now
        return int(self._level)

    def take(self, count: int = 1) -> bool:
        if self.available() < count:
            return False
        self._level -= count
        return True

    def give_back(self, count: int) -> None:
        self._level += count


class Paced:
    def __init__(self, ports: Ports, lane: Lane, *, backs_off: bool = True) -> None:
        self._ports = ports
        self._lane = lane
        self._backs_off = backs_off
        self._failures = 0
        self._retry_at = 0.0
        self.started_at = float("-inf")
        self.took_s = 0.0
        self.running = False

    def is_due(self, period_s: float = 0.0) -> bool:
        return self.due_in_s(period_s) == 0

    def due_in_s(self, period_s: float) -> float:
        due_at = max(self._retry_at, self.started_at + period_s)
        return float("inf") if self.running else max(0.0, due_at - self._ports.clock())

    def start(
        self,
        work: Callable[[], T],
        done: Callable[[T], None] = _nothing,
        failed: Callable[[MusterError], None] = _nothing,
    ) -> None:
        def succeed(result: T) -> None:
            self._settle(0)
            done(result)

        def fail(error: MusterError) -> None:
            self._settle(self._failures + 1)
            failed(error)

        self.running, self.started_at = True, self._ports.clock()
        self._ports.jobs.start(self._lane, work, succeed, fail)

    def _settle(self, failures: int) -> None:
        now = self._ports.clock()
        self.running, self._failures, self.took_s = False, failures, now - self.started_at
        self._retry_at = now + backoff_s(failures) if failures and self._backs_off else 0.0
