"""Counts a cluster's cost at its launch and at its end. The head's own count is read if it answers at once."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from concurrent.futures import Future, wait

from muster.autoscaler.progress import node_status
from muster.cluster.client import ClusterClient
from muster.cluster.cost.history import record_end, record_nodes, record_status
from muster.cluster.cost.report import run_cost
from muster.cluster.head import head_files
from muster.cluster.results import RunCost
from muster.concurrency import in_background
from muster.errors import MusterError
from muster.model import Instance
from muster.status import NodeState, NodeStatus, Status

LAST_COUNT_WAIT_S = 1.5


def record_launch(client: ClusterClient, launched: Collection[Instance], now: float) -> None:
    """Record the start of a run, so that it is counted even if its `up` never finishes."""
    record_nodes(client.store.folder, _rows(client, launched, now), now)


def ask_for_last_count(client: ClusterClient) -> Future[Status | None]:
    """Begin to read the monitor's status. The client must not be one that would prompt for a passphrase."""

    def read() -> Status | None:
        with contextlib.suppress(MusterError):
            head = client.store.known_head()
            if connection := client.connect(head) if head and head.home else client.connect_known_head():
                with connection.transport as transport:
                    live = head_files.read_progress(transport).live_status
                return live.status if live else None
        return None

    return in_background(read)


def record_last_count(client: ClusterClient, asked: Future[Status | None]) -> None:
    if wait([asked], LAST_COUNT_WAIT_S).done and not asked.exception() and (status := asked.result()):
        record_status(client.store.folder, status)


def final_cost(client: ClusterClient, ended: Collection[Instance], now: float) -> RunCost | None:
    """Record the end of a run, given its instances as they were before it, and return its cost if any is known."""
    if client.store.was_launched_with_other_credentials() and not ended:
        return None
    run = record_end(client.store.folder, _rows(client, ended, now), now)
    return run_cost(client.store.folder, run) if run and any(line.usd for line in run.lines) else None


def _rows(client: ClusterClient, instances: Collection[Instance], now: float) -> list[NodeStatus]:
    return [
        node_status(each, NodeState.UNKNOWN, "", since=now, price_per_hour=_price(client, each))
        for each in instances
        if each.alive
    ]


def _price(client: ClusterClient, instance: Instance) -> float | None:
    node_type = client.config.node_types.get(instance.node_type)
    return node_type.price_per_hour if node_type and node_type.price_per_hour is not None else instance.price_per_hour
