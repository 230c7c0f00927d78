"""Staying with the head across lost connections."""

from __future__ import annotations

import time
from collections.abc import Callable

from muster.cluster.handle import Handle, Link
from muster.constants import RECONNECT_DEADLINE_S, RECONNECT_PAUSE_S
from muster.errors import CloudUnavailable, Obstacle, Unreachable
from muster.model import Note


def with_head(handle: Handle, work: Callable[[Link], None]) -> None:
    """Runs `work` again on a new connection each time that it loses one. The first must succeed at once."""
    link = handle.connect_head()
    while True:
        try:
            with link.transport:
                return work(link)
        except Unreachable:
            handle.report(Note("Lost the connection to the head. Trying again.", warning=True))
        link = _reconnect(handle)
        handle.report(Note("Connected again."))


def _reconnect(handle: Handle) -> Link:
    # Counted in tries, so that the time a laptop spends asleep does not use it up.
    for _ in range(int(RECONNECT_DEADLINE_S / max(RECONNECT_PAUSE_S, 1))):
        time.sleep(RECONNECT_PAUSE_S)
        try:
            return handle.connect_head()
        except CloudUnavailable:
            continue
        except Unreachable as error:
            if error.obstacle in (Obstacle.HOST_KEY_CHANGED, Obstacle.KEY_REJECTED):
                raise
    return handle.connect_head()
