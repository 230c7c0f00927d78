"""Builds a folder of libraries for one of Muster's own programs, apart from anything that the user installs."""

import fcntl
import glob
import hashlib
import os
import shutil
import subprocess
import sys
from typing import Dict, List, Optional, Sequence

from . import layout, wheels
from .layout import AgentError, Json

_OLDEST = (3, 10)
_NAMES = ("python3", "python3.12", "python3.11", "python3.13", "python3.10", "python3.14")
# The system's come first: the user's steps may replace a conda's.
_PLACES = ("/usr/bin", "/usr/local/bin", "/opt/conda/bin", "anaconda3/bin", "miniconda3/bin", "miniforge3/bin")
_PACKAGE_MANAGERS = (["dnf", "install", "-y"], ["apt-get", "-o", "DPkg::Lock::Timeout=300", "install", "-y"])
_INSTALL_INTO = ("install", "--quiet", "--only-binary", ":all:", "--target")
_UV_SETTINGS = {
    "index-url": "UV_INDEX_URL",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
    "proxy": "ALL_PROXY",
}


def build(parent: str, requirements: Sequence[str]) -> Json:
    """Returns the Python and the folder. A finished one is reused, also on a machine from an image of this one."""
    folder = os.path.abspath(os.path.join(parent, hashlib.sha256(repr(requirements).encode()).hexdigest()[:16]))
    os.makedirs(folder, mode=0o700, exist_ok=True)
    with open(os.path.join(folder, "lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        built = layout.load(os.path.join(folder, "built.json"))
        if not built or not os.path.exists(built["python"]):
            built = _Build(folder).run(requirements)
            layout.store(os.path.join(folder, "built.json"), built)
        return built


class _Build:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._output = ""
        self._env = _environment(folder)

    def run(self, requirements: Sequence[str]) -> Json:
        libraries, tools = os.path.join(self._folder, "lib"), os.path.join(self._folder, "tools")
        for unfinished in (libraries, tools):
            shutil.rmtree(unfinished, ignore_errors=True)
        uv = self._get_uv(tools)
        python = _find_python() or self._get_python(uv)
        installed = self._succeeds(
            [uv, "pip", *_INSTALL_INTO, libraries, "--python", python, *_uv_sources(), *requirements]
        )
        if not installed and not self._succeeds([*_pip(python), *_INSTALL_INTO, libraries, "--upgrade", *requirements]):
            raise AgentError("The monitor's libraries could not be installed from this node's index:\n" + self._output)
        for scratch in (tools, self._env["UV_CACHE_DIR"]):
            shutil.rmtree(scratch, ignore_errors=True)
        return {"python": python, "libraries": libraries}

    def _get_uv(self, tools: str) -> str:
        """Its path, where there may be nothing."""
        uv, program = os.path.join(tools, "bin", "uv"), wheels.fetch_uv()
        if program:
            layout.make_parents(uv)
            layout.write_private(uv, program)
            os.chmod(uv, 0o700)
        else:
            bare = ("--no-deps", "--no-compile", "--ignore-requires-python")
            self._succeeds([*_pip(sys.executable), *_INSTALL_INTO, tools, *bare, "uv"])
        return uv

    def _get_python(self, uv: str) -> str:
        for manager in _PACKAGE_MANAGERS:
            if shutil.which(manager[0]) and self._succeeds(["sudo", "-n", *manager, "python3.11"]):
                break
        else:
            self._succeeds([uv, "python", "install", "--no-bin", "3.12"])
        python = _find_python(glob.glob(glob.escape(self._env["UV_PYTHON_INSTALL_DIR"]) + "/*/bin"))
        if python is None:
            wanted = "The monitor needs Python {}.{} or later.".format(*_OLDEST)
            raise AgentError(f"{wanted} The head has none, and none could be installed:\n{self._output}")
        return python

    def _succeeds(self, argv: List[str]) -> bool:
        try:
            done = subprocess.run(
                argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=self._env
            )
        except OSError as error:
            self._output = self._output or str(error)
            return False
        if done.returncode:
            self._output = wheels.without_password(done.stdout.decode("utf-8", "replace")[-1500:])
        return done.returncode == 0


def _pip(python: str) -> List[str]:
    """A pip that is new enough for one Python may be too new, or too old, for another."""
    version = subprocess.check_output([python, "-I", "-S", "-c", "import sys; print(*sys.version_info[:2])"])
    return [python, os.path.join(wheels.find_pip(tuple(map(int, version.split()))), "pip")]


def _find_python(more_places: Sequence[str] = ()) -> Optional[str]:
    if sys.version_info >= _OLDEST and os.path.dirname(sys.executable) in _PLACES:
        return sys.executable
    check = f"import ssl, sys; sys.exit(sys.version_info < {_OLDEST})"
    for place in (*_PLACES, *more_places, *os.get_exec_path()):
        for path in (os.path.abspath(os.path.join(place, name)) for name in _NAMES):
            if os.access(path, os.X_OK) and subprocess.call([path, "-c", check], stderr=subprocess.DEVNULL) == 0:
                return path
    return None


def _environment(folder: str) -> Dict[str, str]:
    """uv reads none of pip's settings, and the node's index is configured for pip."""
    settings = wheels.read_settings()
    env = {name: " ".join(settings[key].split()) for key, name in _UV_SETTINGS.items() if settings.get(key)}
    env.update(os.environ)
    env.update(
        PIP_USER="0",
        PIP_REQUIRE_VIRTUALENV="0",
        PIP_DISABLE_PIP_VERSION_CHECK="1",
        UV_CACHE_DIR=os.path.join(folder, "cache"),
        UV_PYTHON_INSTALL_DIR=os.path.join(folder, "python"),
    )
    return env


def _uv_sources() -> List[str]:
    settings = wheels.read_settings()
    links = [word for link in settings.get("find-links", "").split() for word in ("--find-links", link)]
    return links + ([] if wheels.uses_index(settings) else ["--no-index"])
