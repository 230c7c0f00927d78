"""The `ray` command of an embedded node. It is copied there and run by Ray's Python, so it imports none of Muster."""

from __future__ import annotations

import json
import os
import re
import socket
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

LOOPBACK = "127.0.0.1"
_DASHBOARD_PORT = 8265
# Nodes share one address and one disk, so the file's choice of these would collide.
_REPLACED = re.compile(
    r"--(?:[a-z-]*-port|port|worker-port-list|redis-shard-ports|address|node-ip-address|dashboard-host"
    r"|temp-dir|[a-z-]*-socket-name|autoscaling-config)"
)


def start_arguments(given: Sequence[str], node: Mapping[str, Any], known_flags: Collection[str]) -> list[str]:
    """Return the arguments of `ray start`, confined to this node. `known_flags` are those of the installed release."""
    kept, dropped = _split(given)
    flags = {word.partition("=")[0] for word in kept}
    added = [f"--node-ip-address={LOOPBACK}", "--min-worker-port=0", "--max-worker-port=0"]
    added.append("--dashboard-agent-listen-port=0")
    if "--object-store-memory" not in flags:
        added.append(f"--object-store-memory={node['object_store_bytes']}")
    # Older releases put a worker's sockets in the head's folder, where workers race for the names.
    has_socket_flags = "--raylet-socket-name" in known_flags
    if has_socket_flags:
        prefix = f"{node['temp']}/{os.getpid()}"
        added += [f"--raylet-socket-name={prefix}-r", f"--plasma-store-socket-name={prefix}-p"]
    if "--head" in flags or not has_socket_flags:
        added.append(f"--temp-dir={node['temp']}/ray")
    if "--head" not in flags:
        return [*kept, *added, f"--address={LOOPBACK}:{node['engine_port']}"]
    added += [f"--port={node['engine_port']}", f"--dashboard-host={LOOPBACK}"]
    added.append(f"--dashboard-port={_free_port(dropped.get('--dashboard-port', str(_DASHBOARD_PORT)))}")
    if "--ray-client-server-port" in dropped:
        added.append(f"--ray-client-server-port={_free_port(dropped['--ray-client-server-port'])}")
    if "--include-dashboard" not in flags:
        added.append("--include-dashboard=false")
    if "--no-monitor" not in flags:
        added.append("--no-monitor")
    return [*kept, *added]


def client_arguments(given: Sequence[str], engine_port: int) -> list[str]:
    """Return another command's arguments, with Ray's usual port on this machine replaced by this cluster's."""
    usual = re.compile(r"^(--address=)?(?:localhost|127\.0\.0\.1):6379$")
    return [usual.sub(rf"\g<1>{LOOPBACK}:{engine_port}", word) for word in given]


def subcommand_index(arguments: Sequence[str]) -> int:
    index = 0
    while index < len(arguments) and arguments[index].startswith("-"):
        index += 2 if arguments[index] in ("--logging-level", "--logging-format") else 1
    return index


def _split(given: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    kept, dropped = [], {}
    words = iter(given)
    for word in words:
        flag, equals, value = word.partition("=")
        if _REPLACED.fullmatch(flag):
            dropped[flag] = value if equals else next(words, "")
        else:
            kept.append(word)
    return kept, dropped


def _free_port(wanted: str = "0") -> int:
    with socket.socket() as probe:
        try:
            probe.bind((LOOPBACK, int(wanted)))
        except (OSError, ValueError, OverflowError):
            probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def _confine(arguments: Sequence[str]) -> None:
    """Keep Ray on loopback. Its own loopback mode refuses workers, and its cluster mode takes an outward address."""
    from ray._private import ray_constants, services

    ray_constants.ENABLE_RAY_CLUSTER = True
    services.get_node_ip_address = lambda *_, **__: LOOPBACK
    services.resolve_ip_for_localhost = lambda address: address
    if not any(word.startswith("--ray-client-server-port") for word in arguments):
        os.environ["RAY_START_HOOK"] = "__main__.without_client_server"


def without_client_server(parameters: Any, head: bool) -> None:
    """Turn off Ray's client server, which would take one fixed port. No flag does, so Ray calls this as a hook."""
    parameters.ray_client_server_port = None
    del os.environ["RAY_START_HOOK"]


def main() -> None:
    node = json.loads(Path(__file__).with_name("node.json").read_bytes())
    index = 1 + subcommand_index(sys.argv[1:])
    command, given = sys.argv[index : index + 1], sys.argv[index + 1 :]
    if command in (["stop"], ["start"]) and "--help" not in given:  # A node runs one Ray, so a start replaces the last.
        code = subprocess.call([*node["stop_command"], f"--spare={os.getpid()}"])
        if code or command == ["stop"]:
            sys.exit(code)
    if command == ["start"]:
        if "MUSTER_HOOK_DIR" in os.environ:  # The start hook does this for the real `ray`, and does not know this one.
            given = [word for word in given if word != "--block"]
        os.environ.pop("RAY_ADDRESS", None)
        os.environ.update(
            MUSTER_EMBEDDED_RAY=node["home"], RAY_USAGE_STATS_ENABLED="0", DASHBOARD_METRIC_PORT=str(_free_port())
        )

    from ray.scripts import scripts

    if command == ["start"]:
        given = start_arguments(given, node, {flag for option in scripts.start.params for flag in option.opts})
        _confine(given)
    sys.argv = ["ray", *sys.argv[1 : index + 1], *client_arguments(given, node["engine_port"])]
    sys.exit(scripts.main())


if __name__ == "__main__":
    main()
