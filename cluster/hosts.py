"""Existing hosts, which no launch request reaches: letting the head in, and leaving them as they were."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, cast

from muster.cluster.handle import Handle
from muster.errors import MusterError
from muster.model import Instance, Role
from muster.updater.client import Agent
from muster.updater.transport.base import Transport

if TYPE_CHECKING:
    from muster.providers.local import LocalProvider

_AT_ONCE = 8
_KEYS = '"$HOME"/.ssh/authorized_keys'


def all_hosts(handle: Handle) -> list[Instance]:
    return cast("LocalProvider", handle.provider).all_hosts()


def check_head(handle: Handle) -> None:
    """An existing host is not booting, so there is no use in waiting for one that refuses."""
    handle.connect(_head(handle)).transport.close()


def admit_head(handle: Handle, head: Transport, head_key: str) -> tuple[Instance, ...]:
    """Returns every host, each with its host key pinned."""
    line = shlex.quote(f"{head_key} {_comment(handle)}")
    script = f"umask 077; mkdir -p ~/.ssh; grep -qxF {line} {_KEYS} 2>/dev/null || printf '\\n%s\\n' {line} >>{_KEYS}"
    workers = [host for host in all_hosts(handle) if host.id in handle.config.provider.worker_ips]
    if failures := _on_each(handle, head, workers, lambda transport: _run(transport, script)):
        hint = "Bring it back, or take it out of provider.worker_ips."
        raise MusterError(" ".join(failures), hint, code="host_unreachable")
    return tuple(all_hosts(handle))


def release_hosts(handle: Handle, hosts: Sequence[Instance], *, head_too: bool) -> list[str]:
    """End Muster's own processes. Returns what could not be done."""
    others = f"grep -v {shlex.quote(' ' + _comment(handle).replace('.', '[.]') + '$')} {_KEYS}"
    forget_key = f'[ ! -f {_KEYS} ] || {{ kept=$({others}); printf "%s\\n" "$kept" >{_KEYS}; }}'

    def release(transport: Transport) -> None:
        Agent(transport).leave()
        if head_too:
            _run(transport, forget_key)

    workers = [host for host in hosts if host.role is Role.WORKER and host.host_key]
    try:
        head = handle.connect(_head(handle)).transport
    except MusterError as error:
        return [f"Muster's processes on the head: {error.message}", *_on_each(handle, None, workers, release)]
    with head:
        if head_too:
            Agent(head).leave()  # first, or its monitor would take the workers back
        return _on_each(handle, head, workers, release)


def _head(handle: Handle) -> Instance:
    return next(host for host in all_hosts(handle) if host.role is Role.HEAD)


def _comment(handle: Handle) -> str:
    return f"muster-head-{handle.config.name}"


def _run(transport: Transport, script: str) -> None:
    done = transport.run(f"exec sh -c {shlex.quote(script)}")
    if done.exit_code:
        raise MusterError(f"could not edit authorized_keys: {done.stderr.decode(errors='replace').strip()}")


def _on_each(
    handle: Handle, via: Transport | None, hosts: Sequence[Instance], work: Callable[[Transport], None]
) -> list[str]:
    def attempt(host: Instance) -> str:
        try:
            with handle.connect(host, via=via).transport as transport:
                work(transport)
        except MusterError as error:
            return f"{host.id}: {error.message}"
        return ""

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        return [failure for failure in pool.map(attempt, hosts) if failure]
