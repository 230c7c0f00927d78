"""Carries out an intent: machines, then the head's setup, then the wait."""

from __future__ import annotations

import time
from collections.abc import Sequence

from muster import constants as limit
from muster.cluster import head_setup
from muster.cluster.background import in_background
from muster.cluster.handle import Handle
from muster.cluster.head_link import Deadline, HeadLink
from muster.cluster.head_setup import Handover
from muster.cluster.inspection import Facts
from muster.cluster.intent import Intent
from muster.cluster.launching import Launcher, Ledger
from muster.cluster.results import UpOptions, UpResult
from muster.cluster.waiting import Ready, Watch, booting_rows
from muster.model import Instance
from muster.providers.base import Blueprint
from muster.updater.plan import Phase


class Convergence:
    def __init__(
        self, handle: Handle, facts: Facts, intent: Intent, options: UpOptions, deadline: Deadline, checks_s: float
    ) -> None:
        self._handle = handle
        self._facts = facts
        self._intent = intent
        self._options = options
        self._deadline = deadline
        self._phases = {"checks": checks_s}
        self._lap_at = time.monotonic()
        self._head: HeadLink | None = None
        self._handover: Handover | None = None
        self.ledger = Ledger(facts.instances)

    @property
    def monitor_runs(self) -> bool:
        monitor = self._handover.monitor if self._handover else None
        return monitor is not None and monitor.done() and monitor.exception() is None

    def converge(self) -> UpResult:
        handle, intent = self._handle, self._intent
        blueprint = self.ledger.shield(self._prepare)
        began = time.monotonic()
        self._head = head = self._start_machines(blueprint)
        self._lap("checks" if intent.head_runs else "launch")
        equipping = in_background(lambda: head_setup.equip(handle, blueprint, head))

        def seen(listing: Sequence[Instance]) -> None:
            if equipping.done():
                equipping.result()
            self._show(listing)

        was_up = intent.head_runs and bool(head.instance.host_key)
        head.wait_for_ssh(limit.OLD_HEAD_DEADLINE_S if was_up else limit.BOOT_DEADLINE_S, seen)
        self._lap("boot")
        running_s = 0.0 if intent.head_runs else time.monotonic() - began
        self._handover = handover = head_setup.hand_over(
            handle, head, self._facts, blueprint, intent.rollout, self.ledger.workers, running_s
        )
        self._lap("files")
        ready = Watch(handle, head, handover, [equipping], self._deadline).until_ready(workers=self._options.wait)
        return self._result(head.instance, handover, ready)

    def close(self) -> None:
        if self._head:
            self._head.close()

    def _prepare(self) -> Blueprint:
        handle = self._handle
        public_key = ""
        if handle.config.provider.type == "aws":
            if handle.login_key_path == handle.store.login_key_file:
                handle.store.create_login_key()
            public_key = handle.login_key().public
        return handle.provider.prepare(self._facts.survey, public_key)

    def _start_machines(self, blueprint: Blueprint) -> HeadLink:
        handle, facts, intent = self._handle, self._facts, self._intent
        secrets = facts.secrets or handle.store.new_secrets()
        handle.store.keep_secrets(secrets)
        launcher = Launcher(handle, blueprint, self.ledger, secrets.head_key_public, facts.prices)
        useless = [*intent.old_heads, *(() if intent.head_runs else intent.outdated)]
        if useless:
            self.ledger.shield(lambda: handle.provider.terminate([instance.id for instance in useless]))
            self.ledger.before = [instance for instance in self.ledger.before if instance not in useless]
        if intent.head and intent.head_runs:
            head, link = (facts.link.instance, facts.link) if facts.link else (intent.head, None)
        else:
            handle.store.forget_head()
            head, link = (
                launcher.resume_head(intent.head, self._deadline) if intent.head else launcher.launch_head(),
                None,
            )
            self._show([])
        # A stopped head has a key that this machine may not know, and new workers would not let it in.
        knows_key = facts.secrets is not None or intent.head is None
        if (not intent.head_runs and knows_key) or handle.config.provider.type == "local":
            launcher.add_workers(intent.resume, dict(intent.launch))
            self._show([])
        return HeadLink(handle, head, link, self._deadline)

    def _show(self, listing: Sequence[Instance]) -> None:
        listed = {instance.id: instance for instance in listing if instance.alive}
        started = [*self.ledger.resumed, *self.ledger.launched]
        if started and not self._intent.head_runs:
            self._handle.report(booting_rows([listed.get(instance.id, instance) for instance in started]))

    def _lap(self, name: str, now: float | None = None) -> None:
        now = now or time.monotonic()
        self._phases[name] = self._phases.get(name, 0.0) + now - self._lap_at
        self._lap_at = now

    def _result(self, head: Instance, handover: Handover, ready: Ready) -> UpResult:
        report = ready.report
        restarted = report.start_stamp != handover.stamp_before
        self._lap("setup", ready.head_done_at)
        starting_s = min(self._phases["setup"], report.phase_s.get(Phase.START, 0.0)) if restarted else 0.0
        self._phases |= {"setup": self._phases["setup"] - starting_s, "start": starting_s}
        self._lap("workers")
        # The agent's counts are for its plan, which an unchanged `up` gives it a second time.
        steps_run = report.steps_run - handover.steps_before
        return UpResult(
            cluster=self._handle.config.name,
            head_ip=self._handle.address(head) or head.private_ip,
            nodes=ready.bulletin.status.nodes,
            launched=len(
                {node.id for node in ready.bulletin.status.nodes if node.id} - {i.id for i in self._facts.instances}
            ),
            steps_run=steps_run,
            steps_skipped=report.steps_skipped + handover.steps_before,
            restarted=restarted and bool(handover.stamp_before),
            cost_per_hour=ready.bulletin.status.cost.per_hour,
            total_s=round(sum(self._phases.values()), 2),
            phases={name: round(seconds, 2) for name, seconds in self._phases.items()},
        )
