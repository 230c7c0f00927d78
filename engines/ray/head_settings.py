"""Adds Muster's settings to `ray start --head`. The start hook loads it in Ray's Python, so it imports none of Muster.

They go in `--system-config`, which Ray hands to every node and driver. Variables would reach only some processes,
and a gRPC server drops a client that pings more often than the server was told to expect.
"""

from __future__ import annotations

import fcntl
import importlib.metadata
import importlib.util
import json
import mmap
import os
import re
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

# A caller waits for a task on a machine that has vanished until a ping fails, even once Ray knows that the node is
# dead. Ray's defaults make that seven minutes. The timeout is the one that Ray's servers already allow their clients.
KEEPALIVE = {"grpc_client_keepalive_time_ms": 5_000, "grpc_client_keepalive_timeout_ms": 20_000}
KEEPALIVE_SINCE = (2, 40)
STORAGE_SINCE = (2, 61)
# How often waiting tasks are reported. The node's variables give the values; here they reach every driver.
REPORT_PERIODS = ("report_worker_backlog_interval_ms", "gcs_pull_resource_loads_period_milliseconds")

_FLAG = "--system-config"


def with_settings(arguments: list[str], state: Path) -> list[str]:
    """Return the arguments with each group of settings that this Ray has and that the user has left alone."""
    rest, given = _split(arguments)
    version = importlib.metadata.version("ray")
    release = tuple(int(number) for number in re.findall(r"\d+", version)[:2])
    added: dict[str, object] = {}
    if release >= KEEPALIVE_SINCE and _may_set(KEEPALIVE, given):
        added.update(KEEPALIVE)
    periods = {name: os.environ.get(f"RAY_{name}", "") for name in REPORT_PERIODS}
    if release >= KEEPALIVE_SINCE and all(map(str.isdecimal, periods.values())) and _ray_knows(periods):
        added.update({name: int(value) for name, value in periods.items()})
    storage = {"gcs_storage": "rocksdb", "gcs_storage_path": str(state / "gcs")}
    uses_redis = "RAY_REDIS_ADDRESS" in os.environ or any(word.partition("=")[0] == "--address" for word in rest)
    if release >= STORAGE_SINCE and not uses_redis and _may_set(storage, given) and not _is_in_use(state):
        _prepare(state, f"Ray {version} on Python {sys.version_info[0]}.{sys.version_info[1]}")
        added.update(storage)
    return [*rest, f"{_FLAG}={json.dumps({**added, **given})}"] if added else arguments


def _split(arguments: list[str]) -> tuple[list[str], dict[str, object]]:
    """Return the other arguments, and the user's own system config."""
    rest, given = [], {}
    words = iter(arguments)
    for word in words:
        flag, equals, value = word.partition("=")
        if flag == _FLAG:
            given = {**json.loads(value if equals else next(words, ""))}
        else:
            rest.append(word)
    return rest, given


def _may_set(names: Iterable[str], given: dict[str, object]) -> bool:
    """Say whether the user sets none of these, and Ray knows them all."""
    return not any(name in given or f"RAY_{name}" in os.environ for name in names) and _ray_knows(names)


def _ray_knows(names: Iterable[str]) -> bool:
    """Say whether this Ray has all of these settings. It does not start with an unknown one."""
    spec = importlib.util.find_spec("ray")
    if spec is None or spec.origin is None:
        return False
    server = Path(spec.origin).parent / "core/src/ray/gcs/gcs_server"
    with server.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as program:
        return all(program.find(f"RAY_{name}".encode()) >= 0 for name in names)


def _is_in_use(state: Path) -> bool:
    """Say whether a running Ray holds the database, as when the start commands have no `ray stop`."""
    for lock in state.rglob("LOCK"):
        with lock.open("ab") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                return True
    return False


def _prepare(state: Path, writer: str) -> None:
    """Empty the folder, unless the node is recovering from a crash or a reboot with the Ray that wrote it."""
    written_by = state / "written-by"
    if os.environ.pop("MUSTER_RECOVERING", "") and written_by.exists() and written_by.read_text() == writer:
        return
    if state.exists():
        shutil.rmtree(state)
    state.mkdir(mode=0o700)
    (state / "gcs").mkdir()
    written_by.write_text(writer)
