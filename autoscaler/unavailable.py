"""Remembers what the cloud has refused lately, so that the next launch goes elsewhere."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from muster.errors import CloudRefused, Fallback, LaunchRefused
from muster.model import Market
from muster.providers.base import LaunchOrder, Offering

LAUNCH_BATCH = 100
CAPACITY_BACKOFF_S = 60.0
BAD_REQUEST_BACKOFF_S = 300.0

_Scope = tuple[str, ...]


class NoCapacity(CloudRefused):
    """Every offering of a node type has been refused."""

    code = "no_capacity"


@dataclass(frozen=True)
class Backoff:
    until: float
    refusal: LaunchRefused


def describe(offering: Offering) -> str:
    return " ".join(filter(None, [offering.instance_type, offering.market, offering.zone and f"in {offering.zone}"]))


def cannot_launch(node_type: str, offering: Offering, refusal: LaunchRefused) -> str:
    return f"Cannot launch {node_type} ({offering.instance_type} {offering.market}): {refusal.message.rstrip('.')}"


def _scopes(node_type: str, offering: Offering) -> dict[Fallback, _Scope]:
    """Return how far each kind of refusal reaches."""
    return {
        Fallback.OTHER_POOL: ("pool", offering.instance_type, offering.market, offering.zone),
        Fallback.OTHER_SUBNET: ("subnet", offering.subnet or offering.zone),
        Fallback.SMALLER: ("quota", offering.instance_type, offering.market),
        Fallback.ON_DEMAND: ("market", offering.market),
        Fallback.NONE: ("request", node_type),
    }


class UnavailableOfferings:
    def __init__(self) -> None:
        self._backoffs: dict[_Scope, Backoff] = {}
        self._batches: dict[_Scope, tuple[float, int]] = {}

    def refused(self, order: LaunchOrder, refusal: LaunchRefused, now: float) -> None:
        if refusal.fallback is Fallback.SMALLER and order.count > 1:
            scope = _scopes(order.node_type, order.offering)[Fallback.SMALLER]
            self._batches[scope] = (now + CAPACITY_BACKOFF_S, order.count // 2)
        else:
            self.mark(order.node_type, order.offering, refusal, now)

    def mark(self, node_type: str, offering: Offering, refusal: LaunchRefused, now: float) -> None:
        period = BAD_REQUEST_BACKOFF_S if refusal.fallback is Fallback.NONE else CAPACITY_BACKOFF_S
        self._backoffs[_scopes(node_type, offering)[refusal.fallback]] = Backoff(now + period, refusal)

    def backoff_for(self, node_type: str, offering: Offering, now: float) -> Backoff | None:
        backoffs = (self._backoffs.get(scope) for scope in _scopes(node_type, offering).values())
        return max(
            (backoff for backoff in backoffs if backoff and backoff.until > now),
            key=lambda backoff: backoff.until,
            default=None,
        )

    def pick(self, node_type: str, offerings: Sequence[Offering], now: float) -> Offering | None:
        return next((offering for offering in offerings if not self.backoff_for(node_type, offering, now)), None)

    def batch(self, node_type: str, offering: Offering, wanted: int, now: float) -> int:
        until, most = self._batches.get(_scopes(node_type, offering)[Fallback.SMALLER], (0.0, 0))
        return min(wanted, most if until > now else LAUNCH_BATCH)

    def no_capacity(self, node_type: str, offerings: Sequence[Offering], now: float) -> NoCapacity:
        """Return the error for a caller that will not try again."""
        refusals = [(each, found.refusal) for each in offerings if (found := self.backoff_for(node_type, each, now))]
        if refusals and all(refusal.fallback is Fallback.SMALLER for _, refusal in refusals):  # waiting lifts no quota
            offering, refusal = refusals[0]
            return NoCapacity(cannot_launch(node_type, offering, refusal), refusal.hint)
        return NoCapacity(self.explain(node_type, offerings, now, retries=False))

    def explain(self, node_type: str, offerings: Sequence[Offering], now: float, *, retries: bool = True) -> str:
        """Say why none of these can be had, and when the next try is."""
        backoffs = {
            offering: backoff for offering in offerings if (backoff := self.backoff_for(node_type, offering, now))
        }
        if not backoffs:
            return f"No subnet or zone of the cluster offers {node_type}; change its instance type or the zones."
        soonest = min(backoffs.values(), key=lambda backoff: backoff.until)
        next_try = f"the next try is in {max(1, round(soonest.until - now))} s" if retries else "try again later"
        is_quota = all(backoff.refusal.fallback is Fallback.SMALLER for backoff in backoffs.values())
        if is_quota or soonest.refusal.fallback is Fallback.NONE:
            offering = next(each for each, backoff in backoffs.items() if backoff is soonest)
            return f"{cannot_launch(node_type, offering, soonest.refusal)}; {next_try}. {soonest.refusal.hint}".strip()
        zones: dict[tuple[str, Market], dict[str, None]] = {}
        for offering in backoffs:
            zones.setdefault((offering.instance_type, offering.market), {})[offering.zone] = None
        tried = "; ".join(describe(Offering(name, ", ".join(found), market)) for (name, market), found in zones.items())
        codes = ", ".join(sorted({backoff.refusal.cloud_code for backoff in backoffs.values()}))
        spot_only = all(offering.market is Market.SPOT for offering in offerings)
        fix = "List more instance_types" + (", or set spot_fallback: on-demand" if spot_only else "")
        return f"No capacity for {node_type} ({codes}): tried {tried}; {next_try}. {fix}."
