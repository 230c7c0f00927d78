"""How soon a job starts, beside `ray job submit` on the same cluster, and what history costs `job ls`. Needs root.

    python -m benchmarks.jobs

A job's start is the time that its command reads, on the clock that the laptop and the simulated head share. Ray's
tunnel is open beforehand, while Muster connects each time.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.cloud import MUSTER, head_id, in_new_cloud, median_time, on_instance, print_table, timed, wait
from muster import serde
from muster.autoscaler.jobs.model import QUEUE_FILE, JobRecord, Queue, record_file
from muster.autoscaler.jobs.store import RECENT_JOBS
from muster.autoscaler.protocol import LOCK_FILE
from muster.status import JobState, JobStatus

FILES = 2000
FILE_BYTES = 4000
RUNS = 3
MARK_START = "date +%s.%N >/tmp/started.new && mv /tmp/started.new /tmp/started"
CLUSTER = {
    "cluster_name": "jobs",
    "provider": {"type": "aws", "region": "us-west-2"},
    "max_workers": 0,
    "setup_commands": [],
    "head_start_ray_commands": ["ray start --head --port=6379 --object-store-memory=200000000"],
}
# Stores the files given on standard input, and has the monitor restart so that it reads them.
PLANT = f"""
import json, os, sys
for path, text in json.load(sys.stdin).items():
    open(path, "w").write(text)
lock = os.path.abspath("{LOCK_FILE}")
for pid in filter(str.isdigit, os.listdir("/proc")):
    try:
        if any(os.readlink(f"/proc/{{pid}}/fd/{{fd}}") == lock for fd in os.listdir(f"/proc/{{pid}}/fd")):
            os.kill(int(pid), 9)
    except OSError:
        pass
"""


def write_files(folder, count):
    for number in range(count):
        path = folder / f"package{number // 50}" / f"module{number}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"DATA = '{os.urandom(FILE_BYTES // 2).hex()}'\n")


def time_to_start(argv):
    head = head_id()
    on_instance(head, "rm -f /tmp/started")
    began = time.time()
    subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    started = on_instance(head, "until cat /tmp/started; do sleep 0.2; done 2>/dev/null", timeout=300).stdout
    time.sleep(3)  # the job ends before the next is timed
    return float(started) - began


def compare_starts(config, folder):
    with open(folder / "dashboard", "w+") as said:
        tunnel = subprocess.Popen([MUSTER, "dashboard", config], stdout=said, stderr=said)
        wait(lambda: "RAY_AUTH_TOKEN=" in (folder / "dashboard").read_text())
    os.environ.update(re.findall(r"(RAY_\w+)=(\S+)", (folder / "dashboard").read_text()))
    code = folder / "code"
    ray = ["ray", "job", "submit", "--no-wait", "--working-dir", code, "--", "sh", "-c", MARK_START]
    muster = [MUSTER, "job", "submit", config, "--workdir", code, "--", MARK_START]
    write_files(code, 1)
    time_to_start(ray), time_to_start(muster)  # Ray's first job pays for starting its job manager
    rows = []
    for title, changed in (("all 2,000 files new", FILES), ("one file edited", 1), ("nothing changed", 0)):
        pairs = []
        for _ in range(RUNS):
            write_files(code, changed)
            pairs.append((time_to_start(ray), time_to_start(muster)))
        theirs, ours = map(statistics.median, zip(*pairs, strict=True))
        rows.append([f"`submit` until the job starts: {title}", theirs, ours, 1])
    tunnel.terminate()
    listed = json.loads(subprocess.check_output([MUSTER, "job", "ls", config, "--json"]))["jobs"]
    assert {(job["kind"], job["state"]) for job in listed} == {("job", "succeeded"), ("ray", "succeeded")}, listed
    return rows


def time_listing(config, finished):
    """Gives the head the files that so many finished jobs leave, and times `job ls`."""
    now, command = time.time(), "python train.py --epochs 3"
    ended = {"exit_code": 0, "attempts": 1, "command": command, "submitted": now, "started": now, "ended": now}
    records = [JobRecord(JobStatus(str(n), f"sweep-{n}", JobState.SUCCEEDED, **ended)) for n in range(1, finished + 1)]
    files = {record_file(record.status.id): serde.dumps(record).decode() for record in records}
    files[QUEUE_FILE] = serde.dumps(Queue(finished + 1, recent=records[-RECENT_JOBS:])).decode()
    on_instance(head_id(), "cat >~/plant.py", input=PLANT, check=True)
    on_instance(head_id(), "cd && python3 plant.py", input=json.dumps(files), check=True)
    time.sleep(10)
    listed = json.loads(subprocess.check_output([MUSTER, "job", "ls", config, "--json"]))
    assert listed["older"] + sum(job["kind"] == "job" for job in listed["jobs"]) == finished
    return median_time(MUSTER, "job", "ls", config, runs=5), median_time(MUSTER, "job", "ls", config, "--all")


def measure():
    folder = Path(tempfile.mkdtemp())
    config = folder / "jobs.yaml"
    config.write_text(json.dumps(CLUSTER))
    timed(MUSTER, "up", "-y", config, log=sys.stderr)
    rows = compare_starts(config, folder)
    few, many = time_listing(config, 10), time_listing(config, 10_000)
    rows.append(["`job ls` with 10,000 finished jobs, beside 10", few[0], many[0], 2])
    rows.append(["The same with `--all`", few[1], many[1], None])
    print(json.dumps(rows))


def main():
    rows = in_new_cloud("benchmarks.jobs", "inside")
    shown = [[title, f"{a:.2f} s", f"{b:.2f} s", f"{b / a:.2f}", most or ""] for title, a, b, most in rows]
    print_table(["", "Beside", "Muster", "Share", "Target"], shown)
    return int(any(most and ours > most * beside for _, beside, ours, most in rows))


if __name__ == "__main__":
    sys.exit(measure() if sys.argv[1:2] == ["inside"] else main())
