"""What the benchmarks that run on the simulated EC2 share. Each re-runs itself on a new cloud's laptop."""

import json
import os
import platform
import statistics
import subprocess
import sys
import time
from pathlib import Path

from tests.minicloud.ctl import ctl

ROOT = Path(__file__).resolve().parent.parent
MINICLOUD = str(ROOT / "tests" / "minicloud" / "minicloud")
MUSTER = str(Path(sys.executable).with_name("muster"))


def in_new_cloud(module, *arguments):
    """Runs a module on the laptop of a new cloud, and returns the JSON on its last line."""
    command = [MINICLOUD, "run", "--", sys.executable, "-m", module, *map(str, arguments)]
    environment = {name: value for name, value in os.environ.items() if name != "MUSTER_HOME"}
    output = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return json.loads(output.splitlines()[-1])


def live():
    return [i for i in ctl("instances") if i["state"] not in ("shutting-down", "terminated")]


def head_id():
    return next(i["id"] for i in live() if "head" in i["tags"].values())


def on_instance(instance_id, command, **options):
    return subprocess.run([MINICLOUD, "shell", instance_id, command], capture_output=True, text=True, **options)


def timed(*argv, log=subprocess.DEVNULL):
    start = time.time()
    subprocess.run([str(word) for word in argv], stdin=subprocess.DEVNULL, stdout=log, stderr=log, check=True)
    return time.time() - start


def median_time(*argv, log=subprocess.DEVNULL, runs=7):
    return statistics.median(timed(*argv, log=log) for _ in range(runs))


def wait(condition, limit_s=400.0):
    """When the condition came true."""
    deadline = time.time() + limit_s
    while not condition():
        if time.time() > deadline:
            raise TimeoutError
        time.sleep(0.2)
    return time.time()


def print_table(titles, rows):
    print(f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, Python {platform.python_version()}\n")
    for row in (titles, ["---"] * len(titles), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
