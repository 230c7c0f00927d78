"""A cluster for one job: `run`, and the Python API's context manager."""

from __future__ import annotations

import contextlib
import dataclasses
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from muster.cluster.down import end_cluster
from muster.cluster.handle import Handle
from muster.cluster.remote.copy import fetch
from muster.cluster.results import Confirm, UpOptions
from muster.cluster.signals import unwinding_on_sigterm
from muster.cluster.sweep import Fate
from muster.cluster.up import up
from muster.constants import DEFAULT_RUN_MAX_HOURS
from muster.errors import MusterError, Unreachable
from muster.model import Instance, Market, Note, Role


@dataclass
class Farewell:
    """What becomes of each instance when the cluster's block ends."""

    fate: Callable[[Instance], Fate] = lambda instance: Fate.TERMINATE


@contextlib.contextmanager
def temporary_cluster(handle: Handle, options: UpOptions, confirm: Confirm) -> Iterator[Farewell]:
    """Torn down on every path. If this process is killed, max_hours ends the cluster, and leaves no disk behind."""
    config = handle.config
    handle.config = dataclasses.replace(
        config,
        provider=dataclasses.replace(config.provider, cache_stopped_nodes=False),
        limits=dataclasses.replace(config.limits, max_hours=config.limits.max_hours or DEFAULT_RUN_MAX_HOURS),
    )
    if not config.limits.max_hours:
        handle.report(Note(f"The cluster lasts {DEFAULT_RUN_MAX_HOURS:g} h at most; limits.max_hours changes that."))
    farewell = Farewell()
    with unwinding_on_sigterm(), contextlib.ExitStack() as teardown:
        up(
            handle,
            options,
            confirm=confirm,
            disposable=True,
            on_ready=lambda: teardown.callback(lambda: _finish(handle, farewell.fate)),
        )
        yield farewell


def _finish(handle: Handle, fate: Callable[[Instance], Fate]) -> None:
    head = handle.store.known_head()  # ending it needs no listing, which the cloud may be slow to give
    instances = [*filter(None, [head])] if handle.config.provider.type == "aws" else handle.instances()
    result = end_cluster(handle, instances, fate, announce=True)
    if result.left:
        hint = f"Run `muster down --terminate {_arguments(handle)}`."
        raise MusterError(f"Could not remove: {', '.join(result.left).rstrip('.')}.", hint, code="leftovers")


def run(
    handle: Handle,
    job: Callable[[Handle], int],
    results: Sequence[tuple[str, str]],
    options: UpOptions,
    confirm: Confirm,
) -> int:
    with temporary_cluster(handle, options, confirm) as farewell:
        try:
            exit_code = job(handle)
        except Unreachable as error:
            if not results:
                raise
            lost = MusterError(f"The connection was lost before anything was fetched: {error.message}")
        else:
            if (unfetched := _fetch_all(handle, results)) is None:
                return exit_code
            message = f"The command exited with code {exit_code}, but {unfetched.message}"
            lost = MusterError(message, detail=unfetched.detail)
        farewell.fate = _keep_head
    kept = (
        "The head is a spot instance, which cannot be stopped: it and its minimum workers run until limits.max_hours."
        if handle.store.known_head()
        else f"The head is stopped and kept, and its disk still bills. `muster up {_arguments(handle)}` resumes it."
    )
    hint = f"{kept} `muster down --terminate {_arguments(handle)}` ends it."
    raise MusterError(lost.message, hint, code="fetch_failed", detail=lost.detail)


def _arguments(handle: Handle) -> str:
    return shlex.join([handle.file, "-n", handle.config.name])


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
