"""Puts the jobs that lack workers to the planner, as placement groups of whole nodes. Pure."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from muster.autoscaler.planner.model import Node, Policy
from muster.engines.snapshot import Needs, PlacementGroup, Shape
from muster.status import DemandStatus


def whole_node(node_type: str) -> str:
    """Name the resource of which each free worker of a type has one. Only the planner knows it."""
    return f"whole {node_type} node"


@dataclass(frozen=True)
class JobDemand:
    wanted: tuple[tuple[str, str, int], ...] = ()  # each job's id, node type and number of nodes
    taken: frozenset[str] = frozenset()  # the workers that those jobs cannot have

    def added_to(self, needs: Needs) -> Needs:
        groups = tuple(
            PlacementGroup(f"job-{job_id}", "STRICT_SPREAD", (Shape({whole_node(node_type): 1.0}),) * count)
            for job_id, node_type, count in self.wanted
        )
        return replace(needs, placement_groups=needs.placement_groups + groups) if groups else needs

    def offer(self, policy: Policy, nodes: Sequence[Node]) -> tuple[Policy, Sequence[Node]]:
        """Give the wanted types, and their workers, the resource that the jobs ask for."""
        names = {node_type: whole_node(node_type) for _, node_type, _ in self.wanted}
        if not names:
            return policy, nodes
        types = tuple(
            replace(each, resources={**each.resources, names[each.name]: 1.0}) if each.name in names else each
            for each in policy.node_types
        )
        offered = [
            replace(
                node,
                total={**node.total, names[node.node_type]: 1.0},
                available={**node.available, names[node.node_type]: float(node.id not in self.taken)},
            )
            if node.node_type in names and not node.is_head
            else node
            for node in nodes
        ]
        return replace(policy, node_types=types), offered


def why_short(node_type: str, count: int, waiting: Iterable[DemandStatus]) -> str:
    """Return the planner's reason that a job does not have its workers yet."""
    reasons = [each.reason for each in waiting if each.resources.get(whole_node(node_type)) == count]
    return f"needs {count} of {node_type}" + (f": {reasons[-1]}" if reasons else "")
