"""What the embedded provider needs to know of this machine."""

from __future__ import annotations

import functools
import importlib.util
import os
import random
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from muster.errors import CloudRefused, UsageError
from muster.model import Resources

EMBEDDED_PORTS = range(20000, 32768)  # above Ray's worker ports, below those that the system hands out

LOOPBACK = "127.0.0.1"
_MODULES = {"ray": ("ray", "grpc", "google.protobuf"), "none": ()}
_WORK_SHARE_OF_MEMORY = 0.7  # as Ray reckons it


def require_support(engine: str) -> None:
    if os.name != "posix":
        raise UsageError("The embedded provider needs Linux or macOS.", "On Windows, run Muster under WSL.")
    missing = [name for name in ("psutil", "prometheus_client", *_MODULES[engine]) if not _installed(name)]
    if missing:
        raise UsageError(
            f"The embedded provider needs {', '.join(missing)}, which {sys.executable} does not have.",
            "Install Muster with its `embedded` extra: in its checkout, run pip install '.[embedded]'.",
            code="missing_extra",
        )


def resources() -> Resources:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return {"CPU": os.cpu_count() or 1, "memory": int(memory * _WORK_SHARE_OF_MEMORY)}


@functools.cache
def boot_id() -> str:
    if sys.platform == "linux":
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    command = ["/usr/sbin/sysctl", "-n", "kern.bootsessionuuid"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        try:
            probe.bind((LOOPBACK, port))
        except OSError:
            return False
    return True


def free_ports() -> Iterator[int]:
    """Yield free ports in random order, so that clusters prepared at the same moment do not choose alike."""
    yield from filter(is_free, random.SystemRandom().sample(EMBEDDED_PORTS, len(EMBEDDED_PORTS)))
    raise CloudRefused(f"No port from {EMBEDDED_PORTS.start} to {EMBEDDED_PORTS[-1]} is free on {LOOPBACK}.")


def _installed(name: str) -> bool:
    try:
        return importlib.util.find_spec(name) is not None
    except ModuleNotFoundError:
        return False
