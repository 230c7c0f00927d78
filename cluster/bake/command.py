"""`bake`: images with the file's setup done."""

from __future__ import annotations

import contextlib
import dataclasses
import socket
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from functools import partial

from muster import constants as limit
from muster.autoscaler.terminator import TeardownAction, Terminator
from muster.cluster.bake.images import ImageBuild, choose_builds
from muster.cluster.bake.node import BakeNode
from muster.cluster.client import ClusterClient
from muster.cluster.results import Change, Confirm, Question, count
from muster.cluster.teardown.instances import Teardown
from muster.cluster.up.launch import Launcher, LaunchRecord
from muster.cluster.up.preflight import build_recipes
from muster.cluster.up.rollback import undo_launches
from muster.concurrency import in_background
from muster.errors import ConfigError, Declined, MusterError, UsageError
from muster.events import NodeRows, Note
from muster.model import Instance, Role
from muster.providers import provider_type
from muster.providers.base import BakedImage, PreflightResult
from muster.providers.image_builder import ImageBuilder
from muster.schemas.loading import locate
from muster.updater.files.digests import MountDigests, digest_mounts

_WHAT_STAYS = (
    "Muster's keys and tokens, the host keys and the mounted files are left out of the image. "
    "Whatever the steps themselves wrote stays in, any credentials too."
)


def bake(client: ClusterClient, confirm: Confirm) -> tuple[BakedImage, ...]:
    config = client.config
    builder = provider_type(config).image_builder(config)
    temporary = client.for_config(builder.temporary_cluster())
    digests = digest_mounts(config, client.store.digests_file)
    preflight = builder.without_head(_preflight(temporary))
    builds = choose_builds(config, build_recipes(config, digests), preflight.by_type)
    for build in builds:
        if build.left_out:
            client.report(Note(f"For {build.label}, {build.left_out}", warning=True))
    changes = tuple(change for build in builds for change in _changes(build, preflight))
    if not confirm(Question(f"Bake {count(len(builds), 'image')}?", changes=changes)):
        raise Declined
    with temporary.provider.lock(f"`muster bake` on {socket.gethostname()}"):
        run = _BakeRun(client, temporary, builder, digests, _abandoned(temporary))
        try:
            images = run.bake(preflight, builds)
        finally:
            run.clean_up()
    client.report(Note(_WHAT_STAYS))
    return images


def _preflight(temporary: ClusterClient) -> PreflightResult:
    own_key = not temporary.config.auth.ssh_private_key
    if not own_key:
        temporary.login_key()  # any passphrase is asked for here, on the main thread
    preflight = temporary.provider.preflight((), {}, own_key=own_key)
    if preflight.errors:
        raise ConfigError(temporary.file, locate(temporary.file, preflight.errors))
    return preflight


def _changes(build: ImageBuild, preflight: PreflightResult) -> list[Change]:
    offered = preflight.by_type[build.node_type]
    node = f"a temporary {offered.offerings[0].market} {offered.offerings[0].instance_type} from {offered.image}"
    return [
        Change("launch", f"{node}, to run {count(build.contents.steps, 'step')} for {build.label}"),
        Change("create", f"a private image of it, whose snapshot (up to {offered.disk_gb} GB) bills until removed"),
    ]


def _abandoned(temporary: ClusterClient) -> list[Instance]:
    """Return the nodes of a `bake` that was killed. None of them may be a head."""
    instances = temporary.instances()
    if any(instance.role is Role.HEAD for instance in instances):
        message = f"`bake` needs the name {temporary.config.name} for its nodes, and a cluster has it."
        raise UsageError(message, "Bake under another name with -n: images are found by their steps.")
    return instances


class _BakeRun:
    """One `bake`: it launches a node for each image, makes the images side by side, and ends the nodes."""

    def __init__(
        self,
        client: ClusterClient,
        temporary: ClusterClient,
        builder: ImageBuilder,
        digests: MountDigests,
        abandoned: Sequence[Instance],
    ) -> None:
        self._client = client
        self._temporary = temporary
        self._builder = builder
        self._digests = digests
        self._record = LaunchRecord(abandoned)
        self._nodes: list[BakeNode] = []

    def bake(self, preflight: PreflightResult, builds: Sequence[ImageBuild]) -> tuple[BakedImage, ...]:
        temporary, record = self._temporary, self._record
        Teardown(temporary, lambda instance: TeardownAction.TERMINATE).end(record.before)
        if temporary.login_key_path == temporary.store.login_key_file:
            temporary.store.create_login_key()
        key = temporary.login_key().public
        launcher = Launcher(
            temporary, record.call_uninterrupted(lambda: temporary.provider.prepare(preflight, key)), record, key, dict
        )
        for build in builds:
            self._nodes.append(
                BakeNode(temporary, launcher.launch(Role.WORKER, build.node_type, 1)[0], build, self._digests)
            )
        work = [in_background(partial(self._bake, node, preflight)) for node in self._nodes]
        shown = None
        while True:
            done, going = wait(work, limit.PROGRESS_POLL_S, FIRST_EXCEPTION)
            for future in done:
                future.result()
            if not going:
                return tuple(future.result() for future in work)
            if shown != (shown := NodeRows(tuple(node.row for node in self._nodes))):
                self._client.report(shown)

    def clean_up(self) -> None:
        """End the nodes and remove what they needed. It only warns: there is a result or an earlier error to tell."""
        try:
            advice = "The temporary nodes end themselves within minutes, and `muster gc` removes what is left."
            undo_launches(
                self._temporary, self._record, lambda _: TeardownAction.TERMINATE, [NodeRows(())], advice=advice
            )
        finally:
            for node in self._nodes:
                node.close()

    def _bake(self, node: BakeNode, preflight: PreflightResult) -> BakedImage:
        node.set_up()
        image = self._builder.make_image(preflight, node.instance.id, node.build.contents, node.wait_for)
        self._client.report(Note(f"Baked {image.id} for {node.build.label}."))
        with contextlib.suppress(MusterError):  # `clean_up` asks again
            Terminator(self._temporary.provider).send(TeardownAction.TERMINATE, [node.instance.id])
        node.row = dataclasses.replace(node.row, reason=f"baked {image.id}")
        return image
