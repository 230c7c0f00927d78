"""What the monitor buys, and where."""

import dataclasses

import pytest

from muster.autoscaler.monitor.calls import Callee
from muster.engines.snapshot import Demand, Shape
from muster.errors import Fallback, LaunchRefused
from muster.model import EndCause, InstanceState, Market
from muster.providers.base import Offering
from muster.status import NodeState, WaitReason
from tests.fake.configs import cluster, kind
from tests.fake.sim import Sim, running


def pools_tried(sim):
    return [
        (c.offering.instance_type, c.offering.market.value, c.offering.zone) for c in sim.cloud.calls_of("launch")[1:]
    ]


def test_holds_the_minimum():
    sim = running(cluster(kind(min_workers=2)))
    first, second = sim.workers()
    sim.cloud.take_away(first, None)
    sim.until(lambda: len(sim.ready()) == 2 and first not in sim.ready())
    sim.run(45)
    assert (sim.bought(), len(sim.workers()), sim.workers()[0]) == (3, 2, second)
    assert sim.failures() == ["lost"]


def test_a_floor_for_the_whole_cluster_takes_the_cheapest_type():
    sim = running(cluster(kind("big", "large"), kind(), min_workers=3))
    assert [row.node_type for row in sim.cloud.alive()] == ["cpu"] * 3


@pytest.mark.parametrize(("stale_s", "double_count_s"), [(0, 0), (1, 0), (0, 0.9), (0.5, 0.9)])
def test_never_buys_twice(stale_s, double_count_s):
    sim = running(cluster(kind(min_workers=1)))
    sim.step_s, sim.engine.stale_s, sim.engine.double_count_s, sim.cloud.lag_s = 0.25, stale_s, double_count_s, 8
    sim.run(1).engine.submit(2)
    assert sim.run(3).bought() == 1
    sim.engine.submit(5)
    sim.run(3).engine.submit(1)  # fits on what is booting
    sim.until(lambda: not sim.engine.queue)
    assert sim.run(4).bought() == 4


def test_a_second_batch_right_after_the_first_buys_nothing():
    sim = running(cluster(kind(min_workers=2)))
    sim.step_s, sim.engine.double_count_s = 0.25, 0.9
    for _ in range(2):
        sim.engine.submit(4, seconds=3)
        sim.run(3.25)
    assert (sim.engine.finished, sim.bought()) == (8, 2)


def test_launches_within_a_second_and_a_half_of_demand():
    sim = running(cluster(), step_s=0.25)
    sim.engine.submit(6)
    assert sim.until(lambda: len(sim.workers()) == 3) <= 1.75  # the fake adds a step


def test_request_resources_is_a_total():
    sim = running(cluster(kind(min_workers=1)))
    sim.engine.requested = (Demand(Shape({"CPU": 1}), 6),)
    assert len(sim.run(60).workers()) == sim.bought() == 3
    assert [request.count for request in sim.status.requested] == [6]


def test_a_lost_reply_is_replayed_with_its_token():
    sim = running(cluster())
    sim.cloud.lost_replies["launch"], sim.cloud.lag_s = 2, 20
    sim.engine.submit(6)
    sim.until(lambda: not sim.engine.queue)
    assert sim.run(25).bought() == 3


def test_a_slow_launch_holds_up_nothing_and_is_counted():
    sim = running(cluster())
    sim.call_delay_s = lambda callee: 15 if callee is Callee.CLOUD else 0
    sim.engine.submit(4)
    sim.run(8)
    assert [(node.id, node.state) for node in sim.status.nodes[1:]] == [("", NodeState.LAUNCHING)] * 2
    assert sim.clock.now - sim.status.time <= 1
    assert sim.run(30).bought() == 2


def test_falls_back_on_zones_then_instance_types_then_node_types_then_on_demand():
    best = kind(spot=True, instance_types=("other",), spot_fallback="on-demand")
    sim = running(cluster(best, kind("big", "large", spot=True)), step_s=0.25)
    for name in ("small", "other", "large"):
        sim.cloud.sell_out(name, Market.SPOT)
    sim.engine.submit(2)
    assert sim.until(sim.workers) < 6
    spot = [(name, "spot", zone) for name in ("small", "other", "large") for zone in "ab"]
    assert pools_tried(sim) == [*spot, ("small", "on-demand", "a")]
    assert sim.failures() == ["launch_refused"] * 6
    assert not sim.cloud.throttled


def test_a_sold_out_pool_rests_and_is_explained():
    sim = running(cluster(kind(spot=True)))
    sim.cloud.sell_out("small", Market.SPOT)
    sim.engine.submit(1)
    (demand,) = sim.run(40).status.demands
    assert demand.reason_code is WaitReason.NO_CAPACITY
    assert "small spot in a, b" in demand.reason
    assert "next try is in" in demand.reason
    assert pools_tried(sim) == [("small", "spot", "a"), ("small", "spot", "b")]
    sim.cloud.stock.clear()
    sim.until(lambda: not sim.engine.queue, 45)


