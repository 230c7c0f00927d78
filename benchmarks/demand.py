"""From demand until its nodes are launched, five times on one cluster, beside Ray's autoscaler. Needs root.

    python -m benchmarks.demand

It is the race's cluster and demand, without the waits for boot and setup.
"""

import json
import random
import statistics
import sys
import time

from benchmarks.cloud import in_new_cloud, print_table
from benchmarks.race_lap import Lap, spare_ray_its_first_use
from tests.minicloud.ctl import ctl

RUNS = 5
MOST_SHARE = 0.2
RAYS_PERIOD_S = 5.0


def measure(name):
    if name == "ray":
        spare_ray_its_first_use()
    lap, runs = Lap(name, setup_s=0), []
    ctl("set", "boot_s=1", "pending_s=0.3")
    probe = lap.cold_start()
    for _ in range(RUNS):
        time.sleep(RAYS_PERIOD_S + random.uniform(0, RAYS_PERIOD_S))  # so that no run keeps step with a polling loop
        lap.grow(probe)
        runs.append(dict(lap.figures))
        lap.shrink(probe)
    return runs


def row(name, runs):
    seconds = [run["demand_to_launched_s"] for run in runs]
    surplus = sum(run["surplus_launches"] for run in runs)
    return [name, statistics.median(seconds), f"{min(seconds)} to {max(seconds)}", surplus]


def main():
    theirs, ours = (row(name, in_new_cloud("benchmarks.demand", name)) for name in ("ray", "muster"))
    print_table(["", f"Median of {RUNS}, s", "Range", "Surplus launches"], [theirs, ours])
    share = ours[1] / theirs[1]
    print(f"\n{share:.2f} of Ray's time; at most {MOST_SHARE}: {'met' if share <= MOST_SHARE else 'MISSED'}")


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1]))) if sys.argv[1:] else main()
