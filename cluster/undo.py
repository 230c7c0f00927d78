"""What becomes of an `up` that was interrupted or has failed."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from concurrent.futures import wait

from muster.autoscaler.orders import instance_price
from muster.cluster.down import conclude, name_nodes
from muster.cluster.handle import Handle
from muster.cluster.launching import Ledger
from muster.cluster.results import Change, Confirm, Question
from muster.cluster.sweep import Fate, Sweep
from muster.constants import LAUNCH_REPLAY_DEADLINE_S, SETUP_FAILURES_IN_A_ROW, SWEEP_DOUBT_S
from muster.errors import MusterError, StepFailed
from muster.model import Instance, NodeRows, Note, Role
from muster.providers.base import Prices, total_price


def after_interrupt(handle: Handle, ledger: Ledger, prices: Prices, confirm: Confirm) -> None:
    if not ledger.owns_head:
        if ledger.touched and not ledger.before:
            roll_back(handle, ledger)
        elif ledger.touched:
            handle.report(Note("The nodes carry on with what they were given. `muster status` shows how far they are."))
        return
    changes = [Change("terminate", name_nodes(ledger.launched))] if ledger.launched else []
    changes += [Change("stop", name_nodes(ledger.resumed))] if ledger.resumed else []
    agreed = True  # only a clear no keeps machines running: not another signal, nor a terminal that has gone
    try:
        agreed = confirm(Question("Undo what this `up` has started?", changes=tuple(changes)))
    finally:
        if agreed:
            roll_back(handle, ledger)
    if not agreed:
        wait(ledger.calls, LAUNCH_REPLAY_DEADLINE_S)
        handle.report(Note(what_runs(handle, ledger, prices), warning=True))


def roll_back(handle: Handle, ledger: Ledger) -> bool:
    """Terminate what this call created and stop what it resumed, but nothing that was running. True if all went."""
    sweep = Sweep(handle, lambda instance: fate_of(ledger, instance))

    def undo() -> tuple[str, ...]:
        sweep.report(NodeRows(()))
        sweep.report(Note("Undoing what this `up` has started."))
        sweep.end([*ledger.launched, *ledger.resumed])
        wait(ledger.calls, LAUNCH_REPLAY_DEADLINE_S)
        if ledger.in_doubt:
            sweep.expect_more(SWEEP_DOUBT_S)
        sweep.end([*ledger.launched, *ledger.resumed])
        return conclude(handle, sweep).left

    try:
        left = sweep.see_through(undo)
    except MusterError as error:  # what led to the undoing is the error to tell
        left = (f"what may still be running: {error.message}",)
    for item in left:
        sweep.report(Note(f"Could not remove {item.rstrip('.')}. Run `muster down`.", warning=True))
    return not left


def after_failure(handle: Handle, ledger: Ledger, error: MusterError, prices: Prices, *, keep_workers: bool) -> None:
    """The head stays, for the next try."""
    sweep = Sweep(handle, lambda instance: Fate.KEEP if instance.role is Role.HEAD else fate_of(ledger, instance))

    def release_workers() -> None:
        sweep.end(ledger.workers)
        sweep.finish()

    nothing_to_keep = not ledger.before and (not ledger.launched or error.code == "head_lost")
    if ledger.touched and nothing_to_keep:
        if roll_back(handle, ledger):
            error.hint = f"{error.hint}\nNothing is running.".strip()
            return
    elif ledger.owns_head and not keep_workers:
        with contextlib.suppress(MusterError):  # the first error is the one to tell
            sweep.see_through(release_workers)
    if ledger.launched or ledger.before or ledger.in_doubt:
        error.hint = f"{error.hint}\n{what_runs(handle, ledger, prices, [*sweep.terminated, *sweep.stopped])}".strip()
    if keep_workers and isinstance(error, StepFailed):
        error.hint += f"\nThe monitor replaces new workers that fail, until {SETUP_FAILURES_IN_A_ROW} have in a row."


def what_runs(handle: Handle, ledger: Ledger, prices: Prices, ended: Collection[str] = ()) -> str:
    """A listing may be behind on both what was just launched and what was just `ended`."""
    advice = "`muster up` carries on from here, and `muster down` ends the cluster."
    try:
        known = {instance.id: instance for instance in (*ledger.launched, *handle.provider.list_instances())}
    except MusterError:
        return f"Nodes may still be running. {advice}"
    running = [instance for instance in known.values() if instance.alive and instance.id not in ended]
    if not running:
        return "Nothing is running."
    per_hour = total_price(instance_price(handle.config, instance, prices) for instance in running)
    cost = " (its cost is unknown)" if per_hour is None else f", at ${per_hour:.2f} an hour" if per_hour else ""
    return f"Still running: {name_nodes(running)}{cost}. {advice}"


def fate_of(ledger: Ledger, instance: Instance) -> Fate:
    before = next((known for known in ledger.before if known.id == instance.id), None)
    if before is None:
        return Fate.TERMINATE
    return Fate.STOP if before.parked else Fate.KEEP
