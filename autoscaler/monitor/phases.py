"""A worker's phases: where each may lead, how long it may last, and what happens then."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from muster.autoscaler.busy import ENGINE_DOWN_BUSY_S, SILENT_NODE_BUSY_S
from muster.constants import BOOT_DEADLINE_S, JOIN_DEADLINE_S
from muster.status import NodeState

SILENT_S = 30.0  # without a report
SETUP_DEADLINE_S = 3 * 3600.0


class WorkerPhase(Enum):
    LAUNCHING = auto()  # the cloud has accepted it
    BOOTING = auto()  # it runs, and has no plan
    REBOOTING = auto()  # it has said so, and has not been heard since
    SETTING_UP = auto()
    WAITING = auto()  # for the head, or for the head's engine to answer
    STARTING = auto()  # its start commands run
    JOINING = auto()  # they have finished, and the engine does not list it yet
    READY = auto()
    MISSING = auto()  # it had joined, and the engine lists it no more
    FAILED = auto()  # an update broke it, and a corrected file may mend it
    SILENT = auto()
    DRAINING = auto()  # it takes no new work
    TERMINATING = auto()  # the cloud is being asked to end it


class NextStep(Enum):
    """What the lifecycle controller does when a deadline passes. None of them ends a busy node."""

    TERMINATE = auto()
    RESTART_ENGINE = auto()
    MARK_SILENT = auto()
    REPORT_STUCK = auto()


@dataclass(frozen=True)
class PhaseRule:
    shown_as: NodeState
    leads_to: frozenset[WorkerPhase]
    deadline_s: float
    next_step: NextStep
    failure_code: str = ""  # what is recorded when the deadline passes


_P = WorkerPhase
_REMOVED = frozenset({_P.DRAINING, _P.TERMINATING})
# An update, a reboot or a restart of the head can take a worker that has its plan to any of these.
_ONWARD = frozenset(_P) - {_P.LAUNCHING, _P.BOOTING}
_REBOOT = _ONWARD | {_P.BOOTING}

# The deadline counts from entering the phase; for READY and DRAINING, from the latest report.
PHASES = {
    _P.LAUNCHING: PhaseRule(NodeState.LAUNCHING, _REBOOT, BOOT_DEADLINE_S, NextStep.TERMINATE, "unreachable"),
    _P.BOOTING: PhaseRule(NodeState.BOOTING, _ONWARD, BOOT_DEADLINE_S, NextStep.TERMINATE, "unreachable"),
    _P.REBOOTING: PhaseRule(NodeState.BOOTING, _REBOOT, BOOT_DEADLINE_S, NextStep.TERMINATE, "silent"),
    _P.SETTING_UP: PhaseRule(NodeState.SETTING_UP, _ONWARD, SETUP_DEADLINE_S, NextStep.TERMINATE, "step_failed"),
    _P.WAITING: PhaseRule(NodeState.STARTING, _REBOOT, ENGINE_DOWN_BUSY_S, NextStep.TERMINATE),
    _P.STARTING: PhaseRule(NodeState.STARTING, _ONWARD, 900.0, NextStep.TERMINATE, "never_joined"),
    _P.JOINING: PhaseRule(NodeState.STARTING, _REBOOT, JOIN_DEADLINE_S, NextStep.TERMINATE, "never_joined"),
    _P.READY: PhaseRule(NodeState.READY, _REBOOT, SILENT_S, NextStep.MARK_SILENT),
    _P.MISSING: PhaseRule(NodeState.STARTING, _REBOOT, 5.0, NextStep.RESTART_ENGINE, "engine_died"),
    _P.FAILED: PhaseRule(NodeState.FAILED, _REBOOT, 1800.0, NextStep.TERMINATE),
    _P.SILENT: PhaseRule(NodeState.FAILED, _REBOOT, SILENT_NODE_BUSY_S - SILENT_S, NextStep.TERMINATE, "silent"),
    _P.DRAINING: PhaseRule(NodeState.DRAINING, _REMOVED | {_P.SILENT, _P.WAITING}, SILENT_S, NextStep.MARK_SILENT),
    _P.TERMINATING: PhaseRule(NodeState.DRAINING, _REMOVED, 300.0, NextStep.REPORT_STUCK),
}
