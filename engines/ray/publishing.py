"""Converts Muster's status to what `ray status` shows, and its limits to what Ray's libraries read. No I/O."""

from __future__ import annotations

from muster.engines.base import ClusterSize
from muster.engines.ray import messages_pb2 as messages
from muster.engines.ray.metrics import ON_THE_WAY
from muster.model import Resources
from muster.status import DemandStatus, NodeStatus, Status, WaitReason

ENGINE_FAILURES_SHOWN = 20  # all that `ray status` prints

# Ray prints each as LaunchFailed. It lists a node that was lost later by itself, as NodeTerminated.
_LAUNCH_FAILURES = ("launch_refused", "step_failed", "never_joined", "unreachable")
_MOST_NODES, _MOST_AMOUNT = 2**31 - 1, 2**63 - 1  # what the fields hold


def to_state(status: Status, *, fails_infeasible: bool) -> messages.AutoscalingState:
    state = messages.AutoscalingState()
    for node in status.nodes:
        if node.state in ON_THE_WAY:
            _add_pending(state, node)
    for failure in [each for each in status.failures if each.code in _LAUNCH_FAILURES][:ENGINE_FAILURES_SHOWN]:
        when = int(failure.time)
        state.failed.add(node_type=failure.type, count=1, reason=_one_line(failure.message), started=when, failed=when)
    for demand in status.demands if fails_infeasible else ():
        # Ray fails the tasks of an infeasible shape, and a shape alone would also match unlabelled ones.
        if demand.reason_code is WaitReason.NO_NODE_TYPE and not demand.labels:
            _add_infeasible(state, demand)
    return state


def to_cluster_config(size: ClusterSize) -> messages.ClusterConfig:
    config = messages.ClusterConfig()
    for group in size.groups:
        most = min(group.most if group.is_fixed else min(group.most, size.max_workers), _MOST_NODES)
        resources = {name: min(int(amount), _MOST_AMOUNT) for name, amount in group.resources.items()}
        config.groups.add(name=group.name, resources=resources, min_count=min(group.least, most), max_count=most)
    for name in {name for group in size.groups for name in group.resources}:
        config.max_resources[name] = min(int(_most_of(name, size)), _MOST_AMOUNT)
    return config


def _most_of(resource: str, size: ClusterSize) -> float:
    """Return how much of a resource there is when `max_workers` goes to the types that have the most of it."""
    total, slots = 0.0, size.max_workers
    for group in sorted(size.groups, key=lambda group: -group.resources.get(resource, 0)):
        count = group.most if group.is_fixed else min(group.most, slots)
        total += count * group.resources.get(resource, 0)
        slots -= 0 if group.is_fixed else count
    return total


def _add_pending(state: messages.AutoscalingState, node: NodeStatus) -> None:
    types = {"instance_type": node.instance_type, "node_type": node.type}
    if node.id:
        details = f"{node.state}: {node.reason}" if node.reason else str(node.state)
        state.pending.add(**types, instance_id=node.id, ip=node.private_ip or "", details=_one_line(details))
    else:
        state.launches.add(**types, count=1, time=int(node.since))  # Ray counts entries, not their `count`


def _add_infeasible(state: messages.AutoscalingState, demand: DemandStatus) -> None:
    if demand.kind == "gang":
        state.infeasible_placement_groups.add(requests=[_request(bundle) for bundle in demand.bundles])
    elif demand.kind == "request":
        state.infeasible_constraints.add().requests.add(request=_request(demand.resources), count=demand.count)
    else:
        state.infeasible.append(_request(demand.resources))


def _request(resources: Resources) -> messages.ResourceRequest:
    return messages.ResourceRequest(resources=resources)


def _one_line(text: str) -> str:
    """Make text safe for Ray's status, which the dashboard splits at the word `Resources`."""
    return " ".join(text.encode(errors="replace").decode().split()).replace("Resources", "resources")
