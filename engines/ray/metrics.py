"""The series that Ray's Grafana panels expect of an autoscaler. No I/O."""

from __future__ import annotations

from collections import Counter

from muster.engines.base import ClusterSize, Metric
from muster.status import NodeState, Status

ON_THE_WAY = (NodeState.LAUNCHING, NodeState.BOOTING, NodeState.SETTING_UP, NodeState.STARTING)
RECENT_S = 1800.0

_JOINED = (NodeState.READY, NodeState.IDLE, NodeState.DRAINING)


def autoscaler_metrics(status: Status, size: ClusterSize, session: str) -> list[Metric]:
    active = Counter(node.type for node in status.nodes if node.state in _JOINED)
    pending = Counter(node.type for node in status.nodes if node.state in ON_THE_WAY)
    failed_nodes = {(each.type, each.node) for each in status.failures if status.time - each.time < RECENT_S}
    failed = Counter(node_type for node_type, node in failed_nodes if node)
    types = sorted({group.name for group in size.groups} | active.keys() | pending.keys() | failed.keys())

    # A panel adds the pending series to the present one, and shows nothing where either is absent.
    names = {name for group in size.groups for name in group.resources} | status.resources.keys()
    present = {name: status.resources[name].total if name in status.resources else 0.0 for name in names}
    coming = {name: sum(group.resources.get(name, 0) * pending[group.name] for group in size.groups) for name in names}

    def by_type(name: str, text: str, counts: Counter[str]) -> list[Metric]:
        return [Metric(name, text, {"NodeType": each, "SessionName": session}, counts[each]) for each in types]

    def by_resource(name: str, text: str, amounts: dict[str, float]) -> list[Metric]:
        shown = sorted(each for each in amounts if not each.startswith("node:"))
        return [Metric(name, text, {"resource": each, "SessionName": session}, amounts[each]) for each in shown]

    return [
        *by_type("autoscaler_active_nodes", "Nodes that have joined", active),
        *by_type("autoscaler_pending_nodes", "Nodes that are on their way", pending),
        *by_type("autoscaler_recently_failed_nodes", "Nodes that failed or were lost in the last 30 minutes", failed),
        *by_resource("autoscaler_cluster_resources", "Resources of the nodes that have joined", present),
        *by_resource("autoscaler_pending_resources", "Resources of the nodes that are on their way", coming),
    ]
