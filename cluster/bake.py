"""`bake`: images with the file's setup done."""

from __future__ import annotations

import contextlib
import dataclasses
import socket
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from functools import partial

from muster import constants as limit
from muster.cluster.background import in_background
from muster.cluster.bake_jobs import Job, choose_jobs
from muster.cluster.bake_node import BakeNode
from muster.cluster.down import conclude
from muster.cluster.handle import Handle
from muster.cluster.inspection import build_recipes
from muster.cluster.launching import Launcher, Ledger
from muster.cluster.results import Change, Confirm, Question, count
from muster.cluster.sweep import Fate, Sweep
from muster.errors import CloudRefused, ConfigError, Declined, MusterError, UsageError
from muster.model import Instance, NodeRows, Note, Role
from muster.providers.aws import baking
from muster.providers.base import BakedImage, Survey
from muster.schemas.loading import locate
from muster.updater.files.digests import MountDigests, digest_mounts

_WHAT_STAYS = (
    "Muster's keys and tokens, the host keys and the mounted files are left out of the image. "
    "Whatever the steps themselves wrote stays in, any credentials too."
)


def bake(handle: Handle, confirm: Confirm) -> tuple[BakedImage, ...]:
    config = handle.config
    if config.provider.type != "aws":
        message = f"The {config.provider.type} provider has no machine images to bake."
        raise UsageError(message, "`bake` needs provider.type: aws.", code="unsupported")
    bakery = handle.for_config(baking.bakery(config))
    digests = digest_mounts(config, handle.store.digests_file)
    survey = _survey(bakery)
    jobs = choose_jobs(config, build_recipes(config, digests), survey.supplies)
    for job in jobs:
        if job.left_out:
            handle.report(Note(f"For {job.label}, {job.left_out}", warning=True))
    changes = tuple(change for job in jobs for change in _changes(job, survey))
    if not confirm(Question(f"Bake {count(len(jobs), 'image')}?", changes=changes)):
        raise Declined
    with bakery.provider.lock(f"`muster bake` on {socket.gethostname()}"):
        run = _Run(handle, bakery, digests, _abandoned(bakery))
        try:
            images = run.bake(survey, jobs)
        finally:
            run.clear_up()
    handle.report(Note(_WHAT_STAYS))
    return images


def _survey(bakery: Handle) -> Survey:
    own_key = not bakery.config.auth.ssh_private_key
    if not own_key:
        bakery.login_key()  # any passphrase is asked for here, on the main thread
    survey = bakery.provider.survey((), {}, own_key=own_key)
    if errors := [problem for problem in survey.problems if problem.severity == "error"]:
        raise ConfigError(bakery.file, locate(bakery.file, errors))
    return baking.headless(survey)


def _changes(job: Job, survey: Survey) -> list[Change]:
    supply = survey.supplies[job.node_type]
    node = f"a temporary {supply.offerings[0].instance_type} from {supply.image}"
    return [
        Change("launch", f"{node}, to run {count(job.contents.steps, 'step')} for {job.label}"),
        Change("create", f"a private image of it, whose snapshot (up to {supply.disk_gb} GB) bills until removed"),
    ]


def _abandoned(bakery: Handle) -> list[Instance]:
    """The nodes of a `bake` that was killed. None of them is a head."""
    instances = bakery.instances()
    if any(instance.role is Role.HEAD for instance in instances):
        message = f"`bake` needs the name {bakery.config.name} for its nodes, and a cluster has it."
        raise UsageError(message, "Bake under another name with -n: images are found by their steps.")
    return instances


class _Run:
    def __init__(self, handle: Handle, bakery: Handle, digests: MountDigests, abandoned: Sequence[Instance]) -> None:
        self._handle = handle
        self._bakery = bakery
        self._digests = digests
        self._ledger = Ledger(abandoned)
        self._nodes: list[BakeNode] = []

    def bake(self, survey: Survey, jobs: Sequence[Job]) -> tuple[BakedImage, ...]:
        bakery, ledger = self._bakery, self._ledger
        Sweep(bakery, lambda instance: Fate.TERMINATE).end(ledger.before)
        if bakery.login_key_path == bakery.store.login_key_file:
            bakery.store.create_login_key()
        key = bakery.login_key().public
        launcher = Launcher(bakery, ledger.shield(lambda: bakery.provider.prepare(survey, key)), ledger, key, dict)
        for job in jobs:
            self._nodes.append(BakeNode(bakery, self._launch(launcher, job), job, self._digests))
        work = [in_background(partial(self._bake, node, survey)) for node in self._nodes]
        shown = None
        while True:
            done, going = wait(work, limit.PROGRESS_POLL_S, FIRST_EXCEPTION)
            for future in done:
                future.result()
            if not going:
                return tuple(future.result() for future in work)
            if shown != (shown := NodeRows(tuple(node.row for node in self._nodes))):
                self._handle.report(shown)

    def clear_up(self) -> None:
        """It raises nothing of its own: there is a result, or an earlier error, to tell."""
        ledger, sweep = self._ledger, Sweep(self._bakery, lambda instance: Fate.TERMINATE)

        def end() -> tuple[str, ...]:
            sweep.report(NodeRows(()))
            sweep.end(ledger.launched)
            for node in self._nodes:
                node.close()
            wait(ledger.calls, limit.LAUNCH_REPLAY_DEADLINE_S)
            if ledger.in_doubt:
                sweep.expect_more(limit.SWEEP_DOUBT_S)
            sweep.end(ledger.launched)
            return conclude(self._bakery, sweep).left

        try:
            left = sweep.see_through(end)
        except MusterError as error:
            left = (f"the temporary nodes, which end themselves within minutes: {error.message}",)
        for item in left:
            sweep.report(Note(f"Could not remove {item.rstrip('.')}. `muster gc` removes what is left.", warning=True))

    def _launch(self, launcher: Launcher, job: Job) -> Instance:
        before = len(self._ledger.launched)
        launcher.add_workers((), {job.node_type: 1})
        if len(self._ledger.launched) == before:
            hint = "Try again later, or give the type more instance_types or zones."
            raise CloudRefused(f"EC2 has no capacity for a node of {job.node_type}.", hint, code="no_capacity")
        return self._ledger.launched[-1]

    def _bake(self, node: BakeNode, survey: Survey) -> BakedImage:
        node.set_up()
        image = baking.make_image(self._handle.config, survey, node.instance.id, node.job.contents, node.wait_for)
        self._handle.report(Note(f"Baked {image.id} for {node.job.label}."))
        with contextlib.suppress(MusterError):  # `clear_up` asks again
            self._bakery.provider.terminate([node.instance.id])
        node.row = dataclasses.replace(node.row, reason=f"baked {image.id}")
        return image
