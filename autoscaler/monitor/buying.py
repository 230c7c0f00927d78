"""Turns the planner's launches into machines, never twice."""

from __future__ import annotations

import dataclasses
import uuid
from collections.abc import Callable, Sequence

from muster import constants as limit
from muster.autoscaler.monitor import roster
from muster.autoscaler.monitor.outlook import Outlook
from muster.autoscaler.monitor.pacing import Paced
from muster.autoscaler.monitor.ports import Lane, Ports
from muster.autoscaler.monitor.world import Purchase, World
from muster.autoscaler.orders import is_outdated, make_order
from muster.autoscaler.planner.model import Launch
from muster.autoscaler.pools import describe
from muster.errors import CloudRefused, CloudUnavailable, LaunchRefused, MusterError, Remedy
from muster.model import Failure, Instance, Power, Role
from muster.providers.base import Offering, Provider


class Buying:
    def __init__(self, world: World, ports: Ports, provider: Provider, save: Callable[[], None]) -> None:
        self._world = world
        self._ports = ports
        self.provider = provider
        self._save = save
        self._calls: dict[str, Paced] = {}
        self._unstartable: dict[str, float] = {}  # stopped nodes that would not start, and until when to pass them over

    def buy(self, outlook: Outlook) -> None:
        purchases = self._world.memory.purchases
        for launch in outlook.plan.launches:
            # One call a type at a time: its answer decides where the next one goes.
            under_way = any(purchase.node_type == launch.kind for purchase in purchases.values())
            count = self._affordable_risk(launch)
            if count and not under_way and len(purchases) < limit.LAUNCHES_AT_ONCE:
                self._order(launch, count, outlook.offerings[launch.kind])

    def press_on(self) -> None:
        """Make each call that has no definite answer yet."""
        for token, purchase in list(self._world.memory.purchases.items()):
            call = self._calls.setdefault(token, Paced(self._ports, Lane.CLOUD))
            if call.running:
                continue
            if purchase.node_type not in self._world.spec.recipes:
                self._close(token)  # if it did launch, a listing will show its nodes
            elif call.is_due():
                self._call(token, purchase, call)

    def _affordable_risk(self, launch: Launch) -> int:
        """After a failed setup, one node at a time until one joins."""
        if launch.kind not in self._world.memory.streaks:
            return launch.count
        workers = self._world.workers.values()
        on_trial = any(w.kind == launch.kind and not w.marks.joined_stamp and not w.ending for w in workers)
        return 0 if on_trial else 1

    def _order(self, launch: Launch, count: int, offering: Offering) -> None:
        world = self._world
        if stopped := self._resumable(launch.kind)[:count]:
            token, purchase = uuid.uuid4().hex, Purchase(launch.kind, world.now, resume=tuple(stopped))
            text = f"Resuming {len(stopped)} stopped {launch.kind}: {launch.reason}"
        else:
            count = world.pools.batch(launch.kind, offering, count, world.now)
            key = world.secrets.head_key_public
            order = make_order(
                world.spec.config, Role.WORKER, launch.kind, offering, count, head_key=key, prices=world.prices
            )
            token, purchase = order.token, Purchase(launch.kind, world.now, order=order)
            text = f"Launching {count} {launch.kind} ({describe(offering)}): {launch.reason}"
        world.memory.purchases[token] = purchase
        world.news = True
        self._save()
        self._ports.log.note("launch", text, type=launch.kind)

    def _resumable(self, kind: str) -> list[Instance]:
        world = self._world
        self._unstartable = {id: until for id, until in self._unstartable.items() if until > world.now}
        return [
            instance
            for instance in world.parked.values()
            if instance.node_type == kind
            and instance.power is Power.STOPPED
            and instance.id not in self._unstartable
            and not is_outdated(world.spec.config, instance, world.secrets.head_key_public)
        ]

    def _call(self, token: str, purchase: Purchase, call: Paced) -> None:
        blueprint, provider = self._world.spec.blueprint, self.provider

        def work() -> Sequence[Instance]:
            if purchase.order:
                return provider.launch(blueprint, purchase.order)
            provider.start([instance.id for instance in purchase.resume])
            changes = {"power": Power.PENDING, "public_ip": None, "launched_at": purchase.ordered_at}
            return [dataclasses.replace(instance, **changes) for instance in purchase.resume]  # type: ignore[arg-type]

        def delivered(instances: Sequence[Instance]) -> None:
            for instance in instances:
                if not purchase.order:
                    self._world.released.pop(instance.id, None)
                roster.enrol_launched(self._world, instance)
            self._close(token)
            if instances:
                ids = ", ".join(instance.id for instance in instances)
                text = f"Got {len(instances)} {purchase.node_type}: {ids}"
                self._ports.log.note("launched", text, type=purchase.node_type, count=len(instances))

        call.start(work, delivered, lambda error: self._refused(token, purchase, error))

    def _refused(self, token: str, purchase: Purchase, error: MusterError) -> None:
        world = self._world
        if isinstance(error, CloudUnavailable):
            return
        self._close(token)
        if purchase.order is None:
            self._unstartable |= {instance.id: world.now + limit.BAD_REQUEST_REST_S for instance in purchase.resume}
            message = f"stopped {purchase.node_type} would not start: {error.message}"
        else:
            code = error.code if isinstance(error, CloudRefused) else "InternalError"
            other = LaunchRefused(error.message, error.hint, remedy=Remedy.NONE, cloud_code=code)
            world.pools.refused(purchase.order, error if isinstance(error, LaunchRefused) else other, world.now)
            message = f"{describe(purchase.order.offering)} was refused: {error.message}"
        world.remember(Failure(world.now, "launch_refused", message, purchase.node_type, hint=error.hint))
        cause = error.cloud_code if isinstance(error, LaunchRefused) else error.code
        self._ports.log.note("failure", f"{purchase.node_type}: {message}", cause=cause, type=purchase.node_type)

    def _close(self, token: str) -> None:
        del self._world.memory.purchases[token]
        del self._calls[token]
        self._world.news = True
        self._save()
