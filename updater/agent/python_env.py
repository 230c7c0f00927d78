"""Gives a stock image `python` and `pip`: a virtual environment that needs neither root nor ensurepip."""

import glob
import os
import sys
import zipfile
from shlex import quote

from . import account, layout, wheels
from .layout import AgentError

# First in ~/.bashrc, so that whatever a later line puts on PATH comes before it.
_BIN = f"$HOME/{layout.PYTHON_DIR}/bin"
_BASHRC_LINE = f'[[ $- != *i* || :$PATH: == *:"{_BIN}":* ]] || export PATH="{_BIN}:$PATH"  # added by Muster\n'
_PIP = '#!/bin/sh\nexec {python} -m pip "$@"\n'


def provide(interpreter: str) -> int:
    """A lack of pip is only reported: the user's steps may not need it, or may bring their own."""
    folder = os.path.abspath(layout.PYTHON_DIR)
    try:
        made = account.run(
            [interpreter or sys.executable, "-m", "venv", "--without-pip", "--system-site-packages", folder]
        )
        if made.returncode:
            raise AgentError(made.stderr.decode("utf-8", "replace"))
        _put_on_path()
        _unpack_pip(folder)
    except (AgentError, OSError) as error:
        sys.stderr.buffer.write(layout.encode(f"Going on without Muster's python and pip. {error}\n"))
    return 0


def _put_on_path() -> None:
    before = layout.read(".bashrc")
    if _BASHRC_LINE.encode() not in before:
        path = os.path.realpath(".bashrc")
        mode = os.stat(path).st_mode if os.path.exists(path) else 0o644
        layout.write_private(path, _BASHRC_LINE.encode() + before)
        os.chmod(path, mode)


def _unpack_pip(folder: str) -> None:
    """Much faster than having pip install itself."""
    packages = max(glob.glob(glob.escape(folder) + "/lib/python3*/site-packages"), key=os.path.getmtime)
    version = os.path.basename(os.path.dirname(packages))[len("python") :].rstrip("t")
    with zipfile.ZipFile(wheels.find_pip(tuple(map(int, version.split("."))))) as wheel:
        wheel.extractall(packages)
    for name in (f"pip{version}", "pip3", "pip"):
        script = os.path.join(folder, "bin", name)
        layout.write_private(script, os.fsencode(_PIP.format(python=quote(os.path.join(folder, "bin", "python")))))
        os.chmod(script, 0o755)
