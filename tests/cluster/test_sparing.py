"""Cases in which a command could cost the user a disk or a result."""

import contextlib
from types import SimpleNamespace

import pytest

from muster.autoscaler.terminator import TeardownAction
from muster.cluster import temporary
from muster.cluster.results import UpOptions, agree
from muster.cluster.up.preflight import unless_stale
from muster.errors import ConnectFailure, MusterError, Unreachable
from muster.model import InstanceState
from tests.cluster.scene import HEAD_KEY, config, node


def test_secrets_from_an_earlier_cluster_are_not_used_to_judge_stopped_workers():
    stopped = [node("head", InstanceState.STOPPED), node("a", InstanceState.STOPPED)]
    own, earlier = SimpleNamespace(head_key_public=HEAD_KEY), SimpleNamespace(head_key_public="ssh-ed25519 OLD")
    assert (unless_stale(own, stopped), unless_stale(earlier, stopped)) == (own, None)


@pytest.mark.parametrize(
    ("results", "action"), [([("~/out", "out")], TeardownAction.STOP), ([], TeardownAction.TERMINATE)]
)
def test_a_lost_connection_keeps_the_head_if_there_were_results_to_fetch(monkeypatch, results, action):
    policy = temporary.TeardownPolicy()
    monkeypatch.setattr(temporary, "temporary_cluster", lambda *_: contextlib.nullcontext(policy))
    client = SimpleNamespace(config=config(), file="c.yaml", store=SimpleNamespace(known_head=lambda: None))

    def job(client):
        raise Unreachable("It dropped.", failure=ConnectFailure.DROPPED)

    with pytest.raises(MusterError, match="It dropped"):
        temporary.run(client, job, results, UpOptions(), agree)
    assert policy.action_for(node("head")) is action
