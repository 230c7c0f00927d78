"""Finds other Pythons on this machine, for the code that runs on a node's own."""

import os
import shutil
import subprocess
from pathlib import Path


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    candidates = [*map(str, pyenv.glob(f"versions/{version}.*/bin/python")), shutil.which(f"python{version}")]
    if shutil.which("uv"):
        asked = subprocess.run(["uv", "python", "find", version], capture_output=True, text=True)
        candidates.append(asked.stdout.strip())
    working = (path for path in candidates if path and not subprocess.run([path, "-V"], capture_output=True).returncode)
    return next(working, None)
