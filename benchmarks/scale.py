"""100 plain workers on the simulated EC2, beside a parallel-ssh script that runs the same steps. Needs root.

python -m benchmarks.scale [--workers 100]
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3

from benchmarks.cloud import MUSTER, head_id, in_new_cloud, median_time, on_instance, print_table, timed
from tests.minicloud.ctl import ctl

BOOT_S = 20
STEPS = ["sleep 30", "echo done > ~/set-up"]
IDLE_S = 30
MONITOR_USE = "pid=$(pgrep -f 'muster.autoscaler.monito[r]'); cut -d' ' -f14,15 /proc/$pid/stat; ps -o rss= -p $pid"


def with_ssh(workers, folder):
    key = folder / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    ssh = ["ssh", "-i", key, "-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null", "-oConnectTimeout=2"]

    def set_up(address):
        command = [*ssh, f"ubuntu@{address}", " && ".join(STEPS)]
        for _ in range(100):
            if subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0:
                return
            time.sleep(1)
        raise TimeoutError(address)

    start = time.time()
    ec2 = boto3.client("ec2", "us-west-2")
    ec2.import_key_pair(KeyName="plain", PublicKeyMaterial=Path(f"{key}.pub").read_bytes())
    group = ec2.create_security_group(GroupName="plain", Description="plain")["GroupId"]
    ec2.authorize_security_group_ingress(GroupId=group, IpProtocol="tcp", FromPort=22, ToPort=22, CidrIp="0.0.0.0/0")
    count = workers + 1
    machines = {"ImageId": "ami-0123456789abcdef0", "InstanceType": "m5.large", "MinCount": count, "MaxCount": count}
    ec2.run_instances(KeyName="plain", SecurityGroupIds=[group], **machines)
    addresses = []
    while len(addresses) < count:
        time.sleep(1)
        rows = [row for batch in ec2.describe_instances()["Reservations"] for row in batch["Instances"]]
        addresses = [row["PublicIpAddress"] for row in rows if row.get("PublicIpAddress")]
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(set_up, addresses))
    return {"ready_s": time.time() - start}


def with_muster(workers, folder):
    machine = {"node_config": {"InstanceType": "m5.large"}}
    config = folder / "scale.yaml"
    document = {
        "cluster_name": "scale",
        "engine": "none",
        "provider": {"type": "aws", "region": "us-west-2", "cache_stopped_nodes": False},
        "max_workers": workers,
        "head_node_type": "head",
        "available_node_types": {"head": machine, "worker": {**machine, "min_workers": workers}},
        "setup_commands": STEPS,
    }
    config.write_text(json.dumps(document))
    figures = {"ready_s": timed(MUSTER, "up", "-y", config, log=2)}
    figures["launch_calls"] = sum(call["action"] == "RunInstances" for call in ctl("calls"))
    time.sleep(IDLE_S)  # host keys are swapped and logs fetched after `up` returns
    before = on_instance(head_id(), MONITOR_USE, check=True).stdout.split()
    time.sleep(IDLE_S)
    after = on_instance(head_id(), MONITOR_USE, check=True).stdout.split()
    ticks = sum(map(int, after[:2])) - sum(map(int, before[:2]))
    screen = subprocess.run([MUSTER, "status", config], capture_output=True, text=True, check=True).stdout
    return figures | {
        "monitor_core": ticks / os.sysconf("SC_CLK_TCK") / IDLE_S,
        "monitor_mb": int(after[2]) / 1024,
        "status_s": median_time(MUSTER, "status", config),
        "status_lines": len(screen.splitlines()),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workers", type=int, default=100)
    parser.add_argument("--inside", choices=["ssh", "muster"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        ctl("set", f"boot_s={BOOT_S}", f"pending_s={BOOT_S / 4}", f"iam_s={BOOT_S / 2}")
        contender = with_ssh if options.inside == "ssh" else with_muster
        print(json.dumps(contender(options.workers, Path(tempfile.mkdtemp()))))
        return
    plain, ours = (
        in_new_cloud("benchmarks.scale", "--workers", options.workers, "--inside", name) for name in ("ssh", "muster")
    )
    print_table(
        [f"{options.workers} workers", "Measured", "At most"],
        [
            ["The script, until all have run the steps", f"{plain['ready_s']:.0f} s", ""],
            [
                "`up`, until all are ready",
                f"{ours['ready_s']:.0f} s, {ours['ready_s'] / plain['ready_s']:.2f}x",
                "1.5x",
            ],
            ["`RunInstances` calls", ours["launch_calls"], 3],
            ["`status`", f"{ours['status_s']:.2f} s, {ours['status_lines']} lines", "2 s, one screen"],
            ["The idle monitor's memory", f"{ours['monitor_mb']:.0f} MB", "250 MB"],
            ["The idle monitor's share of a core", f"{ours['monitor_core']:.1%}", "5%"],
        ],
    )


if __name__ == "__main__":
    main()
