"""The replay behind `make bench-bill`, on traces that can be worked out by hand."""

import json

import pytest

from benchmarks import bill
from benchmarks.replay.runs import by_muster, by_ray
from benchmarks.replay.trace import generate_trace, task
from muster.schemas.loading import Overrides, check

HEADER = "arrives_s,runs_s,CPU,GPU,memory_mib\n"
CONFIG = check(bill.CONFIG, Overrides()).config


def test_one_task_pays_for_its_nodes_start_and_idle_time(tmp_path, capsys):
    (tmp_path / "trace.csv").write_text(f"\ufeff{HEADER}5,3600,8,0,32768\r\n")
    bill.main(["--trace", str(tmp_path / "trace.csv"), "--quick"])
    last = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert last["ratio"] == pytest.approx((120 + 3600 + 300) / 3600, abs=0.003)
    assert 121 <= last["mean_wait_s"] == last["p95_wait_s"] <= 124


def test_consolidation_keeps_a_long_small_task_off_a_large_node():
    tasks = [task(0, 300, 88, 8, 1024), task(600, 1800, 1, 1, 1024)]
    on, off = (by_muster(CONFIG, tasks, "oldest", consolidation=value) for value in (True, False))
    assert (on.nodes, off.nodes) == (2, 1)
    assert off.usd == pytest.approx(16.288 * (600 + 1800 + 300) / 3600, rel=0.01)
    assert on.usd == pytest.approx((16.288 * (120 + 300 + 15) + 1.006 * (120 + 1800 + 300)) / 3600, rel=0.02)
    assert by_ray(CONFIG, tasks, "oldest").usd == pytest.approx(off.usd, rel=0.01)


def test_the_replay_closes_a_busy_node_though_its_engine_answers_in_no_time():
    tasks = [task(0, 60, 80, 8, 1024), task(130, 400, 1, 0, 1024), task(300, 600, 1, 1, 1024)]
    assert by_muster(CONFIG, tasks, "oldest", consolidation=True).nodes == 2


def test_a_generated_week_depends_only_on_its_seed():
    assert generate_trace(1) == generate_trace(1) != generate_trace(2)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("a,b\n", "has no column arrives_s"),
        (f"{HEADER}1,2,x,0,0\n", "trace.csv:2: give five numbers"),
        (f"{HEADER}1,2,999,0,0\n", "no worker type can hold"),
        (HEADER, "has no task"),
    ],
)
def test_a_bad_trace_is_explained(tmp_path, capsys, text, says):
    (tmp_path / "trace.csv").write_text(text)
    with pytest.raises(SystemExit):
        bill.main(["--trace", str(tmp_path / "trace.csv")])
    assert says in capsys.readouterr().err
