"""Real Ray asks, and the monitor buys, explains and removes. The tests share one cluster, in order."""

import textwrap

import pytest

from tests.e2e.harness import wait_for

MACHINE = {"InstanceType": "m5.large"}
CONFIG = {
    "cluster_name": "scaling",
    "provider": {"type": "aws", "region": "us-west-2", "cache_stopped_nodes": False},
    "max_workers": 2,
    "idle_timeout_minutes": 0.1,
    "head_node_type": "head",
    "available_node_types": {
        "head": {"node_config": MACHINE, "resources": {"CPU": 0}},
        "small": {"node_config": MACHINE, "resources": {"CPU": 1}, "price_per_hour": 0.1},
        "large": {"node_config": MACHINE, "resources": {"CPU": 4, "GPU": 8}, "price_per_hour": 3},
    },
    "head_start_ray_commands": [
        "ray start --head --port=6379 --include-dashboard=false --autoscaling-config=~/ray_bootstrap_config.yaml"
    ],
    "worker_start_ray_commands": ["ray start --address=$RAY_HEAD_IP:6379"],
}


class Scaling:
    def __init__(self, cloud):
        self.cloud = cloud
        self.config = cloud.write_config(CONFIG)
        self._before = set()

    def drive(self, program):
        """Starts a driver on the head."""
        script = self.cloud.cwd / "driver.py"
        script.write_text("import ray, time\nray.init()\n" + textwrap.dedent(program))
        return self.cloud.spawn("submit", self.config, script)

    def status(self):
        return self.cloud.muster_json("status", self.config, check=False)

    def bought(self):
        """The types of all workers launched since the cluster was last empty."""
        workers = self.cloud.instances("worker", live=False)
        return sorted(i["tags"]["muster:node-type"] for i in workers if i["id"] not in self._before)

    def wait_until_empty(self):
        wait_for(lambda: not self.cloud.instances("worker"), 120, "idle workers to be ended")
        self._before = {i["id"] for i in self.cloud.instances("worker", live=False)}


@pytest.fixture(scope="module")
def cluster(module_cloud):
    scaling = Scaling(module_cloud)
    module_cloud.muster("up", "-y", scaling.config)
    return scaling


@pytest.fixture
def empty(cluster):
    cluster.wait_until_empty()
    return cluster


def test_tasks_get_the_cheapest_nodes_and_a_second_batch_buys_nothing(empty):
    program = """
        @ray.remote(num_cpus=1)
        def task(seconds):
            while sum(node["Alive"] for node in ray.nodes()) < 3:
                time.sleep(0.5)
            time.sleep(seconds)
        for seconds in (1, 2, 0):
            ray.get([task.remote(seconds) for _ in range(2)])
    """
    empty.drive(program).wait(check=True)

    assert empty.bought() == ["small", "small"]


def test_a_placement_group_gets_a_node_for_each_bundle(empty):
    program = """
        group = ray.util.placement_group([{"CPU": 1}, {"GPU": 1}], strategy="STRICT_SPREAD")
        ray.get(group.ready())
    """
    empty.drive(program).wait(check=True)

    assert empty.bought() == ["large", "small"]


def test_requested_resources_are_held_past_the_idle_timeout(empty):
    request = "from ray.autoscaler.sdk import request_resources\nrequest_resources(num_cpus={})"
    empty.drive(request.format(1)).wait(check=True)

    def held_though_idle():
        status = empty.status()
        idle = [node for node in status["nodes"] if node["state"] == "idle"]
        return idle and status["time"] - idle[0]["since"] > 10 and status

    status = wait_for(held_though_idle, 120, "a worker that stays past its timeout")
    assert status["requested"] == [{"resources": {"CPU": 1}, "count": 1}]
    assert "request_resources" in status["nodes"][1]["kept_by"]
    assert empty.bought() == ["small"]
    empty.drive(request.format(0)).wait(check=True)


def test_each_kind_of_waiting_is_told_apart_in_status_log_and_driver(empty):
    program = """
        @ray.remote(num_cpus=4)
        class Holder:
            def ping(self): pass
        @ray.remote
        def task(): pass
        holders = [Holder.remote() for _ in range(2)]
        waiting = [task.options(num_cpus=0, resources={"cpu": 1}).remote(), task.options(num_gpus=16).remote()]
        ray.get([holder.ping.remote() for holder in holders])
        ray.get(task.remote())
    """
    driver = empty.drive(program)

    def explained():
        demands = empty.status()["demands"]
        return (
            sorted(demand["reason_code"] for demand in demands) == ["held", "no_node_type", "no_node_type"] and demands
        )

    reasons = {tuple(demand["resources"]): demand["reason"] for demand in wait_for(explained, 200, "three reasons")}
    assert "num_cpus" in reasons["cpu",]
    assert "8" in reasons["CPU", "GPU"]
    assert "max_workers" in reasons["CPU",]
    assert empty.bought() == ["large", "large"]
    phrases = (reasons["cpu",], reasons["CPU", "GPU"], "by itself")

    def log():
        return empty.cloud.muster("monitor", empty.config, "--no-follow").stdout

    for text in (log, lambda: driver.stdout + driver.stderr):
        wait_for(lambda text=text: all(phrase in text() for phrase in phrases), what=f"all of {phrases}")
