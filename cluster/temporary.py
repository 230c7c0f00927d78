"""A cluster for one job: `run`, and the Python API's context manager."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from muster.cluster.down import end_cluster
from muster.cluster.handle import Handle
from muster.cluster.remote.copy import fetch
from muster.cluster.results import Confirm, UpOptions
from muster.cluster.sweep import Fate
from muster.cluster.up import up
from muster.constants import DEFAULT_RUN_MAX_HOURS
from muster.errors import MusterError
from muster.model import Instance, Market, Note, Role


def start(handle: Handle, options: UpOptions, confirm: Confirm) -> Handle:
    """If this process is killed, max_hours ends the cluster, and leaves no disk behind."""
    config = handle.config
    handle.config = dataclasses.replace(
        config,
        provider=dataclasses.replace(config.provider, cache_stopped_nodes=False),
        limits=dataclasses.replace(config.limits, max_hours=config.limits.max_hours or DEFAULT_RUN_MAX_HOURS),
    )
    up(handle, options, confirm=confirm, disposable=True)
    return handle


def finish(handle: Handle, fate: Callable[[Instance], Fate] = lambda instance: Fate.TERMINATE) -> None:
    handle.report(Note(f"Ending {handle.config.name}."))
    head = handle.store.known_head()  # ending it needs no listing, which the cloud may be slow to give
    result = end_cluster(handle, [head] if head and handle.config.provider.type == "aws" else handle.instances(), fate)
    if result.left:
        hint = f"Run `muster down --terminate -n {handle.config.name}` on the file."
        raise MusterError(f"Could not remove: {', '.join(result.left)}.", hint, code="leftovers")


def run(
    handle: Handle,
    job: Callable[[Handle], int],
    results: Sequence[tuple[str, str]],
    options: UpOptions,
    confirm: Confirm,
) -> int:
    start(handle, options, confirm)
    lost = None
    try:
        exit_code = job(handle)
        lost = _fetch_all(handle, results)
    finally:
        if lost is None:
            finish(handle)
    if lost is None:
        return exit_code
    finish(handle, _keep_head)
    name = handle.config.name
    raise MusterError(
        f"The command exited with code {exit_code}, but {lost.message}",
        f"The head is kept, with its disk. `muster up -n {name}` resumes it, and `muster down --terminate -n {name}` "
        "ends it.",
        code="fetch_failed",
        detail=lost.detail,
    )


def _fetch_all(handle: Handle, results: Sequence[tuple[str, str]]) -> MusterError | None:
    """One that fails does not keep the others from being fetched."""
    lost = None
    for remote, local in results:
        try:
            fetch(handle, remote, local)
        except MusterError as error:
            lost = lost or MusterError(f"{remote} could not be fetched: {error.message}", detail=error.detail)
        except OSError as error:
            lost = lost or MusterError(f"{remote} could not be fetched: {error}")
    return lost


def _keep_head(instance: Instance) -> Fate:
    """A spot head cannot be stopped, so it runs on until max_hours."""
    if instance.role is Role.WORKER:
        return Fate.TERMINATE
    return Fate.KEEP if instance.market is Market.SPOT else Fate.STOP
