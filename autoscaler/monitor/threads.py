"""Runs slow calls on threads, and brings their results back to the loop."""

from __future__ import annotations

import functools
import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from muster.autoscaler.monitor.ports import Lane
from muster.constants import NODE_THREADS
from muster.errors import MusterError

T = TypeVar("T")

_WIDTHS = {Lane.CLOUD: 10, Lane.ENGINE: 6, Lane.NODES: NODE_THREADS}


class ThreadJobs:
    def __init__(self, wake: threading.Event) -> None:
        self._wake = wake
        self._pools = {lane: ThreadPoolExecutor(width, lane.name) for lane, width in _WIDTHS.items()}
        self._results: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def start(
        self, lane: Lane, work: Callable[[], T], done: Callable[[T], None], failed: Callable[[MusterError], None]
    ) -> None:
        def run() -> None:
            try:
                self._results.put(functools.partial(done, work()))
            except MusterError as error:
                self._results.put(functools.partial(failed, error))
            except Exception as error:  # a fault in one job must not stop the monitor from ending nodes
                logging.getLogger("muster.monitor").exception("A fault in Muster itself")
                self._results.put(functools.partial(failed, MusterError(f"Internal error: {error!r}")))
            self._wake.set()

        self._pools[lane].submit(run)

    def finish(self) -> bool:
        count = self._results.qsize()
        for _ in range(count):
            self._results.get()()
        return count > 0
