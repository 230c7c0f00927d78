"""Brings a head back after a reboot. Its monitor then looks after the workers."""

import time

from . import layout
from .caller import ask
from .limits import REBOOT_S


def carry_on(archive: str) -> int:
    """Only from where all was well moments ago: a step that reboots must not loop, nor a stopped cluster start."""
    plan, kept, report = (layout.load(path) for path in (layout.PLAN, layout.KEPT, layout.REPORT))
    if not (plan and kept and report) or layout.is_locked(layout.DAEMON_LOCK):
        return 0
    journal = layout.load(layout.JOURNAL)
    if journal and journal["start_stamp"] and not journal["running"] and time.time() - report["time"] < REBOOT_S:
        ask(archive, "submit", plan["plan"])
        ask(archive, "keep-alive", {name: kept[name] for name in ("argv", "lock_path", "log_path")})
    return 0
