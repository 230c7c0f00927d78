"""How many round trips a command waits for, one after another. Needs root.

    python -m benchmarks.round_trips

Each command is timed with and without an added delay on every API call, and then on the SSH link. The difference,
divided by the delay, is the count. Calls that overlap count once, which is how a distant user feels them.
"""

import contextlib
import json
import queue
import shlex
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path

DELAY_S = 1.0


def relay(host, port, delay_file):
    """An SSH proxy command that holds back what the laptop sends."""
    delay_s = float(Path(delay_file).read_text())
    link, held = socket.create_connection((host, int(port))), queue.SimpleQueue()
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def take():
        while data := sys.stdin.buffer.read1():
            held.put((time.monotonic() + delay_s, data))

    def send():
        while True:
            due, data = held.get()
            time.sleep(max(0.0, due - time.monotonic()))
            link.sendall(data)

    time.sleep(delay_s)  # TCP's own handshake
    for work in (take, send):
        threading.Thread(target=work, daemon=True).start()
    with contextlib.suppress(OSError):
        while data := link.recv(65536):
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()


def measure():
    from benchmarks.cloud import MUSTER, timed
    from tests.minicloud.ctl import ctl

    folder = Path(tempfile.mkdtemp())
    config, delay_file = folder / "trips.yaml", folder / "delay"
    proxy = shlex.join([sys.executable, "-S", __file__, "relay", "%h", "%p", str(delay_file)])
    provider = {"type": "aws", "region": "us-west-2"}
    document = {"cluster_name": "trips", "engine": "none", "provider": provider, "auth": {"ssh_proxy_command": proxy}}
    config.write_text(json.dumps(document))

    def took(words, api_s=0.0, ssh_s=0.0):
        ctl("set", f"api_s={api_s}")
        delay_file.write_text(str(ssh_s))
        return timed(MUSTER, *words)

    commands = {
        "`up` with nothing changed": ("up", "-y", config),
        "`status`": ("status", config),
        "`exec true`": ("exec", config, "true"),
    }
    took(("up", "-y", config))
    rows = []
    for title, words in commands.items():
        base_s = min(took(words), took(words))
        api, ssh = took(words, api_s=DELAY_S) - base_s, took(words, ssh_s=DELAY_S / 2) - base_s
        rows.append([title, max(0, round(api / DELAY_S)), max(0, round(ssh / (DELAY_S / 2)))])
    print(json.dumps(rows))


if __name__ == "__main__":
    if sys.argv[1:2] == ["relay"]:
        relay(*sys.argv[2:])
    elif sys.argv[1:2] == ["inside"]:
        measure()
    else:
        from benchmarks.cloud import in_new_cloud, print_table

        print_table(["Round trips in sequence", "API", "SSH"], in_new_cloud("benchmarks.round_trips", "inside"))
