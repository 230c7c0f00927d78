"""Doing one thing on every running node at once."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from muster.cluster.handle import Handle, Link
from muster.cluster.remote.execute import Job, Running
from muster.cluster.remote.streams import Lines, Streams, in_background
from muster.constants import CONNECTS_AT_ONCE, NODES_AT_ONCE, RELAY_POLL_S
from muster.errors import MusterError
from muster.model import Instance

T = TypeVar("T")
TakeLine = Callable[[Instance, bytes], None]


@dataclass(frozen=True)
class Outcome(Generic[T]):
    instance: Instance
    value: T | None = None
    error: MusterError | None = None


def running_nodes(handle: Handle) -> list[Instance]:
    instances = handle.instances()
    handle.find_head(instances)
    return [instance for instance in instances if instance.alive]


def on_each(
    handle: Handle, head: Link, nodes: Sequence[Instance], work: Callable[[Link], T], *, at_once: int = NODES_AT_ONCE
) -> list[Outcome[T]]:
    """A node that fails does not hold up the others. Anything but a MusterError is raised at once."""
    outcomes: dict[str, Outcome[T]] = {}
    surprises: list[BaseException] = []
    working, connecting = threading.Semaphore(at_once), threading.Semaphore(CONNECTS_AT_ONCE)

    def visit(node: Instance) -> None:
        try:
            with working, contextlib.ExitStack() as stack:
                link = head
                if node.id != head.instance.id:
                    with connecting:
                        link = handle.connect(node, via=head.transport)
                    stack.enter_context(link.transport)
                outcomes[node.id] = Outcome(node, work(link))
        except MusterError as error:
            outcomes[node.id] = Outcome(node, error=error)
        except BaseException as surprise:  # noqa: BLE001 - raised again in the caller's thread
            surprises.append(surprise)

    for thread in [in_background(visit, node) for node in nodes]:
        while thread.is_alive() and not surprises:
            thread.join(RELAY_POLL_S)
    if surprises:
        raise surprises[0]
    return [outcomes[node.id] for node in nodes]


def execute_everywhere(
    handle: Handle, head: Link, nodes: Sequence[Instance], job: Job, stdout: TakeLine, stderr: TakeLine
) -> list[Outcome[int]]:
    """Output comes in whole lines, one at a time. An interrupt ends the command on every node."""
    active: set[Running] = set()
    printing, starting = threading.Lock(), threading.Lock()
    ending = threading.Event()

    def lines(instance: Instance, take: TakeLine) -> Lines:
        def take_alone(line: bytes) -> None:
            with printing:
                take(instance, line)

        return Lines(take_alone)

    def run(link: Link) -> int:
        out, err = lines(link.instance, stdout), lines(link.instance, stderr)
        running = Running(handle, link, job, Streams(out.write, err.write))
        with starting:
            if ending.is_set():
                raise MusterError("The command was not started.")
            active.add(running)
        code = running.finish()
        with starting:
            active.remove(running)
        out.flush()
        err.flush()
        return code

    try:
        return on_each(handle, head, nodes, run, at_once=len(nodes))
    except BaseException as cause:
        with starting:
            ending.set()
            enders = [in_background(running.end, cause) for running in active]
        for ender in enders:
            ender.join()
        raise
