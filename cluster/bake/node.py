"""Brings one temporary node to the point where an image can be made of it."""

from __future__ import annotations

import dataclasses
import shlex
import time
from collections.abc import Callable
from concurrent.futures import Future

from muster import constants as limit
from muster.autoscaler.progress import describe_step, node_status, step_failure
from muster.cluster.bake.images import ImageBuild
from muster.cluster.client import ClusterClient
from muster.cluster.head import monitor_install
from muster.cluster.head.connection import Deadline, HeadConnection
from muster.cluster.up.wait import error_for
from muster.concurrency import in_background
from muster.errors import MusterError
from muster.model import Instance
from muster.providers import provider_type
from muster.status import NodeState
from muster.updater.client import Agent
from muster.updater.files.digests import MountDigests
from muster.updater.files.sync import push_mounts
from muster.updater.paths import MONITOR_DIR, host_path
from muster.updater.plan import NodePlan, NodeReport, Progress, Recipe, Safeguards
from muster.updater.transport.base import Transport

_RENEWALS_PER_LEASE = 5


class BakeNode:
    """One temporary node. It ends itself at a deadline, which is put off for as long as this process lives."""

    def __init__(self, temporary: ClusterClient, instance: Instance, build: ImageBuild, digests: MountDigests) -> None:
        self.instance = instance
        self.build = build
        self.row = node_status(instance, NodeState.BOOTING, since=time.time())
        self._temporary = temporary
        self._digests = digests
        self._connection = HeadConnection(temporary, instance, None, Deadline(None), "the temporary node")
        self._recipe = Recipe()
        self._renewed_at = 0.0  # by the node's clock

    def set_up(self) -> None:
        self._connection.wait_for_ssh(
            provider_type(self._temporary.config).boot_deadline_s(self.instance.instance_type)
        )
        report = self._renew(self._connection.call(lambda transport: Agent(transport).install()))
        monitor = self._in_background(_install_monitor if self.build.for_head else lambda transport: None)
        report = self._follow(report, self._in_background(self._push), "copying files")
        self._recipe = self.build.recipe
        report = self._follow(self._renew(report), monitor, "installing the monitor")
        self._show("removing keys and mounted files")
        self._renew(report)
        in_container = self._recipe.docker is not None
        mounted = [host_path(path, in_container=in_container) for path in self._digests.files]
        self._connection.call(lambda transport: Agent(transport).scrub_for_image(mounted))
        self.close()

    def wait_for(self, what: str) -> None:
        self._show(f"waiting for {what}")

    def close(self) -> None:
        self._connection.close()

    def _in_background(self, work: Callable[[Transport], None]) -> Future[None]:
        return in_background(lambda: self._connection.call(work))

    def _push(self, transport: Transport) -> None:
        in_container = self.build.recipe.docker is not None
        push_mounts(transport, self._temporary.config.files, in_container=in_container, report=self._temporary.report)

    def _follow(self, report: NodeReport, background: Future[None], doing: str) -> NodeReport:
        """Show progress until the plan's steps and the background work are done."""
        while True:
            if report.progress is Progress.FAILED and report.step:
                failure = step_failure(self.instance, report.step, report.time)
                hint = "Correct the command and run `muster bake` again."
                if self._temporary.config.secrets:
                    hint += " `bake` sets no secrets: if this step needs one, name it in the command."
                raise error_for(dataclasses.replace(failure, hint=hint), "node")
            if background.done():
                background.result()
                if report.progress is Progress.DONE:
                    return report
            self._show(describe_step(report) or doing)
            # Without a plan, the node has rebooted.
            due = report.time - self._renewed_at > limit.BAKE_LEASE_S / _RENEWALS_PER_LEASE
            if due or report.progress is Progress.EMPTY:
                report = self._renew(report)
            else:
                time.sleep(limit.PROGRESS_POLL_S)
                report = self._connection.call(lambda transport: Agent(transport).report())

    def _renew(self, latest: NodeReport) -> NodeReport:
        self._renewed_at = latest.time
        safeguards = Safeguards(on_ec2=True, deadline=latest.time + limit.BAKE_LEASE_S)
        plan = NodePlan(
            "bake", self.instance.id, self._recipe, user_env=self._temporary.config.env, safeguards=safeguards
        )
        return self._connection.call(lambda transport: Agent(transport).submit(plan))

    def _show(self, reason: str) -> None:
        if reason != self.row.reason:
            self.row = node_status(self._connection.instance, NodeState.SETTING_UP, reason, since=time.time())


def _install_monitor(transport: Transport) -> None:
    """Install the monitor with its bytecode, so that a head from the image starts it at once."""
    monitor_install.install(transport, embedded=False)
    python, libraries = monitor_install.build_environment(transport)
    argv = [python, "-I", "-S", "-m", "compileall", "-qq", "-j0", libraries, f"{MONITOR_DIR}/code"]
    done = transport.run(shlex.join(argv), timeout=limit.MONITOR_INSTALL_TIMEOUT_S)
    if done.exit_code not in (0, 1):  # 1: some library has a file for another Python
        detail = done.stderr.decode(errors="replace").strip()
        raise MusterError("Could not compile the monitor.", "Check that the node's disk has room.", detail=detail)
