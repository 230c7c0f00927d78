"""Staying with the head across lost connections."""

from __future__ import annotations

import time
from collections.abc import Callable

from muster.cluster.client import KEY_FAILURES, ClusterClient, NodeConnection
from muster.constants import RECONNECT_DEADLINE_S
from muster.errors import CloudUnavailable, Unreachable
from muster.events import Note

RECONNECT_PAUSE_S = 2.0


def with_head(client: ClusterClient, work: Callable[[NodeConnection], None]) -> None:
    """Run `work` again on a new connection each time that it loses one. The first must succeed at once."""
    connection = client.connect_head()
    while True:
        try:
            with connection.transport:
                return work(connection)
        except Unreachable:
            client.report(Note("Lost the connection to the head. Trying again.", warning=True))
        connection = _reconnect(client)
        client.report(Note("Connected again."))


def _reconnect(client: ClusterClient) -> NodeConnection:
    # Counted in tries, so that the time a laptop spends asleep does not use it up.
    for _ in range(int(RECONNECT_DEADLINE_S / max(RECONNECT_PAUSE_S, 1))):
        time.sleep(RECONNECT_PAUSE_S)
        try:
            return client.connect_head()
        except CloudUnavailable:
            continue
        except Unreachable as error:
            if error.failure in KEY_FAILURES:
                raise
    return client.connect_head()
