"""The head and the workers as `status` lists them. Pure."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from muster.autoscaler.busy import describe_busy
from muster.autoscaler.monitor.phases import PHASES, WorkerPhase
from muster.autoscaler.monitor.rollout import is_current
from muster.autoscaler.monitor.state import ClusterState
from muster.autoscaler.monitor.worker import Worker
from muster.autoscaler.progress import describe_step, node_status, step_failure, step_state
from muster.constants import JOIN_DEADLINE_S
from muster.engines.snapshot import EngineNode
from muster.model import Market, Role
from muster.status import BusyReason, NodeState, NodeStatus, Usage
from muster.updater.plan import NodeReport, Progress


def head_row(state: ClusterState) -> NodeStatus:
    head, instance = state.head, state.cloud.head or state.spec.head
    shown, reason = _head_state(state)
    return node_status(
        instance,
        shown,
        reason,
        since=head.started_at if shown is NodeState.READY else state.spec.started_at,
        price_per_hour=state.price_of(instance),
        current=bool(head.stamp),
        kept_by="the head is never removed",
        **_live_fields(head.engine_node, head.report, head.busy),
    )


def _head_state(state: ClusterState) -> tuple[NodeState, str]:
    head, report, engine = state.head, state.head.report, state.desired.engine
    if report is None or report.progress is Progress.EMPTY:
        return NodeState.FAILED, "it has not been started since it booted; run `muster up`"
    if head.restart_at is not None:
        return (
            NodeState.FAILED,
            f"{engine.label} has died; it is restarted in {max(0.0, head.restart_at - state.now):.0f} s",
        )
    if report.progress is Progress.FAILED and report.step:
        message = step_failure(state.spec.head, report.step, state.now).message
        return (
            (NodeState.READY, f"still on its old setup: {message}") if head.engine_node else (NodeState.FAILED, message)
        )
    if report.progress is not Progress.DONE:
        return step_state(report), describe_step(report)
    if head.engine_node and (state.engine.read_at or 0.0) >= head.started_at:
        return NodeState.READY, ""
    if state.now - head.started_at < JOIN_DEADLINE_S and not head.joined:
        return NodeState.STARTING, f"waiting for {engine.label} to answer" if engine.has_scheduler else "joining"
    return NodeState.FAILED, state.engine.error or f"{engine.label} answers, but the head's own node has left it"


def worker_row(state: ClusterState, worker: Worker, *, kept_by: str, stuck: str) -> NodeStatus:
    """Return a worker's row. `stuck` says why it still runs, if it should have ended."""
    seen, node, shown, reason = worker.seen, worker.seen.engine_node, PHASES[worker.phase].shown_as, worker.reason
    if stuck:
        shown, reason = NodeState.FAILED, f"still running, as the cloud refuses to end it: {stuck}"
    elif worker.termination and worker.termination.has_failed:
        shown = NodeState.FAILED
    elif worker.phase is WorkerPhase.READY and node and node.draining:
        shown, reason = NodeState.DRAINING, "the engine is draining it"
    elif worker.phase is WorkerPhase.READY and node and not seen.busy:
        shown = NodeState.IDLE
    ran, skipped = (seen.report.steps_run, seen.report.steps_skipped) if seen.report else (0, 0)
    if worker.applied.attempt != state.spec.attempt:
        ran, skipped = 0, ran + skipped
    return node_status(
        worker.instance,
        shown,
        reason,
        since=max(worker.since, seen.busy_changed_at) if worker.phase is WorkerPhase.READY else worker.since,
        price_per_hour=state.price_of(worker.instance),
        current=is_current(state, worker),
        steps_run=ran,
        steps_skipped=skipped,
        kept_by=kept_by,
        **_live_fields(node, seen.report, seen.busy),
    )


def _live_fields(node: EngineNode | None, report: NodeReport | None, busy: tuple[BusyReason, ...]) -> dict[str, Any]:
    return {
        "usage": total_usage([node] if node else []),
        "busy": busy,
        "activity": describe_busy(busy, node),
        "disk_used_fraction": report.disk_used_fraction if report else None,
    }


def absent_rows(state: ClusterState) -> list[NodeStatus]:
    """Return the nodes that are ordered and have no instance yet, then the stopped ones."""
    rows, resuming = [], set()
    for request in state.checkpoint.launches.values():
        offering = request.order.offering if request.order else None
        resuming |= {instance.id for instance in request.resume}
        ordered = NodeStatus(
            "",
            Role.WORKER,
            request.node_type,
            NodeState.LAUNCHING,
            instance_type=offering.instance_type if offering else "",
            market=offering.market if offering else Market.ON_DEMAND,
            zone=offering.zone if offering else "",
            since=request.ordered_at,
            current=False,
        )
        rows += [ordered] * state.unfilled(request)
    return rows + [node_status(i, NodeState.STOPPED) for i in state.cloud.stopped.values() if i.id not in resuming]


def total_usage(nodes: Iterable[EngineNode]) -> dict[str, Usage]:
    sums: dict[str, tuple[float, float]] = {}
    for node in nodes:
        for name, amount in node.total.items():
            if amount and not name.startswith("node:"):
                used, total = sums.get(name, (0.0, 0.0))
                sums[name] = (used + amount - node.available[name], total + amount)
    return {name: Usage(round(used, 4), round(total, 4)) for name, (used, total) in sorted(sums.items())}
