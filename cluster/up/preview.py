"""Builds the UpPlan that the command line and the Python API show: node types, costs and changes. Pure."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from muster.autoscaler.orders import offering_price, resources_of
from muster.cluster.results import Candidate, TypeRow, UpPlan
from muster.cluster.up.actions import UpActions, missing_workers
from muster.cluster.up.changes import list_changes
from muster.cluster.up.preflight import ClusterFacts
from muster.model import Market, Role
from muster.providers import provider_type
from muster.providers.base import HEAD_KEY, NodeTypeOfferings, Prices, total_price
from muster.schemas.config import ClusterConfig, NodeType


def describe(facts: ClusterFacts, actions: UpActions, prices: Prices, now: float) -> UpPlan:
    config = facts.config
    head = _row(facts, config.node_types[config.head_type], Role.HEAD, prices, now)
    least = missing_workers(config, facts.preflight, (), config.min_workers, prices)
    workers = [
        dataclasses.replace(_row(facts, node_type, Role.WORKER, prices, now), min_count=least[node_type.name])
        for node_type in config.worker_types
    ]
    return UpPlan(
        config.name,
        config.provider.type,
        config.provider.region,
        (head, *workers),
        list_changes(facts, actions),
        min_cost_per_hour=_cost((row, row.min_count) for row in (head, *workers)),
        max_cost_per_hour=_cost([(head, 1), *_most_expensive(workers, config.max_workers)]),
        notes=facts.preflight.notes if not actions.head_runs else (),
        problems=facts.preflight.problems,
    )


def _row(facts: ClusterFacts, node_type: NodeType, role: Role, prices: Prices, now: float) -> TypeRow:
    is_head = role is Role.HEAD
    offered = facts.preflight.by_type[HEAD_KEY if is_head else node_type.name]
    offering = next(iter(offered.offerings), None)
    instance_type = offering.instance_type if offering else ""
    return TypeRow(
        node_type.name,
        is_head,
        instance_type if provider_type(facts.config).instance_types else "",
        offering.market if offering else node_type.market,
        facts.preflight.head_resources if is_head else resources_of(node_type, offered, instance_type),
        min_count=1 if is_head else node_type.min_workers,
        max_count=1 if is_head else min(node_type.max_workers, facts.config.max_workers),
        running=sum(i.alive and i.role is role and i.node_type == node_type.name for i in facts.instances),
        price_per_hour=offering_price(facts.config, node_type.name, offering, prices) if offering else None,
        image=_image(offered, now),
        disk_gb=offered.disk_gb,
        candidates=_candidates(facts.config, node_type, offered, prices) if node_type.requirements else (),
    )


def _candidates(
    config: ClusterConfig, node_type: NodeType, offered: NodeTypeOfferings, prices: Prices
) -> tuple[Candidate, ...]:
    found: dict[tuple[str, Market], Candidate] = {}
    for offering in offered.offerings:
        name, price = offering.instance_type, offering_price(config, node_type.name, offering, prices)
        found.setdefault((name, offering.market), Candidate(name, offering.market, offered.resources[name], price))
    return tuple(found.values())


def _image(offered: NodeTypeOfferings, now: float) -> str:
    if offered.baked is None:
        return offered.image
    hours = (now - offered.baked.created_at) / 3600
    age = f"{hours * 60:.0f} min" if hours < 2 else f"{hours:.0f} h" if hours < 48 else f"{hours / 24:.0f} days"
    return f"{offered.baked.id}, baked {age} ago"


def _cost(counts: Iterable[tuple[TypeRow, int]]) -> float | None:
    return total_price(row.price_per_hour and row.price_per_hour * number for row, number in counts if number)


def _most_expensive(rows: Sequence[TypeRow], most: int) -> Iterator[tuple[TypeRow, int]]:
    room = most - sum(row.min_count for row in rows)
    for row in sorted(rows, key=lambda row: -(row.price_per_hour if row.price_per_hour is not None else 1e9)):
        extra = max(0, min(room, row.max_count - row.min_count))
        room -= extra
        yield row, row.min_count + extra
