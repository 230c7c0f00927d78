"""Adds up what the instances cost, by node type and market, for `status` and `cost`."""

from __future__ import annotations

from muster.autoscaler.monitor.state import ClusterState
from muster.model import Market
from muster.status import UNKNOWN_TYPE, CostLine, add_cost_lines, cost_line

SAVE_PERIOD_S = 5.0


class CostMeter:
    def __init__(self, state: ClusterState) -> None:
        checkpoint = state.checkpoint
        self._state, self._saved_at = state, float("-inf")
        self.lines, self._until = checkpoint.cost_lines, checkpoint.cost_lines_until
        if not self._until and checkpoint.spent_usd:  # an older monitor kept only the total
            self.lines = (CostLine(UNKNOWN_TYPE, Market.ON_DEMAND, checkpoint.spent_usd),)
            self._until = checkpoint.spent_until

    def update(self) -> None:
        """Add the time since the last call. Until the nodes and their prices are known, wait and then catch up."""
        state, checkpoint = self._state, self._state.checkpoint
        workers = state.workers.values()
        nodes = [(state.cloud.head or state.spec.head, not (state.head.busy or any(w.seen.busy for w in workers)))]
        nodes += [(worker.instance, bool(worker.applied.joined_stamp) and not worker.seen.busy) for worker in workers]
        prices = [state.price_of(instance) for instance, _ in nodes]
        if state.cloud.listed_at is None or (None in prices and not state.cloud.has_asked_prices):
            return
        since = self._until or state.spec.started_at
        added = (
            cost_line(each.node_type, each.market, price, state.now - max(since, each.launched_at), is_idle=is_idle)
            for (each, is_idle), price in zip(nodes, prices, strict=True)
        )
        self.lines, self._until = add_cost_lines((*self.lines, *added)), state.now
        if state.now - self._saved_at >= SAVE_PERIOD_S:  # not on every pass, which would write the file each time
            checkpoint.cost_lines, checkpoint.cost_lines_until, self._saved_at = self.lines, state.now, state.now
