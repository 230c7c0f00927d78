"""Work beside the main thread, which stays free to take Ctrl-C."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")

SIGNAL_CHECK_S = 0.2  # on Windows, an endless wait cannot be interrupted


def in_background(work: Callable[[], T]) -> Future[T]:
    """On a daemon thread: an executor's threads would hold up the exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # noqa: BLE001 - raised again by Future.result
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def outcome(future: Future[T]) -> T:
    while not wait([future], SIGNAL_CHECK_S).done:
        pass
    return future.result()
