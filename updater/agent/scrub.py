"""Removes what must not be in an image."""

import glob
import os
import shutil
from typing import List, Optional

from . import account, commands, container, layout
from .journal import Journal
from .layout import AgentError, Json

_SYSTEM = (
    "rm -rf /etc/ssh/ssh_host_* /root/.ssh/authorized_keys /var/lib/cloud/instance /var/lib/cloud/instances "
    "/var/lib/cloud/data /var/lib/cloud/sem /var/log/cloud-init*.log && sync"
)


def scrub(plan: Optional[Json], journal: Journal, mounted: List[str]) -> None:
    files = list(commands.files_of(plan)) if plan else []
    if journal.container:
        container.remove_files(journal.container, files)
        container.stop(journal.container)
    layout.store(layout.JOURNAL, vars(journal.for_image()))
    kept = (layout.AGENT_DIR, layout.PYTHON_DIR, layout.PIP_DIR, layout.JOURNAL, layout.DAEMON_LOCK, layout.SOCKET)
    own = [f"{folder}/{name}" for folder in (layout.NODE_DIR, layout.AGENT_DIR) for name in os.listdir(folder)]
    own = [path for path in own if path not in (*kept, layout.LAUNCHER) and not path.endswith(".zip")]
    keys = glob.glob(".ssh/authorized_keys*")
    stubborn = [path for path in (*files, *map(os.path.expanduser, mounted), *own, *keys) if not _remove(path)]
    if not account.is_own_machine():
        if stubborn:
            raise AgentError(f"Could not remove {stubborn[0]}.")
        return
    listed = b"\0".join(map(layout.encode, stubborn))
    answer = account.run_as_root(["sh", "-c", f"xargs -0 rm -rf -- && {_SYSTEM}"], listed)
    if answer.returncode:
        raise AgentError("Could not remove keys and mounted files: " + answer.stderr.decode("utf-8", "replace"))


def _remove(path: str) -> bool:
    name = layout.encode(path)
    if os.path.isdir(name) and not os.path.islink(name):
        if os.path.commonpath([os.path.realpath(name), os.getcwdb()]) == os.path.realpath(name):
            raise AgentError(f"{path} holds the home folder. Name the files in it that are to go.")
        shutil.rmtree(name, ignore_errors=True)
    try:
        layout.remove(path)
    except OSError:
        return False
    return True
