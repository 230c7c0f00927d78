"""Ends the processes of embedded nodes. A script of its own, so that it can outlive the node that calls it.

A process is a node's if its environment names the node's home, which no other folder ever shares, or else if its
parent is. Names and stored pids count for nothing, and psutil checks that a pid was not reused before it signals.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import sys
import time
from collections.abc import Mapping

import psutil

NODE_MARK = "MUSTER_EMBEDDED_NODE"
RAY_MARK = "MUSTER_EMBEDDED_RAY"
_POLL_S = 0.05


def claim(environment: Mapping[str, str], homes: set[str], *, ray_only: bool) -> bool | None:
    """Say whether a process with this environment is to be ended. None: as its parent is."""
    home = environment.get("HOME", "")
    # The monitor starts the workers' agents, and they inherit everything from it but HOME.
    on_a_node = any(os.path.dirname(home) == os.path.dirname(each) for each in homes)
    if on_a_node and home not in homes:
        return False
    if ray_only:
        return environment[RAY_MARK] in homes if RAY_MARK in environment else None
    if on_a_node:
        return True
    return environment[NODE_MARK] in homes if NODE_MARK in environment else None


def find(homes: set[str], *, ray_only: bool) -> set[psutil.Process]:
    found: list[psutil.Process] = []
    unclaimed: dict[int, list[psutil.Process]] = {}
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if pid == os.getpid() or process.uids().real != os.getuid():
                continue
            verdict = claim(_environment(process), homes, ray_only=ray_only)
            if verdict:
                found.append(process)
            elif verdict is None:
                unclaimed.setdefault(process.ppid(), []).append(process)
    for process in found:
        found.extend(unclaimed.pop(process.pid, ()))
    return set(found)


def reap(homes: set[str], *, ray_only: bool, spared: int, grace_s: float, wait_s: float) -> list[int]:
    """Return the pids that outlasted SIGKILL."""
    began = time.monotonic()
    spared_pids = _with_ancestors(spared)
    asked: set[psutil.Process] = set()
    while True:
        # Those found earlier stay on the list, since a parent's death hides its children.
        candidates = find(homes, ray_only=ray_only) | asked
        living = {process for process in candidates if process.pid not in spared_pids and _lives(process)}
        elapsed = time.monotonic() - began
        if not living or elapsed > wait_s:
            return sorted(process.pid for process in living)
        for process in living if elapsed > grace_s else living - asked:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL if elapsed > grace_s else signal.SIGTERM)
        asked |= living
        time.sleep(_POLL_S)


def _environment(process: psutil.Process) -> Mapping[str, str]:
    try:
        return process.environ()
    except psutil.AccessDenied:
        return {}


def _with_ancestors(pid: int) -> set[int]:
    try:
        return {pid, *(parent.pid for parent in psutil.Process(pid).parents())} if pid else set()
    except psutil.Error:
        return set()


def _lives(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("grace_s", type=float)
    parser.add_argument("wait_s", type=float)
    parser.add_argument("--ray-only", action="store_true")
    parser.add_argument("--spare", type=int, default=0, help="a pid to leave, with its ancestors")
    parser.add_argument("--after", type=float, default=0.0, help="seconds to wait first")
    parser.add_argument("homes", nargs="+")
    options = parser.parse_args()
    time.sleep(options.after)
    left = reap(
        set(options.homes),
        ray_only=options.ray_only,
        spared=options.spare,
        grace_s=options.grace_s,
        wait_s=options.wait_s,
    )
    if left:
        sys.exit(f"These processes would not end: {', '.join(map(str, left))}.")


if __name__ == "__main__":
    main()
