"""Has each node clear what old jobs have left on it."""

from __future__ import annotations

from collections.abc import Iterable

from muster.autoscaler.jobs.model import Queue
from muster.autoscaler.monitor.calls import Callee, RepeatedCall
from muster.autoscaler.monitor.interfaces import MonitorIO
from muster.autoscaler.monitor.state import ClusterState
from muster.updater.jobs import Keep

CODE_KEPT = 10  # the latest finished jobs keep their copy of the workdir
LEAST_PERIOD_S = 30.0
HEAD_PERIOD_S = 3600.0  # also with no job ending, for what was too new to clear the last time


class ClearingController:
    def __init__(self, state: ClusterState, io: MonitorIO, queue: Queue) -> None:
        self._state = state
        self._io = io
        self._queue = queue
        self._calls: dict[str, RepeatedCall] = {}
        self._due: set[str] = set()

    def job_ended(self, nodes: Iterable[str]) -> None:
        self._due |= {self._state.spec.head.id, *nodes}

    def reconcile(self) -> None:
        state, head = self._state, self._state.spec.head.id
        self._due &= {head, *state.workers}
        self._calls = {key: call for key, call in self._calls.items() if key == head or key in state.workers}
        for node_id in {head, *self._due} if self._queue.recent else ():
            call = self._calls.setdefault(node_id, RepeatedCall(self._io.calls, self._io.clock, Callee.JOBS))
            if call.is_due(LEAST_PERIOD_S if node_id in self._due else HEAD_PERIOD_S):
                self._due.discard(node_id)
                self._clear(node_id, call)

    def _clear(self, node_id: str, call: RepeatedCall) -> None:
        spec, queue, worker = self._state.spec, self._queue, self._state.workers.get(node_id)
        node = worker.target if worker else spec.head
        kept = {record.status.id: record.snapshot for record in queue.recent[-CODE_KEPT:]}
        kept |= {job.id: job.spec.snapshot for job in queue.jobs}
        keep = Keep(tuple(kept), queue.next_id, tuple(sorted(set(kept.values()) - {""})))
        call.start(lambda: self._io.jobs.clear(spec, node, keep, spec.config.docker_for(node)))
