"""The head's queue, as a command reads it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from muster.autoscaler.jobs.model import Queue
from muster.autoscaler.jobs.store import find_job
from muster.cluster.client import ClusterClient
from muster.cluster.head import head_files
from muster.cluster.head.head_files import HeadView
from muster.cluster.remote.reconnect import with_head
from muster.errors import NotReady
from muster.status import JobStatus
from muster.updater.transport.base import Transport

T = TypeVar("T")

ANSWER_DEADLINE_S = 120.0
MONITOR_IS_DOWN = "The monitor is not running, so no job starts and none is seen to end."
START_THE_MONITOR = "`muster up --no-restart` starts it."


def on_head(client: ClusterClient, work: Callable[[Transport], T]) -> T:
    """Return the result of `work`, which is run again whenever the connection is lost."""
    results = []
    with_head(client, lambda connection: results.append(work(connection.transport)))
    return results[-1]


def look_up(transport: Transport, view: HeadView, wanted: str) -> JobStatus:
    """Return the job with this id, or the newest with this name. Raises UsageError if there is none."""
    return find_job(view.queue or Queue(), wanted, lambda path: head_files.read_bytes(transport, path))


def require_monitor(view: HeadView) -> None:
    if view.live_status is None:
        raise NotReady(MONITOR_IS_DOWN, START_THE_MONITOR)
    if not view.live_status.takes_requests:
        hint = "`muster up --no-restart` upgrades it without disturbing the nodes."
        raise NotReady("This cluster's monitor is from a Muster that has no jobs.", hint)
