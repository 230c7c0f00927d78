"""What the providers have in common whose machines are not bought from a cloud."""

from __future__ import annotations

from collections.abc import Mapping

from muster.model import Market, Resources
from muster.providers.base import HEAD_KEY, NodeTypeOfferings, Offering, PreflightResult, Prices
from muster.schemas.config import ClusterConfig


def preflight_of(config: ClusterConfig, detected: Resources, notes: tuple[str, ...]) -> PreflightResult:
    """Offer each node type as an instance type of its own, so that each can have its own price."""
    by_type = {
        name: NodeTypeOfferings((Offering(name, "", Market.ON_DEMAND),), {name: {**detected, **node_type.resources}})
        for name, node_type in config.node_types.items()
    }
    head = by_type[config.head_type]
    return PreflightResult({**by_type, HEAD_KEY: head}, head_resources=head.resources[config.head_type], notes=notes)


def price_of(config: ClusterConfig, node_type: str) -> float:
    known = config.node_types.get(node_type)
    return (known.price_per_hour if known else None) or 0.0


def prices_of(config: ClusterConfig, by_type: Mapping[str, NodeTypeOfferings]) -> Prices:
    return {
        offering.price_key: price_of(config, name or config.head_type)
        for name, offered in by_type.items()
        for offering in offered.offerings
    }
