"""Each step is a quarter of a second: (tasks queued, CPUs used on each node of 4)."""

import math
from dataclasses import replace

import pytest

from muster.autoscaler.planner.settling import DemandFilter
from muster.engines.snapshot import EngineNode, Needs, PlacementGroup, Shape, Snapshot
from tests.autoscaler.planner.builders import demand


def snapshot(queued, used, session="s"):
    members = tuple(EngineNode(f"i{n}", f"e{n}", "", {"CPU": 4}, {"CPU": 4 - cpus}) for n, cpus in enumerate(used))
    return Snapshot(session, members, Needs((demand(queued, CPU=1),) if queued else ()))


def settled(steps, join_s=60, lag_s=math.inf):
    demands = DemandFilter()
    snapshots = [replace(snapshot(*step), demand_lag_s=lag_s) for step in steps]
    return [
        sum(entry.count for entry in demands.settle(each, 100 + index / 4, join_s).demands)
        for index, each in enumerate(snapshots)
    ]


def beyond_room(steps):
    return [max(0, count - sum(4 - c for c in used)) for count, (_, used) in zip(settled(steps), steps, strict=True)]


@pytest.mark.parametrize(
    "start",
    [
        [(4, [4])] * 4,
        [(8, [0]), (8, [4]), (4, [4]), (4, [4])],
        [(8, [4]), (7, [4]), (6, [4]), (5, [4])],
        [(4, [4]), (8, [4]), (8, [4]), (8, [4])],
    ],
)
def test_real_demand_passes_after_a_second_at_its_true_size(start):
    assert settled([(0, [0]), *start, (4, [4]), (4, [4])]) == [0, 0, 0, 0, 0, 4, 4]


def test_a_task_that_is_both_queued_and_running_buys_nothing():
    assert not any(settled([(0, [0]), *[(4, [4])] * 4, (0, [4])]))


def test_a_second_batch_right_after_the_first_buys_nothing():
    assert not any(beyond_room([(0, [0, 0]), *[(4, [4, 0])] * 3, (8, [4, 4]), *[(4, [4, 4])] * 3, (0, [4, 4])]))


def test_a_node_that_joins_is_not_bought_again():
    counts = settled([*[(8, [4])] * 6, *[(8, [4, 4])] * 7, *[(4, [4, 4])] * 8])
    assert counts[5] == 8
    assert max(counts[6:]) == counts[-1] == 4


def test_demand_that_is_new_after_a_join_is_not_delayed():
    assert settled([(0, [4]), (0, [4, 0]), *[(3, [4, 4])] * 5])[-1] == 3


def test_a_backlog_passes_only_if_it_would_outlast_a_join():
    steps = [(0, [0]), *[(200 - 3 * index, [4]) for index in range(30)]]
    assert not any(settled(steps, join_s=60))
    assert settled(steps, join_s=5)[-1] == steps[-1][0]


def test_a_backlog_that_stops_shrinking_passes():
    assert settled([*[(100 - 5 * index, [4]) for index in range(10)], *[(50, [4])] * 28])[-1] == 50


def test_a_queue_is_moving_until_it_has_stood_still_for_a_minute():
    demands = DemandFilter()
    moving = [demands.settle(snapshot(900 - min(now, 9), [4]), now, 1).demands for now in range(80)]
    assert moving[20][0].moving
    assert not moving[-1][0].moving


def test_a_restarted_engine_starts_afresh():
    demands = DemandFilter()
    demands.settle(snapshot(4, [4]), 0, 60)
    assert demands.settle(snapshot(4, [4]), 1, 60).demands
    assert not demands.settle(snapshot(4, [4], session="other"), 2, 60).demands


def test_groups_settle_and_requests_pass_at_once():
    needs = Needs(placement_groups=(PlacementGroup("g", "PACK", (Shape({"CPU": 1}),)),), requested=(demand(9, CPU=1),))
    demands = DemandFilter()
    assert demands.settle(Snapshot("s", (), needs), 0, 60) == Needs(requested=needs.requested)
    assert demands.settle(Snapshot("s", (), needs), 1, 60) == needs


def test_a_steady_queue_passes_as_soon_as_the_engine_cannot_be_counting_it_twice():
    assert settled([(0, [0]), *[(4, [4])] * 4], lag_s=0.5) == [0, 0, 0, 4, 4]
    assert not any(settled([(0, [0]), (4, [4]), (4, [4]), (0, [4]), (0, [4])], lag_s=0.5))
    assert settled([(0, [0]), *[(4, [4])] * 5], lag_s=3) == [0, 0, 0, 0, 0, 4]


def test_a_queue_that_grows_or_shrinks_is_watched_for_a_second_however_fresh_the_reports():
    assert settled([(0, [4]), *[(count, [4]) for count in (1, 2, 3, 4, 5)]], lag_s=0.5) == [0, 0, 0, 0, 0, 1]
    assert not any(settled([(0, [4]), *[(count, [4]) for count in range(100, 20, -10)]], lag_s=0.5))
