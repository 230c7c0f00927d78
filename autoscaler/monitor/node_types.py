"""Describes each node type to the planner: what a new node would have and cost, and whether one can be had. Pure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from muster.autoscaler.joined import JoinedNode, JoinedNodes
from muster.autoscaler.monitor.rollout import is_current
from muster.autoscaler.monitor.state import ClusterState
from muster.autoscaler.orders import offering_price, resources_of
from muster.autoscaler.planner.model import Blocked, Mismatch, NodeTypePolicy, Policy
from muster.autoscaler.planner.policy import labels_for, policy_for
from muster.autoscaler.provisioner import Provisioner
from muster.model import Market, Resources
from muster.providers.base import Offering
from muster.status import WaitReason

_UNSEEN_HOST: Resources = {"CPU": 1}  # an existing host's size is known only once it has joined
_NODE_ID_LABEL = "ray.io/node-id"


class NodeTypes:
    """The worker types during one pass. `unusable` says why each cannot be bought from any offering, if so."""

    def __init__(self, state: ClusterState, provisioner: Provisioner, unusable: Mapping[str, Blocked | None]) -> None:
        self._state, self._provisioner, self._unusable = state, provisioner, unusable
        self._config = state.spec.config
        self.joined = self._newest_joined()

    def policy(self, choice: Mapping[str, Offering], alternatives: Mapping[str, tuple[Offering, ...]]) -> Policy:
        """Return the policy if each type comes from its offering in `choice`, or cannot be had if it has none."""
        policy = policy_for(self._config, held=self._state.requested.held)
        node_types = []
        for plain in policy.node_types:
            name, offerings = plain.name, self._provisioner.offerings(plain.name)
            others = tuple(
                replace(self.from_offering(plain, each), blocked=self._blocked(name, each))
                for each in alternatives.get(name, ())
            )
            blocked = self._unusable[name] or (None if name in choice else self._sold_out(name, offerings))
            usual = self.from_offering(plain, choice.get(name) or next(iter(offerings), None))
            node_types.append(replace(usual, blocked=blocked, alternatives=others) if blocked or others else usual)
        return replace(policy, node_types=tuple(node_types))

    def alternatives(self, name: str) -> tuple[Offering, ...]:
        """Return a type's best offering in each market and zone: one that can be had, if there is any."""
        places: dict[tuple[Market, str], list[Offering]] = {}
        for offering in self._provisioner.offerings(name):
            places.setdefault((offering.market, offering.zone), []).append(offering)
        unavailable, now = self._provisioner.unavailable, self._state.now
        return tuple(unavailable.pick(name, each, now) or each[0] for each in places.values())

    def from_offering(self, plain: NodeTypePolicy, offering: Offering | None) -> NodeTypePolicy:
        """Return a type with the resources, labels and price of a node from one offering."""
        if offering is None or plain.name not in self._state.spec.launch_config.by_type:
            return replace(plain, resources=plain.resources or _UNSEEN_HOST)
        resources, labels = self._expected(plain.name, offering)
        price = offering_price(self._config, plain.name, offering, self._state.cloud.prices)
        mismatch = None
        if joined := self.joined.get((plain.name, offering.instance_type)):
            mismatch = Mismatch(joined.id, resources, labels)
            resources, labels = joined.correct(resources, labels)
        return replace(
            plain, resources=resources or _UNSEEN_HOST, labels=labels, price_per_hour=price, mismatch=mismatch
        )

    def _expected(self, name: str, offering: Offering) -> tuple[Resources, Mapping[str, str]]:
        node_type = self._config.node_types[name]
        resources = resources_of(node_type, self._state.spec.launch_config.by_type[name], offering.instance_type)
        return resources, labels_for(self._config, node_type, resources, offering.market, offering.zone)

    def _newest_joined(self) -> JoinedNodes:
        """Return the newest node to have joined of each type and instance type, whether or not it is still there."""
        state, joined = self._state, dict(self._provisioner.joined)
        newest = {
            (worker.node_type, worker.instance.instance_type): worker
            for worker in sorted(state.workers.values(), key=lambda worker: worker.instance.launched_at)
            if worker.seen.engine_node
            and worker.node_type in state.spec.launch_config.by_type
            and not state.desired.is_outdated(worker.instance)
        }
        for key, worker in newest.items():
            instance, node = worker.instance, worker.seen.engine_node
            if node and (key not in joined or joined[key].launched_at <= instance.launched_at):
                _, expected = self._expected(key[0], Offering.of(instance))
                labels = {name: node.labels.get(name) for name in (*expected, *node.labels) if name != _NODE_ID_LABEL}
                joined[key] = JoinedNode(
                    worker.id,
                    instance.launched_at,
                    {name: amount for name, amount in node.total.items() if not name.startswith("node:")},
                    {name: value for name, value in labels.items() if value != expected.get(name)},
                    is_current(state, worker),
                )
        return joined

    def _blocked(self, name: str, offering: Offering) -> Blocked | None:
        is_refused = self._provisioner.unavailable.backoff_for(name, offering, self._state.now)
        return self._unusable[name] or (self._sold_out(name, [offering]) if is_refused else None)

    def _sold_out(self, name: str, offerings: Sequence[Offering]) -> Blocked:
        return Blocked(WaitReason.NO_CAPACITY, self._provisioner.unavailable.explain(name, offerings, self._state.now))
