"""What becomes of an `up` that was interrupted or has failed."""

from __future__ import annotations

import contextlib
from concurrent.futures import wait

from muster.autoscaler.orders import instance_price
from muster.cluster.down import conclude, name_nodes
from muster.cluster.handle import Handle
from muster.cluster.launching import Ledger
from muster.cluster.results import Change, Confirm, Question
from muster.cluster.sweep import Fate, Sweep
from muster.constants import LAUNCH_REPLAY_DEADLINE_S
from muster.errors import MusterError
from muster.model import Instance, NodeRows, Note, Role
from muster.providers.base import Prices, total_price


def after_interrupt(handle: Handle, ledger: Ledger, confirm: Confirm) -> None:
    if not ledger.owns_head:
        if ledger.touched and not ledger.before:
            roll_back(handle, ledger)
        elif ledger.touched:
            handle.report(Note("The nodes carry on with what they were given. `muster status` shows how far they are."))
        return
    changes = [Change("terminate", name_nodes(ledger.launched))] if ledger.launched else []
    changes += [Change("stop", name_nodes(ledger.resumed))] if ledger.resumed else []
    if confirm(Question("Undo what this `up` has started?", changes=tuple(changes))):
        roll_back(handle, ledger)
    else:
        handle.report(Note(what_runs(handle, {}), warning=True))


def roll_back(handle: Handle, ledger: Ledger) -> None:
    """Terminate what this call created and stop what it resumed. What was running before is not touched."""
    sweep = Sweep(handle, lambda instance: _fate(ledger, instance))
    sweep.end([*ledger.launched, *ledger.resumed])
    handle.report(NodeRows(()))
    handle.report(Note("Removing what this `up` has started."))
    wait(ledger.calls, LAUNCH_REPLAY_DEADLINE_S)
    sweep.end([*ledger.launched, *ledger.resumed])
    for item in conclude(handle, sweep).left:
        handle.report(Note(f"Could not remove {item}. Run `muster down`.", warning=True))


def after_failure(handle: Handle, ledger: Ledger, error: MusterError, prices: Prices, *, keep_workers: bool) -> None:
    """The head stays, for the next try."""
    with contextlib.suppress(MusterError):  # the first error is the one to tell
        if not ledger.before and not ledger.launched and ledger.touched:
            roll_back(handle, ledger)
        elif ledger.owns_head and not keep_workers:
            sweep = Sweep(handle, lambda i: Fate.KEEP if i.role is Role.HEAD else _fate(ledger, i))
            sweep.end(ledger.workers)
            sweep.finish()
    if ledger.launched or ledger.before or ledger.tokens:
        error.hint = f"{error.hint}\n{what_runs(handle, prices)}".strip()


def what_runs(handle: Handle, prices: Prices) -> str:
    advice = "`muster up` carries on from here, and `muster down` ends the cluster."
    try:
        running = [instance for instance in handle.instances() if instance.alive]
    except MusterError:
        return f"Nodes may still be running. {advice}"
    if not running:
        return "Nothing is running."
    per_hour = total_price(instance_price(handle.config, instance, prices) for instance in running)
    cost = " (its cost is unknown)" if per_hour is None else f", at ${per_hour:.2f} an hour" if per_hour else ""
    return f"Still running: {name_nodes(running)}{cost}. {advice}"


def _fate(ledger: Ledger, instance: Instance) -> Fate:
    before = next((known for known in ledger.before if known.id == instance.id), None)
    if before is None:
        return Fate.TERMINATE
    return Fate.STOP if before.parked else Fate.KEEP
