"""The status that the cloud's listing alone gives."""

import pytest

from muster.cluster.status import from_cloud
from muster.model import InstanceState
from muster.status import NodeState
from tests.cluster.scene import config, node


@pytest.mark.parametrize(
    ("instances", "said", "states"),
    [
        ([node("a")], "has no head", [NodeState.UNKNOWN]),
        ([node("head", InstanceState.STOPPED)], "is stopped", [NodeState.STOPPED]),
        ([node("head"), node("a", InstanceState.PENDING)], "no answer", [NodeState.UNKNOWN, NodeState.LAUNCHING]),
        ([node("head", boot_key="first", host_key="")], "no answer", [NodeState.BOOTING]),
    ],
)
def test_the_cloud_alone_never_shows_a_healthy_cluster(instances, said, states):
    status = from_cloud(config(), instances, None, "no answer", 0.0)
    assert not status.healthy
    assert said in status.warnings[0]
    assert [shown.state for shown in status.nodes] == states


def test_the_cost_leaves_out_stopped_nodes_and_is_unknown_if_a_running_one_is():
    priced = [node("head", price_per_hour=0.5), node("a", InstanceState.STOPPED, price_per_hour=9.0)]
    assert from_cloud(config(), priced, None, "", 0.0).cost.per_hour == 0.5
    assert from_cloud(config(), [*priced, node("b")], None, "", 0.0).cost.per_hour is None
