"""The launches that the laptop makes itself, and the record that lets it undo them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from muster.autoscaler.monitor.calls import backoff_s
from muster.autoscaler.provisioner import LaunchRequest, Provisioner
from muster.autoscaler.terminator import TeardownAction, Terminator
from muster.autoscaler.unavailable import NoCapacity, cannot_launch, describe
from muster.cluster.client import ClusterClient
from muster.cluster.head.connection import Deadline
from muster.concurrency import in_background, outcome
from muster.constants import HEAD_POLL_S, LAUNCH_REPLAY_DEADLINE_S
from muster.errors import CloudUnavailable, Fallback, LaunchRefused
from muster.events import Note
from muster.model import Instance, InstanceState, Role
from muster.providers import provider_type
from muster.providers.base import EndRefused, LaunchConfig, Prices

T = TypeVar("T")


@dataclass
class LaunchRecord:
    """What one command has started."""

    before: Sequence[Instance]
    launched: list[Instance] = field(default_factory=list)
    resumed: list[Instance] = field(default_factory=list)
    in_doubt: bool = False  # a call got no answer, so it may have started more than is recorded here
    calls: list[Future[Any]] = field(default_factory=list)
    touched: bool = False
    owns_head: bool = False  # then all that the head's monitor starts is this call's doing too

    def call_uninterrupted(self, work: Callable[[], T]) -> T:
        """Make a call that Ctrl-C cannot cut short, only the wait for it, so that its result is never lost."""

        def noting_doubt() -> T:
            try:
                return work()
            except CloudUnavailable:
                self.in_doubt = True
                raise

        self.touched = True
        self.calls.append(future := in_background(noting_doubt))
        return outcome(future)

    @property
    def workers(self) -> list[Instance]:
        return [instance for instance in (*self.resumed, *self.launched) if instance.role is Role.WORKER]


class Launcher:
    """Drives the provisioner from the laptop: it waits for each answer, and records what was started."""

    def __init__(
        self,
        client: ClusterClient,
        launch_config: LaunchConfig,
        record: LaunchRecord,
        head_key: str,
        prices: Callable[[], Prices],
    ) -> None:
        self._client = client
        self._record = record
        self._prices = prices
        self._provisioner = Provisioner(client.provider, client.config, launch_config, head_key)

    def launch_head(self) -> Instance:
        self._record.owns_head = True
        return self.launch(Role.HEAD, self._client.config.head_type, 1)[0]

    def resume_head(self, head: Instance, deadline: Deadline) -> Instance:
        self._record.owns_head = True
        if head.power is InstanceState.STOPPING:
            self._client.report(Note(f"Waiting for {head.id} to finish stopping."))
            patience = Deadline(provider_type(self._client.config).boot_deadline_s(head.instance_type))
            while any(i.id == head.id and i.power is InstanceState.STOPPING for i in self._client.instances()):
                for limit in (deadline, patience):
                    limit.check(f"{head.id} to finish stopping")
                time.sleep(HEAD_POLL_S)
        return self._send(LaunchRequest(head.node_type, time.time(), resume=(head,)))[0]

    def add_workers(self, resume: Sequence[Instance], launch: Mapping[str, int]) -> None:
        """Resume and launch workers. What cannot be had now is left to the monitor; a wrong request is raised."""
        try:
            if resume:
                self._send(LaunchRequest("", time.time(), resume=tuple(resume)))
        except LaunchRefused as error:
            self._client.report(Note(f"Could not resume the stopped workers: {error.message}", warning=True))
        for node_type, count in launch.items():
            with contextlib.suppress(NoCapacity):
                self.launch(Role.WORKER, node_type, count)

    def launch(self, role: Role, node_type: str, count: int) -> list[Instance]:
        """Launch `count` instances, trying each offering once. Raises NoCapacity when none is left."""
        provisioner, now = self._provisioner, time.time()  # held still, so that no back-off ends
        got: list[Instance] = []
        told: set[object] = set()  # one zone's refusal stands for the others'
        while len(got) < count:
            offering = provisioner.next_offering(node_type, now, role)
            if offering is None:
                raise provisioner.unavailable.no_capacity(node_type, provisioner.offerings(node_type, role), now)
            request = provisioner.order(role, node_type, offering, count - len(got), self._prices(), now)
            try:
                if not (instances := self._send(request)):
                    raise LaunchRefused("It ended at once.", fallback=Fallback.OTHER_POOL, cloud_code="ended at once")
                got += instances
            except LaunchRefused as refusal:
                if refusal.fallback is Fallback.NONE:
                    refusal.message = cannot_launch(node_type, offering, refusal)
                    raise
                provisioner.refused(request, refusal, now)
                is_the_error = role is Role.HEAD and provisioner.next_offering(node_type, now, role) is None
                kind = (offering.instance_type, offering.market, refusal.cloud_code)
                if not is_the_error and kind not in told:
                    told.add(kind)
                    self._client.report(Note(f"{describe(offering)} was refused: {refusal.cloud_code}", warning=True))
        return got

    def terminate(self, instances: Sequence[Instance]) -> None:
        """Terminate instances that were there before this command, or raise the cloud's refusal."""
        record, terminator = self._record, Terminator(self._client.provider)
        if ids := [instance.id for instance in instances]:
            result = self._until_answered(lambda: terminator.send(TeardownAction.TERMINATE, ids))
            record.before = [instance for instance in record.before if instance.id not in result.ended]
            if result.refused:
                raise EndRefused("terminate", result.refused)

    def _send(self, request: LaunchRequest) -> list[Instance]:
        def send() -> list[Instance]:
            instances = self._provisioner.send(request)
            (self._record.launched if request.order else self._record.resumed).extend(instances)
            return instances

        return self._until_answered(send)

    def _until_answered(self, call: Callable[[], T]) -> T:
        deadline, failures = time.monotonic() + LAUNCH_REPLAY_DEADLINE_S, 0
        while True:
            try:
                return self._record.call_uninterrupted(call)
            except CloudUnavailable as error:
                if time.monotonic() > deadline:
                    raise
                if not failures:
                    self._client.report(Note(f"{error.message.rstrip('.')}. Trying again.", warning=True))
                failures += 1
                time.sleep(backoff_s(failures))
