"""Gives a reason code and one sentence for all demand that waits."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from muster.autoscaler.planner.demand import DemandGroup, group_tasks, placement_group_of
from muster.autoscaler.planner.holders import HolderIndex, Holders
from muster.autoscaler.planner.infeasible import NodeOutline, explain_infeasible, explain_mismatch, pinned_to
from muster.autoscaler.planner.model import NodeTypePolicy
from muster.autoscaler.planner.placement import Placement
from muster.autoscaler.planner.shapes import ShapeKey, could_hold, summed
from muster.autoscaler.planner.state import PlanState, Variant
from muster.autoscaler.planner.words import amount, describe_selectors, duration, listed, plural
from muster.constants import HELD_AFTER_S
from muster.engines.snapshot import Demand
from muster.status import DemandStatus, WaitReason

Reason = tuple[WaitReason, str]

_FITS = WaitReason.FITS, "There is room for it now, so Ray should place it in a moment."
_STARTING = WaitReason.STARTING, "Nodes that can hold it are on their way."
_UNSETTLED = (
    WaitReason.FITS,
    "The running nodes may clear it before a new one could join, so nodes are added only if it lasts.",
)
_NEW = WaitReason.STARTING, "It has only just appeared, and a node will be launched if it still waits in a moment."
_RESERVED = (
    WaitReason.FITS,
    "It waits its turn within its placement group's bundles, where new nodes would not help: "
    "give the group more or larger bundles to run more at once.",
)


class Explainer:
    """Turns a pass's placements into status rows.

    `standing` has the task shapes whose queues have lasted and are not getting shorter.
    """

    def __init__(self, state: PlanState, standing: Container[ShapeKey], *, throttled: bool) -> None:
        self._state, self._standing, self._throttled = state, standing, throttled
        self._placement_group_reasons: dict[str, Reason] = {}

    def demands(self, groups: Sequence[DemandGroup], placement: Placement, *, buying: bool) -> list[DemandStatus]:
        """Explain tasks and placement groups. Without `buying`, the placement's purchase is not being made."""
        rows = []
        for group in groups:
            served = placement.served[group]
            ready = min(served, placement.ready[group]) if self._any_pending or placement.purchase else served
            owned = max(ready, min(served, placement.owned[group]))
            shares: dict[Reason, int] = {_FITS: ready, _STARTING: owned - ready}
            if served > owned:
                reason = self._why_not_launched(group, buying=buying)
                shares[reason] = shares.get(reason, 0) + served - owned
            if served < group.count:
                shares[self._why_unplaced(group, request=False)] = group.count - served
            reasons = [reason for reason, count in shares.items() if count]
            rows += [_row(group, shares[reason], reason) for reason in reasons]
            self._placement_group_reasons.update(
                (placement_group.id, reasons[-1]) for placement_group in group.placement_groups
            )
        return rows

    def inside_groups(self, demands: Iterable[Demand]) -> list[DemandStatus]:
        """Explain tasks that ask for a placement group's resources. Call it after `demands`."""
        rows = []
        for group in group_tasks(demand for demand in demands if placement_group_of(demand.shape)):
            reason: Reason = _RESERVED
            if group.shape and (waits := self._placement_group_reasons.get(placement_group_of(group.shape) or "")):
                # The task is not infeasible in itself, and Ray may fail a shape that is reported so.
                code = WaitReason.HELD if waits[0] is WaitReason.NO_NODE_TYPE else waits[0]
                reason = code, "It waits for its placement group, which is not placed yet: see that group's reason."
            rows.append(_row(group, group.count, reason))
        return rows

    def requests(self, groups: Sequence[DemandGroup], placement: Placement) -> list[DemandStatus]:
        """Explain the part of request_resources() that the nodes which have joined do not meet."""
        rows = []
        for group in groups:
            served = placement.served[group]
            if served > placement.ready[group] and self._any_pending:
                rows.append(_row(group, served - placement.ready[group], _STARTING))
            if served < group.count:
                rows.append(_row(group, group.count - served, self._why_unplaced(group, request=True)))
        return [replace(row, kind="request") for row in rows]

    @cached_property
    def _any_pending(self) -> bool:
        return bool(self._state.ordered) or any(node.pending for node in self._state.nodes.values())

    @cached_property
    def _index(self) -> HolderIndex:
        return HolderIndex(self._state.nodes.values())

    def _why_not_launched(self, group: DemandGroup, *, buying: bool) -> Reason:
        if self._throttled:
            return WaitReason.STARTING, (
                f"Nodes are being added in steps, as upscaling_speed is {self._state.policy.upscaling_speed:g}: "
                "raise or remove it to add them all at once."
            )
        if buying:
            return _STARTING
        running = not group.placement_groups and self._index.holders(group.parts[0][0]).any_joined
        return _UNSETTLED if running else _NEW

    def _why_unplaced(self, group: DemandGroup, *, request: bool) -> Reason:
        """Explain demand that fits on no existing node, and for which none can be launched."""
        state, variants = self._state, self._state.variants
        fitting: dict[Variant, NodeTypePolicy] = {}
        for key, _ in group.parts:
            found = {
                variant: each for variant, each in variants.items() if could_hold(key, each.resources, each.labels)
            }
            if not found and not self._index.holders(key).nodes:
                why = explain_mismatch(key, state.policy.node_types)
                return WaitReason.NO_NODE_TYPE, why or explain_infeasible(key, self._sources, _subject(group))
            fitting |= found
        holders = self._holders(group)
        if not fitting:
            return self._only_existing(group, holders, request=request)
        for node_type in fitting.values():
            if node_type.blocked and state.slots_for(node_type) and state.slots:
                return node_type.blocked.code, node_type.blocked.sentence
        node_types = {node_type.name: node_type for node_type in fitting.values()}
        return self._at_limit(group, list(node_types.values()), Holders(()) if request else holders)

    def _holders(self, group: DemandGroup) -> Holders:
        """Return the nodes that could hold any part of a group."""
        first, *others = dict.fromkeys(self._index.holders(key) for key, _ in group.parts)
        if not others:
            return first
        return Holders({node.id: node for holders in (first, *others) for node in holders.nodes}.values())

    @cached_property
    def _sources(self) -> list[NodeOutline]:
        """Return the outline of each type, and of one node of each type."""
        nodes = {"the head" if node.is_head else node.node_type: node for node in self._state.nodes.values()}
        sources = [NodeOutline(each.name, each.resources, each.labels) for each in self._state.variants.values()]
        return sources + [NodeOutline(name, node.total, node.labels) for name, node in nodes.items()]

    def _only_existing(self, group: DemandGroup, holders: Holders, *, request: bool) -> Reason:
        """Explain demand that no worker type can hold, but some existing node can."""
        if node := pinned_to(group.parts[0][0][0]):
            return WaitReason.HELD, (
                f"It is pinned to {node}, which has no room for it, and a new node would not help: "
                "free resources there, or drop the pin."
            )
        nodes = holders.nodes
        where = "the head" if all(node.is_head for node in nodes) else plural(len(nodes), "running node")
        fix = "add a worker type that can hold it, with max_workers above 0"
        if not request and (held := self._held(group, holders)):
            return WaitReason.HELD, f"Only {where} can hold it, and {held}: {fix}, or lower what the actors ask for."
        return WaitReason.MAX_WORKERS, f"Only {where} can hold it, and there is no more room there: {fix}."

    def _at_limit(self, group: DemandGroup, node_types: Sequence[NodeTypePolicy], holders: Holders) -> Reason:
        state = self._state
        full = [node_type for node_type in node_types if not state.slots_for(node_type)]
        if group.placement_groups and state.slots >= len(group.placement_groups[0].bundles):
            full = full or list(node_types)
        limits = [f"max_workers of {node_type.name} ({node_type.max_workers})" for node_type in full]
        if not state.slots or not limits:
            limits.append(f"the cluster's max_workers ({state.policy.max_workers})")
        limit = f"{listed(limits)} {'allows' if len(limits) == 1 else 'allow'}"
        limit += " too few nodes for the whole group" if group.placement_groups else " no more nodes"
        freeing = state.leaving.total() if not state.slots and len(full) < len(node_types) else 0
        if leaving := freeing or sum(state.leaving[node_type.name] for node_type in full):
            return WaitReason.MAX_WORKERS, (
                f"For now {limit}, counting {plural(leaving, 'node')} still leaving: wait, or raise max_workers."
            )
        if held := self._held(group, holders):
            return WaitReason.HELD, (
                f"Nothing can be added, as {limit}, and {held}: raise max_workers, or lower what the actors ask for."
            )
        fix = (
            "raise max_workers, or ask for less"
            if group.placement_groups or not holders.nodes
            else "raise max_workers to run more at once"
        )
        return WaitReason.MAX_WORKERS, f"It waits because {limit}: {fix}."

    def _held(self, group: DemandGroup, holders: Holders) -> str:
        """Say what holds the resources, if nothing has moved for long on any node that could hold the demand."""
        key = group.parts[0][0]
        if (not group.placement_groups and key not in self._standing) or holders.unchanged_s < HELD_AFTER_S:
            return ""
        if group.spread and len(holders.nodes) < len(group.placement_groups[0].bundles):
            return ""
        taken = []
        for name, wanted in key[0]:
            used, least_free = holders.usage(name)
            if used > 0 and (group.placement_groups or least_free < wanted):
                taken.append(f"{amount(name, used)} {name}")
        if not taken:
            return ""
        who = "placement groups, actors or long tasks" if holders.has_placement_groups else "actors or long tasks"
        activity = f" ({holders.activity.rstrip('.')})" if holders.activity else ""
        return (
            f"{who} have held {listed(taken)} on {plural(len(holders.busy), 'node')} "
            f"for {duration(holders.unchanged_s)}{activity}, "
            "so if they are waiting for this work it will not resolve by itself"
        )


def _subject(group: DemandGroup) -> str:
    if not group.placement_groups:
        return "It"
    return "This STRICT_PACK group" if group.placement_groups[0].strategy == "STRICT_PACK" else "One of its bundles"


def _row(group: DemandGroup, count: int, reason: Reason) -> DemandStatus:
    labels = "; ".join(dict.fromkeys(describe_selectors(key[1]) for key, _ in group.parts if key[1]))
    if group.shape:
        return DemandStatus(group.shape.resources, count, *reason, labels=labels)
    placement_group = group.placement_groups[0]
    bundles = tuple(bundle.resources for bundle in placement_group.bundles)
    return DemandStatus(
        summed(placement_group.bundles), count, *reason, "gang", placement_group.strategy, bundles, labels
    )
