"""Works out a worker's phase from what has been observed, and says in words what is wrong with it. Pure."""

from __future__ import annotations

from muster.autoscaler.monitor.phases import SILENT_S, WorkerPhase
from muster.autoscaler.monitor.rollout import has_joined, is_behind
from muster.autoscaler.monitor.state import ClusterState
from muster.autoscaler.monitor.worker import Worker
from muster.autoscaler.progress import describe_step
from muster.constants import EXPLAIN_WAIT_AFTER_S
from muster.errors import Unreachable
from muster.model import InstanceState
from muster.updater.plan import NodeReport, Progress

UPDATE_ERRORS_TO_FAIL = 3


def observed_phase(state: ClusterState, worker: Worker) -> tuple[WorkerPhase, str]:
    """Return the phase of a worker that is not being removed, with the reason to show. The first match decides."""
    report, listed = worker.seen.report, worker.seen.engine_node is not None
    if report and report.rebooting:
        return WorkerPhase.REBOOTING, "rebooting"
    if worker.silent_s(state.now) >= SILENT_S:
        return WorkerPhase.SILENT, "silent; trying to restart it"
    if has_failed(state, worker):
        if worker.ssh.failure is None:  # the setup controller is finding out why
            return worker.phase, worker.reason
        if report and (listed or (state.engine.snapshot is None and report.start_stamp)):
            return WorkerPhase.READY, f"still on its old setup: {worker.ssh.failure.message}"
        return WorkerPhase.FAILED, f"{worker.ssh.failure.message}; kept for a corrected `muster up`"
    if report is None or report.progress is Progress.EMPTY:
        return (WorkerPhase.READY, "") if listed else _before_plan(state, worker)
    if report.progress is Progress.DONE:
        return _after_start(state, worker, report)
    if report.progress is Progress.RUNNING:
        return WorkerPhase.STARTING if worker.is_starting else WorkerPhase.SETTING_UP, describe_step(report)
    if listed:
        return WorkerPhase.READY, "waiting for the rest of its update"
    return WorkerPhase.WAITING, describe_step(report)


def _before_plan(state: ClusterState, worker: Worker) -> tuple[WorkerPhase, str]:
    if worker.ssh.connected:
        return WorkerPhase.SETTING_UP, "getting its files and steps"
    if worker.seen.report is None and worker.applied.plan_id:
        return WorkerPhase.WAITING, "waiting for its next report"
    if worker.phase is WorkerPhase.LAUNCHING and worker.instance.power is InstanceState.PENDING:
        return WorkerPhase.LAUNCHING, ""
    explain = state.now - worker.since >= 2 * EXPLAIN_WAIT_AFTER_S
    return WorkerPhase.BOOTING, why_no_ssh(worker) if explain else "waiting for SSH"


def _after_start(state: ClusterState, worker: Worker, report: NodeReport) -> tuple[WorkerPhase, str]:
    if has_joined(state, worker):
        return WorkerPhase.READY, ""
    if state.engine.snapshot is None or not state.head.stamp or is_behind(state, worker):
        return WorkerPhase.WAITING, "waiting for the head"
    if worker.applied.joined_stamp == report.start_stamp:
        return WorkerPhase.MISSING, "waiting to see it in the cluster again"
    return (
        WorkerPhase.JOINING,
        f"not joined yet: {why_not_joined(state, worker)}" if worker.ssh.diagnosis else "joining",
    )


def update_has_failed(worker: Worker) -> bool:
    """Say whether giving a worker its files and plan has failed too often to go on trying."""
    return worker.ssh.errors >= UPDATE_ERRORS_TO_FAIL and not isinstance(worker.ssh.error, Unreachable | None)


def has_failed(state: ClusterState, worker: Worker) -> bool:
    """Say whether a step of its present plan has failed, or it could not be given that plan."""
    report = worker.seen.report
    step_failed = report is not None and report.progress is Progress.FAILED and not is_behind(state, worker)
    return step_failed or update_has_failed(worker)


def why_no_ssh(worker: Worker) -> str:
    error = worker.ssh.error
    return error.with_hint if error else "waiting for SSH"


def why_not_joined(state: ClusterState, worker: Worker) -> str:
    engine, diagnosis = state.desired.engine, worker.ssh.diagnosis
    if diagnosis is None:
        return f"it has not joined {engine.label}"
    if said := engine.join_error(diagnosis.output):
        return said
    if diagnosis.port == "timed out":
        return (
            f"it cannot reach {engine.label}'s port on the head; security groups must allow all traffic between nodes"
        )
    if diagnosis.port == "refused":
        return (
            f"nothing listens on {engine.label}'s port at the head's address; compare the ports in the start commands"
        )
    return f"it can reach the head, but its start commands did not make it join {engine.label}"