def test_a_sold_out_minimum_blocks_up():
    sim = Sim().up(cluster(kind(instance_type="other", min_workers=1)))
    sim.cloud.sell_out("other")
    monitor_status = sim.run(8).monitor_status
    assert (monitor_status.settled, monitor_status.status.healthy, monitor_status.blocker.code) == (
        False,
        False,
        "launch_refused",
    )


def test_a_short_fill_is_completed_elsewhere():
    sim = running(cluster())
    sim.cloud.stock[Offering("small", "a", Market.ON_DEMAND)] = 2
    sim.engine.submit(10)
    sim.until(lambda: not sim.engine.queue)
    assert [row.zone for row in sim.cloud.alive()] == list("aabbb")


def test_a_quota_is_filled_and_then_left_alone():
    sim = running(cluster())
    sim.cloud.quota = 3
    sim.engine.submit(16)
    assert len(sim.run(45).workers()) == 3
    assert len(pools_tried(sim)) <= 8
    assert {zone for _, _, zone in pools_tried(sim)} == {"a"}


def test_a_wrong_request_is_not_tried_in_other_zones():
    sim = running(cluster())
    sim.cloud.errors["launch"] = [LaunchRefused("No such image.", fallback=Fallback.NONE, cloud_code="InvalidAMIID")]
    sim.engine.submit(1)
    assert "No such image" in sim.run(30).status.demands[0].reason
    assert len(pools_tried(sim)) == 1


def test_a_launch_that_fails_late_moves_to_another_pool():
    sim = Sim().up(cluster(kind(min_workers=1)))
    sim.until(sim.workers)
    sim.cloud.take_away(sim.workers()[0], EndCause.CLOUD, "InsufficientInstanceCapacity")
    assert [row.zone for row in sim.settle().cloud.alive()] == ["b"]


def test_an_outage_ends_nothing_backs_off_and_carries_on():
    sim = running(cluster(kind(min_workers=1)))
    sim.engine.submit(4, seconds=15)
    sim.until(lambda: len(sim.ready()) == 2 and not sim.engine.queue)
    before, calls = sim.workers(), len(sim.cloud.calls)
    sim.cloud.down_until = sim.clock.now + 60
    assert sim.run(59).ready() == before
    assert not sim.status.healthy
    assert len(sim.cloud.calls) - calls <= 15
    sim.until(lambda: len(sim.workers()) == 1, 30)
    assert len(sim.log.texts("cloud")) == 2


def test_stopped_nodes_are_reused_without_their_setup():
    sim = running(cluster(cache=True))
    sim.engine.submit(4, seconds=5)
    sim.until(lambda: sum(row.power is InstanceState.STOPPED for row in sim.cloud.rows.values()) == 2)
    sim.until(lambda: [node.state for node in sim.status.nodes[1:]] == [NodeState.STOPPED] * 2)
    sim.run(10).engine.submit(6)
    sim.until(lambda: not sim.engine.queue)
    assert sim.bought() == 3
    assert [sim.nodes.by_id[id].steps_run.count("sleep 2") for id in sim.workers()] == [1, 1, 1]


@pytest.mark.parametrize(("stopping_s", "bought"), [(20, 1), (200, 2)])
def test_a_node_that_is_still_stopping_is_waited_for_a_while(stopping_s, bought):
    sim = running(cluster(cache=True), step_s=2)
    sim.engine.submit(1, seconds=1)
    sim.until(lambda: sim.log.texts("drain"))
    sim.cloud.transition_s, sim.cloud.lag_s = stopping_s, 5
    sim.until(lambda: not sim.workers())
    sim.engine.submit(1)
    sim.until(sim.workers, 70)
    assert sim.bought() == bought


def test_a_partly_refused_resume_buys_only_what_is_missing():
    sim = running(cluster(cache=True, max_workers=2))
    sim.engine.submit(4, seconds=5)
    sim.until(lambda: [node.state for node in sim.status.nodes[1:]] == [NodeState.STOPPED] * 2)
    sim.run(10).cloud.unstartable = {sim.status.nodes[1].id}
    sim.cloud.lag_s = 10
    sim.engine.submit(4)
    sim.until(lambda: not sim.engine.queue)
    assert (len(sim.workers()), sim.bought()) == (2, 3)


def test_scale_holds_workers_until_it_is_changed():
    sim = running(cluster())
    sim.scale(cpu=3)
    assert len(sim.run(55).ready()) == 3
    assert sim.status.held == {"cpu": 3}
    sim.scale(cpu=1)
    assert len(sim.run(5).workers()) == 1


def test_the_launch_line_names_a_pool_only_where_there_is_a_choice():
    config = cluster(kind(min_workers=2))
    embedded = dataclasses.replace(config, provider=dataclasses.replace(config.provider, type="embedded"))
    lines = [Sim().up(each).run(3).log.texts("launch") for each in (config, embedded)]
    assert lines == [
        ["Launching 2 nodes of type cpu (small on-demand in a): min_workers of cpu is 2"],
        ["Launching 2 nodes of type cpu: min_workers of cpu is 2"],
    ]
