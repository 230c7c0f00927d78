"""Ends instances until the cloud shows none left, and only then tidies."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from enum import Enum, auto

from muster.cluster.background import in_background
from muster.cluster.handle import Handle
from muster.constants import DOWN_DEADLINE_S, EXPLAIN_WAIT_AFTER_S, SWEEP_POLL_S, SWEEP_SETTLE_S
from muster.errors import CloudRefused, CloudUnavailable
from muster.model import Instance, Note, Power, Role
from muster.providers.base import Tidied


class Fate(Enum):
    KEEP = auto()
    STOP = auto()
    TERMINATE = auto()


class Sweep:
    def __init__(self, handle: Handle, fate: Callable[[Instance], Fate]) -> None:
        self._handle = handle
        self._fate = fate
        self._began = time.monotonic()
        self.terminated: dict[str, Instance] = {}
        self.stopped: dict[str, Instance] = {}
        self.kept: dict[str, Instance] = {}
        self.refused: dict[str, str] = {}  # why, by id

    def end(self, instances: Sequence[Instance]) -> bool:
        """Ask once for each that needs it. False if the cloud gave no answer for some."""
        wanted: dict[Fate, list[Instance]] = {fate: [] for fate in Fate}
        for instance in instances:
            known = instance.id in self.terminated or instance.id in self.stopped or instance.id in self.refused
            if not known and (instance.alive or instance.parked):
                wanted[self._fate(instance)].append(instance)
        self.kept |= {instance.id: instance for instance in wanted[Fate.KEEP]}
        self.stopped |= {instance.id: instance for instance in wanted[Fate.STOP] if instance.parked}
        provider = self._handle.provider
        stopping = in_background(
            lambda: self._ask(provider.stop, [i for i in wanted[Fate.STOP] if i.alive], self.stopped)
        )
        return self._ask(provider.terminate, wanted[Fate.TERMINATE], self.terminated) & stopping.result()

    def finish(self) -> list[str]:
        """List and end until all is quiet; returns what still runs. A head may launch workers until it is off."""
        said = False
        while True:
            waited_s = time.monotonic() - self._began
            try:
                listing = self._handle.provider.list_instances()
            except CloudUnavailable:
                if waited_s > DOWN_DEADLINE_S:
                    raise
                time.sleep(SWEEP_SETTLE_S)
                continue
            answered = self.end(listing)
            late = [instance for instance in listing if self._is_late(instance)]
            settled = waited_s >= SWEEP_SETTLE_S or self._handle.config.provider.type != "aws"
            if (answered and settled and not late) or waited_s > DOWN_DEADLINE_S:
                break
            if late and not said and waited_s > EXPLAIN_WAIT_AFTER_S / 10:
                said = True
                self._handle.report(Note(f"Waiting for {late[0].id} to power off."))
            time.sleep(SWEEP_POLL_S * (1 + min(waited_s, 10) / 2))
        running = {instance.id: f"it is still {instance.power}" for instance in late if instance.alive}
        still_there = {i.id for i in listing if i.alive or (i.parked and self._fate(i) is Fate.TERMINATE)}
        stuck = running | {id: why for id, why in self.refused.items() if id in still_there}
        return [f"instance {id}: {why}" for id, why in stuck.items()]

    def tidy(self) -> Tidied:
        """An instance that shows up only now would hold the security group for ever, so keep looking."""
        tidying = in_background(
            lambda: self._handle.provider.tidy(lambda what: self._handle.report(Note(f"Waiting for {what}.")))
        )
        while not wait([tidying], 3 * SWEEP_SETTLE_S).done:
            self.finish()
        return tidying.result()

    def _is_late(self, instance: Instance) -> bool:
        if instance.id in self.kept or instance.id in self.refused:
            return False
        going_down = instance.power in (Power.ENDING, Power.STOPPING)
        return instance.alive or (going_down and instance.role is Role.HEAD)

    def _ask(self, call: Callable[[list[str]], None], instances: Sequence[Instance], done: dict[str, Instance]) -> bool:
        if not instances:
            return True
        try:
            call([instance.id for instance in instances])
        except CloudUnavailable:
            return False
        except CloudRefused as error:
            if len(instances) > 1:  # find out which of them it was
                return all([self._ask(call, [instance], done) for instance in instances])  # noqa: C419
            self.refused[instances[0].id] = f"{error.message} {error.hint}".strip()
            return True
        done |= {instance.id: instance for instance in instances}
        return True
