"""Which node types to prefer, as one cost for each."""

from __future__ import annotations

from collections.abc import Sequence

from muster.autoscaler.planner.model import Kind

_GIB_PER_CPU = 8  # at EC2's prices, about this much memory costs as much as a CPU


def accelerators(kind: Kind) -> float:
    return sum(kind.resources.get(name, 0) for name in ("GPU", "TPU", "neuron_cores", "HPU", "NPU"))


def costs(kinds: Sequence[Kind]) -> dict[str, float]:
    """Priority comes first, then price, then size, then the file's order. Prices count only when all are known."""
    if not kinds:
        return {}
    sizes = _sizes(kinds)
    prices = [kind.price_per_hour for kind in kinds if kind.price_per_hour is not None]
    base = sizes
    if len(prices) == len(kinds) and max(prices) > 0:
        base = [max(price / max(prices), 1e-4) * (1 + 1e-4 * size) for price, size in zip(prices, sizes, strict=True)]
    tiers = sorted({kind.priority for kind in kinds}, reverse=True)
    step = min(100 / min(base), 1e6 ** (1 / max(1, len(tiers) - 1)))
    return {
        kind.name: cost * step ** tiers.index(kind.priority) * (1 + 1e-6 * position)
        for position, (kind, cost) in enumerate(zip(kinds, base, strict=True))
    }


def _sizes(kinds: Sequence[Kind]) -> list[float]:
    """Each type's size, up to 1. A GPU outweighs any CPUs, and two nodes weigh a little more than one of both."""
    plain = [
        kind.resources.get("CPU", 0) + kind.resources.get("memory", 0) / 2**30 / _GIB_PER_CPU + 0.05 for kind in kinds
    ]
    sizes = [size + 10 * max(plain) * accelerators(kind) for kind, size in zip(kinds, plain, strict=True)]
    return [size / max(sizes) for size in sizes]


def floor_order(kinds: Sequence[Kind]) -> list[Kind]:
    """The types that fill the cluster's own minimum, where no demand says what is needed."""
    if all(kind.price_per_hour is not None for kind in kinds):
        return sorted(kinds, key=lambda kind: (-kind.priority, kind.price_per_hour))
    return sorted(kinds, key=lambda kind: (-kind.priority, accelerators(kind) > 0))
