"""Buys and resumes machines, for the laptop and the monitor alike.

A launch has three steps, so that the caller can save it before the slow call and repeat that call until it is
answered: `order` decides, `send` calls the provider, and `refused` learns from a refusal.
"""

from __future__ import annotations

import dataclasses
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from muster.autoscaler.joined import JoinedNodes
from muster.autoscaler.orders import make_order, offering_price
from muster.autoscaler.unavailable import BAD_REQUEST_BACKOFF_S, UnavailableOfferings
from muster.errors import CloudRefused, Fallback, LaunchRefused, MusterError
from muster.model import Instance, InstanceState, Role
from muster.providers import provider_type
from muster.providers.base import HEAD_KEY, LaunchConfig, LaunchOrder, Offering, Prices, Provider
from muster.schemas.config import ClusterConfig


@dataclass(frozen=True)
class LaunchRequest:
    """A launch or a resume. Sending it again starts nothing twice."""

    node_type: str
    ordered_at: float
    order: LaunchOrder | None = None
    resume: tuple[Instance, ...] = ()

    @property
    def count(self) -> int:
        return self.order.count if self.order else len(self.resume)

    def new_token(self) -> str:
        return self.order.token if self.order else uuid.uuid4().hex


class Provisioner:
    def __init__(self, provider: Provider, config: ClusterConfig, launch_config: LaunchConfig, head_key: str) -> None:
        self._provider = provider
        self._config = config
        self._launch_config = launch_config
        self._head_key = head_key
        self._unstartable: dict[str, float] = {}  # stopped instances that were refused, and until when to skip them
        self.unavailable = UnavailableOfferings()
        self.joined: JoinedNodes = {}  # what its launches have turned out to give

    def offerings(self, node_type: str, role: Role = Role.WORKER) -> Sequence[Offering]:
        """Return where a node type can be bought, best first."""
        offered = self._launch_config.by_type.get(HEAD_KEY if role is Role.HEAD else node_type)
        return offered.offerings if offered else ()

    def next_offering(self, node_type: str, now: float, role: Role = Role.WORKER) -> Offering | None:
        """Return the best offering that the cloud has not refused lately."""
        return self.unavailable.pick(node_type, self.offerings(node_type, role), now)

    def can_resume(self, instance: Instance, now: float) -> bool:
        return instance.power is InstanceState.STOPPED and self._unstartable.get(instance.id, now) <= now

    def order(
        self, role: Role, node_type: str, offering: Offering, count: int, prices: Prices, now: float
    ) -> LaunchRequest:
        """Make the request for up to `count` new instances."""
        count = self.unavailable.batch(node_type, offering, count, now)
        head_types = [one.instance_type for one in self.offerings("", Role.HEAD) or [offering]]
        head_boot_s = max(map(provider_type(self._config).boot_deadline_s, head_types))
        order = make_order(
            self._config,
            role,
            node_type,
            offering,
            count,
            head_key=self._head_key,
            prices=prices,
            head_boot_s=head_boot_s,
            cluster_per_hour=self._least_per_hour(prices),
        )
        return LaunchRequest(node_type, now, order)

    def _least_per_hour(self, prices: Prices) -> float:
        """Return the price of the head and the minimum workers, each at its first choice, as far as it is known."""
        config = self._config

        def price(name: str, role: Role) -> float:
            return sum(offering_price(config, name, each, prices) or 0.0 for each in self.offerings(name, role)[:1])

        workers = [(each.min_workers, price(each.name, Role.WORKER)) for each in config.worker_types]
        more = max(0, config.min_workers - sum(count for count, _ in workers))
        workers.append((more, min((each for _, each in workers), default=0.0)))
        return price(config.head_type, Role.HEAD) + sum(count * each for count, each in workers)

    def send(self, request: LaunchRequest) -> list[Instance]:
        """Call the provider, from any thread. After CloudUnavailable, send the same request again."""
        if request.order:
            return self._provider.launch(self._launch_config, request.order)
        self._provider.start([instance.id for instance in request.resume])
        return [
            dataclasses.replace(instance, power=InstanceState.PENDING, public_ip=None, launched_at=request.ordered_at)
            for instance in request.resume
        ]

    def refused(self, request: LaunchRequest, error: MusterError, now: float) -> list[LaunchRequest]:
        """Avoid for a while what was refused, and return the requests that must take this one's place.

        Part of a refused resume may have started, and only asking for each instance alone tells which.
        """
        if len(request.resume) > 1:
            return [dataclasses.replace(request, resume=(instance,)) for instance in request.resume]
        if request.order is None:
            self._unstartable[request.resume[0].id] = now + BAD_REQUEST_BACKOFF_S
        elif isinstance(error, LaunchRefused):
            self.unavailable.refused(request.order, error, now)
        else:
            code = error.code if isinstance(error, CloudRefused) else "InternalError"
            refusal = LaunchRefused(error.message, error.hint, fallback=Fallback.NONE, cloud_code=code)
            self.unavailable.refused(request.order, refusal, now)
        return []

    def avoid(self, instance: Instance, refusal: LaunchRefused, now: float, *, keep_last: bool) -> None:
        """Avoid for a while the offering of an instance that the cloud took back.

        With `keep_last`, a type's only remaining offering stays open: the cloud will say so if it has nothing there.
        """
        lost = Offering.of(instance)
        others = [
            offering
            for offering in self.offerings(instance.node_type)
            if offering.market is lost.market and dataclasses.replace(offering, subnet="") != lost
        ]
        if not keep_last or self.unavailable.pick(instance.node_type, others, now):
            self.unavailable.mark(instance.node_type, lost, refusal, now)
