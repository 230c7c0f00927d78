"""What becomes of an `up` that was interrupted or has failed."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import wait
from functools import partial

from muster.autoscaler.orders import instance_price
from muster.autoscaler.terminator import TeardownAction
from muster.cluster.client import ClusterClient
from muster.cluster.cost.ending import final_cost
from muster.cluster.results import Change, Confirm, Question, count
from muster.cluster.teardown.down import conclude, name_nodes
from muster.cluster.teardown.instances import Teardown
from muster.cluster.up.launch import LaunchRecord
from muster.constants import LAUNCH_REPLAY_DEADLINE_S, SETUP_FAILURES_IN_A_ROW
from muster.errors import MusterError, StepFailed
from muster.events import Event, NodeRows, Note
from muster.model import Instance, Role
from muster.providers.base import Prices, total_price

UNANSWERED_LAUNCH_S = 10.0  # how long to keep listing after a launch that got no answer
END = "`muster down` ends the cluster."
CARRY_ON_OR_END = f"`muster up` carries on from here, and {END}"


def after_interrupt(client: ClusterClient, record: LaunchRecord, prices: Prices, confirm: Confirm) -> None:
    if not record.owns_head:
        if record.touched and not record.before:
            roll_back(client, record)
        elif record.touched:
            client.report(Note("The nodes carry on with what they were given. `muster status` shows how far they are."))
        return
    changes = [Change("terminate", name_nodes(record.launched))] if record.launched else []
    changes += [Change("stop", name_nodes(record.resumed))] if record.resumed else []
    agreed = True  # only a clear no keeps machines running: not another signal, nor a terminal that has gone
    try:
        agreed = confirm(Question("Undo what this `up` has started?", changes=tuple(changes)))
    finally:
        if agreed and roll_back(client, record):
            client.report(Note("Nothing that it started is running."))
    if not agreed:
        wait(record.calls, LAUNCH_REPLAY_DEADLINE_S)
        client.report(Note(what_runs(client, record, prices), warning=True))


def roll_back(client: ClusterClient, record: LaunchRecord) -> bool:
    """Terminate what this `up` created and stop what it resumed, but nothing that was running. True if all went."""
    first: list[Event] = [NodeRows(()), Note("Undoing what this `up` has started.")]
    undone = undo_launches(client, record, partial(undo_action, record), first, advice="Run `muster down`.")
    if undone and record.owns_head:
        final_cost(client, record.launched, time.time())
    return undone


def undo_replacement(client: ClusterClient, record: LaunchRecord) -> None:
    """End a head that was to replace another. The old one keeps all its workers, also those it has launched since."""

    def action_for(instance: Instance) -> TeardownAction:
        return undo_action(record, instance) if instance.role is Role.HEAD else TeardownAction.KEEP

    undo_launches(client, record, action_for, [NodeRows(()), Note("The old head is kept.")], advice="Run `muster up`.")
    record.launched, record.resumed, record.owns_head, record.touched = [], [], False, False


def undo_launches(
    client: ClusterClient,
    record: LaunchRecord,
    action_for: Callable[[Instance], TeardownAction],
    first: Sequence[Event],
    *,
    advice: str,
) -> bool:
    """End what a command started, also by calls that are still on their way. It only warns of what is left."""
    teardown = Teardown(client, action_for)

    def undo() -> tuple[str, ...]:
        for event in first:
            teardown.report(event)
        teardown.end([*record.launched, *record.resumed])
        wait(record.calls, LAUNCH_REPLAY_DEADLINE_S)
        if record.in_doubt:
            teardown.expect_more(UNANSWERED_LAUNCH_S)
        teardown.end([*record.launched, *record.resumed])
        return conclude(client, teardown).left

    try:
        left = teardown.run_to_end(undo)
    except MusterError as error:  # what led to the undoing is the error to tell
        left = (f"what may still be running: {error.message}",)
    for item in left:
        teardown.report(Note(f"Could not remove {item.rstrip('.')}. {advice}", warning=True))
    return not left


def after_failure(
    client: ClusterClient, record: LaunchRecord, error: MusterError, prices: Prices, *, keep_workers: bool
) -> None:
    """End the workers of an `up` that failed, and say what still runs. The head stays, for the next try."""
    teardown = Teardown(
        client, lambda instance: TeardownAction.KEEP if instance.role is Role.HEAD else undo_action(record, instance)
    )

    def release_workers() -> None:
        teardown.end(record.workers)
        teardown.finish()

    nothing_to_keep = not record.before and (not record.launched or error.code == "head_lost")
    if record.touched and nothing_to_keep:
        if roll_back(client, record):
            error.add_aftermath("Nothing is running.")
            return
    elif record.owns_head and not keep_workers:
        with contextlib.suppress(MusterError):  # the first error is the one to tell
            teardown.run_to_end(release_workers)
    if record.launched or record.before or record.in_doubt:
        ended = [*teardown.terminated, *teardown.stopped]
        released = f"Released {count(len(ended), 'worker')}. " if ended else ""
        advice = END if error.code == "step_failed" else CARRY_ON_OR_END  # its hint has named `muster up`
        error.add_aftermath(released + what_runs(client, record, prices, ended, advice))
    if keep_workers and isinstance(error, StepFailed):
        error.add_aftermath(
            f"The monitor replaces workers that fail, and pauses after {SETUP_FAILURES_IN_A_ROW} in a row."
        )


def what_runs(
    client: ClusterClient,
    record: LaunchRecord,
    prices: Prices,
    ended: Collection[str] = (),
    advice: str = CARRY_ON_OR_END,
) -> str:
    """Say what still bills. A listing may be behind on what was just launched, and on what was just `ended`."""
    try:
        known = {instance.id: instance for instance in (*record.launched, *client.provider.list_instances())}
    except MusterError:
        return f"Nodes may still be running. {advice}"
    running = [instance for instance in known.values() if instance.alive and instance.id not in ended]
    if not running:
        return "Nothing is running."
    per_hour = total_price(instance_price(client.config, instance, prices) for instance in running)
    cost = " (its cost is unknown)" if per_hour is None else f", at ${per_hour:.2f} an hour" if per_hour else ""
    return f"Still running: {name_nodes(running)}{cost}. {advice}"


def undo_action(record: LaunchRecord, instance: Instance) -> TeardownAction:
    before = next((known for known in record.before if known.id == instance.id), None)
    if before is None:
        return TeardownAction.TERMINATE
    return TeardownAction.STOP if before.is_stopped else TeardownAction.KEEP
