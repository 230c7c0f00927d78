"""The planner's answer to a what-if, with no network."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from muster.autoscaler.planner import plan
from muster.autoscaler.planner.model import Launch, Removal
from muster.autoscaler.planner.policy import ZONE_LABEL, policy_for, with_alternatives
from muster.autoscaler.planner.words import listed
from muster.cluster.simulate.scenario import read_scenario
from muster.engines.snapshot import Needs, Shape
from muster.errors import UsageError
from muster.schemas.config import ClusterConfig, NodeType, Requirements
from muster.status import DemandStatus

_ADD_RESOURCES = "`simulate` looks nothing up: give each type its figures, such as `resources: {CPU: 4}`."


@dataclass(frozen=True)
class SimulatedAction:
    action: str  # launch or terminate
    type: str
    count: int
    reason: str


@dataclass(frozen=True)
class Simulation:
    launch: Mapping[str, int]
    terminate: Mapping[str, int]
    demands: tuple[DemandStatus, ...]
    cost_per_hour: float | None  # of every node afterwards; None: a price is unknown
    planning_s: float
    decisions: tuple[SimulatedAction, ...] = ()
    warnings: tuple[str, ...] = ()


def simulate(config: ClusterConfig, scenario_path: str | os.PathLike[str]) -> Simulation:
    """Plan the whole need in one step, from the file's resources and prices."""
    config = replace(config, node_types={name: _at_its_least(kind) for name, kind in config.node_types.items()})
    scenario = read_scenario(config, scenario_path)
    shapes = _shapes(scenario.needs)
    warnings = _check_figures(config, shapes)
    zones = config.provider.zones or _selected_zones(config, shapes)
    policy = with_alternatives(replace(policy_for(config), upscaling_speed=None), config, zones)
    nodes, removals = scenario.nodes, list[Removal]()
    start = time.perf_counter()
    # The monitor fills a freed slot only after its node has gone; here it goes at once.
    while (answer := plan(policy, nodes, scenario.needs)).removals:
        removals += answer.removals
        gone = {removal.id for removal in answer.removals}
        nodes = tuple(node for node in nodes if node.id not in gone)
    planning_s = time.perf_counter() - start
    launch: Counter[str] = Counter()
    for order in answer.launches:
        launch[order.node_type] += order.count
    return Simulation(
        launch=dict(launch),
        terminate=dict(Counter(removal.node_type for removal in removals)),
        demands=answer.waiting,
        cost_per_hour=_cost(config, launch + Counter(node.node_type for node in nodes if not node.leaving)),
        planning_s=planning_s,
        decisions=_decisions(answer.launches, removals),
        warnings=warnings,
    )


def _at_its_least(node_type: NodeType) -> NodeType:
    """Give a type the CPUs and GPUs that its requirements guarantee, since its instance type is not looked up."""
    wanted = node_type.requirements or Requirements()
    least = {name: amount for name, amount in (("CPU", wanted.cpus), ("GPU", wanted.gpus)) if amount}
    return replace(node_type, resources={**least, **node_type.resources})


def _shapes(needs: Needs) -> list[Shape]:
    shapes = [demand.shape for demand in (*needs.demands, *needs.requested)]
    return shapes + [bundle for placement_group in needs.placement_groups for bundle in placement_group.bundles]


def _selected_zones(config: ClusterConfig, shapes: Sequence[Shape]) -> list[str]:
    """Return the zones of the file's region that the scenario names. Only the cloud knows which there really are."""
    rules = (rule for shape in shapes for selector in shape.selectors for rule in selector if rule.key == ZONE_LABEL)
    region = config.provider.region
    return sorted({zone for rule in rules for zone in rule.values if region and zone.startswith(region)})


def _check_figures(config: ClusterConfig, shapes: Sequence[Shape]) -> tuple[str, ...]:
    """Warn of, or refuse, node types that lack resources which only a real launch would detect."""
    asked = {name for shape in shapes for name, amount in shape.resources.items() if amount}
    types = config.worker_types
    bare = [node_type.name for node_type in types if not node_type.resources]
    if asked and bare and len(bare) == len(types):
        raise UsageError(f"The file gives no resources for {listed(bare)}.", _ADD_RESOURCES, code="no_resources")
    warnings = []
    if asked and bare:
        warnings.append(f"The file gives no resources for {listed(bare)}, so no work goes there. {_ADD_RESOURCES}")
    for name in ("CPU", "memory"):
        lacking = [node_type.name for node_type in types if node_type.resources and name not in node_type.resources]
        if name in asked and lacking:
            warnings.append(f"The file gives no {name} for {listed(lacking)}, so it counts as 0. {_ADD_RESOURCES}")
    return tuple(warnings)


def _cost(config: ClusterConfig, counts: Mapping[str, int]) -> float | None:
    total = 0.0
    for name, count in counts.items():
        price = config.node_types[name].price_per_hour
        if price is None:
            return None
        total += price * count
    return round(total, 6)


def _decisions(launches: tuple[Launch, ...], removals: list[Removal]) -> tuple[SimulatedAction, ...]:
    alike = Counter((removal.node_type, removal.reason) for removal in removals)
    return (
        *(SimulatedAction("terminate", name, count, reason) for (name, reason), count in alike.items()),
        *(SimulatedAction("launch", launch.node_type, launch.count, launch.reason) for launch in launches),
    )
