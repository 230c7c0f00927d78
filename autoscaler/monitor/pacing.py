"""Repeating a slow call, one at a time, with back-off after a failure."""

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
        now = self._ports.clock()
        return not self.running and now >= self._retry_at and now - self.started_at >= period_s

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
