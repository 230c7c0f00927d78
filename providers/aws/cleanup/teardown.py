"""Removes what `prepare` made for one cluster, as soon as its instances allow."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path

from muster.concurrency import in_background
from muster.constants import AWS_NEW_ID_S
from muster.errors import CloudRefused
from muster.model import Instance, InstanceState, Role
from muster.providers.aws import lock, names
from muster.providers.aws.api import codes
from muster.providers.aws.api.client import AwsClient
from muster.providers.aws.api.retries import attempts
from muster.providers.aws.cleanup import leftovers
from muster.providers.aws.instances import ClusterInstances
from muster.providers.base import CleanupResult
from muster.providers.inventory import ClusterResource

CLEANUP_S = 600.0
CLEANUP_POLL_S = 2.0
CLEANUP_GRACE_S = 15.0  # for a terminated instance to be listed as ending


def cleanup(
    aws: AwsClient,
    instances: ClusterInstances,
    cluster: str,
    waiting: Callable[[str], None],
    new: Collection[str],
    state_dir: Path | None,
) -> CleanupResult:
    """Remove the cluster's key pair, group, volumes, roles and stale lock, side by side.

    `new` names the kinds that this process has made, which EC2 may not list yet. `state_dir` identifies this machine
    to a lock, and is None when this process holds the lock itself.
    """
    listing = in_background(lambda: _once_ending(instances))
    ended = in_background(lambda: _once_ended(instances, listing.result(), waiting))

    def clear(what: str, find: Callable[[], list[ClusterResource]], *, after_end: bool = False) -> CleanupResult:
        try:
            for _ in attempts(AWS_NEW_ID_S if what in new else 0):
                found = [item for item in find() if item.cluster == cluster and item.kind != "lock"]
                if found:
                    break
        except CloudRefused as error:
            return CleanupResult(left=(f"any {what}: {error.message}. {error.hint}".strip(),))
        if staying := [instance.id for instance in listing.result() if instance.exists]:
            why = f"{staying[0]} has not ended, and needs it. Run `muster down --terminate`."
            return CleanupResult(left=tuple(f"{item}: {why}" for item in found))
        if after_end and found:
            ended.result()
        done = leftovers.remove_all(aws, [item for item in found if not item.keep], CLEANUP_S, waiting)
        return CleanupResult(done.removed, done.left, tuple(item.bill for item in found if item.keep))

    def volumes() -> list[ClusterResource]:
        ended.result()
        return leftovers.find_volumes(aws, cluster)

    def stale_lock() -> CleanupResult:
        try:
            return lock.clear(aws, cluster, state_dir, waiting) if state_dir else CleanupResult()
        except CloudRefused as error:
            return CleanupResult(left=(f"any lock: {error.message}. {error.hint}".strip(),))

    work = [
        in_background(stale_lock),
        in_background(lambda: clear("key pair", lambda: leftovers.find_keys(aws, cluster))),
        in_background(lambda: clear("security group", lambda: leftovers.find_groups(aws, cluster), after_end=True)),
        in_background(lambda: clear("volume", volumes)),
        *(in_background(partial(clear, "IAM role", partial(_role, aws, cluster, role))) for role in Role),
    ]
    listing.result()
    parts = [future.result() for future in work]
    return CleanupResult(
        removed=tuple(line for part in parts for line in part.removed),
        left=tuple(dict.fromkeys(line for part in parts for line in part.left)),
        kept=tuple(line for part in parts for line in part.kept),
    )


def _role(aws: AwsClient, cluster: str, role: Role) -> list[ClusterResource]:
    with codes.ignoring(*codes.DENIED):
        return leftovers.find_role(aws, names.role_name(cluster, aws.region, role))
    return []  # `up` reads a profile before making it, so this user cannot have made one


def _once_ending(instances: ClusterInstances) -> list[Instance]:
    """List the instances once none runs. A listing may be a little behind the call that ended one."""
    members: list[Instance] = []
    for _ in attempts(CLEANUP_GRACE_S):
        members = instances.members()
        if not any(instance.exists for instance in members):
            break
    return members


def _once_ended(instances: ClusterInstances, members: Sequence[Instance], waiting: Callable[[str], None]) -> None:
    told = 0
    for tried in attempts(CLEANUP_S, CLEANUP_POLL_S):
        members = instances.members() if tried else members
        ending = sum(instance.power is InstanceState.SHUTTING_DOWN for instance in members)
        if not ending:
            return
        if ending != told:
            waiting(f"{ending} instance{'s' if ending > 1 else ''} to end")
            told = ending
