"""Queues more tasks than the cluster can hold until it has grown, then counts the tasks that each node ran."""

import os
import sys
import time
from collections import Counter

import ray

WANTED_NODES = 3
QUEUED_TASKS = 24
PATIENCE_S = 120


@ray.remote(num_cpus=1)
def work():
    time.sleep(0.5)
    return os.environ["MUSTER_NODE_ID"]


def main():
    ray.init(address="auto")
    print(f"The cluster has {ray.cluster_resources().get('CPU', 0):g} CPUs. Keeping {QUEUED_TASKS} tasks queued.")
    ran = Counter()
    queued = []
    deadline = time.monotonic() + PATIENCE_S
    while len(ran) < WANTED_NODES and time.monotonic() < deadline:
        queued += [work.remote() for _ in range(QUEUED_TASKS - len(queued))]
        done, queued = ray.wait(queued, timeout=1)
        for node in ray.get(done):
            if node not in ran:
                print(f"Node {node} is taking tasks.", flush=True)
            ran[node] += 1
    if len(ran) < WANTED_NODES:
        sys.exit(f"Only {len(ran)} of {WANTED_NODES} nodes took tasks in {PATIENCE_S} s. `muster status` says why.")
    ran.update(ray.get(queued))

    print(f"{sum(ran.values())} tasks ran on {len(ran)} nodes:")
    for node, count in ran.most_common():
        print(f"  {node}  {count:3} tasks")


if __name__ == "__main__":
    main()
