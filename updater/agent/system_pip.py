"""pip from the machine's own packages, for a node whose pip settings name no source."""

import glob
import os
import shutil
import subprocess
import sys
import zipfile
from typing import Dict, Iterator, List, Optional, Sequence, Tuple

from .limits import PACKAGE_S

_WHEEL_FOLDERS = ("/usr/share/python-wheels", "/usr/share/python3-wheels", "/usr/lib*/python3*/ensurepip/_bundled")
_CONDAS = ("/opt/conda", "anaconda3", "miniconda3", "miniforge3")
_DEBIAN_PACKAGES = ("python3-pip-whl", "python-pip-whl")  # the second on Ubuntu 20.04 and Debian 11

# With lists and a cache of its own, apt needs neither root nor the lock that first-boot upgrades hold.
_PRIVATE_APT = """\
Dir::State::Lists "{folder}/lists";
Dir::State::Status "/dev/null";
Dir::Cache "{folder}/cache";
Debug::NoLocking "true";
Acquire::Languages "none";
Acquire::Retries "3";
Acquire::IndexTargets::deb::DEP-11::DefaultEnabled "false";
Acquire::IndexTargets::deb::CNF::DefaultEnabled "false";
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
"""


class SystemPip:
    def __init__(self, scratch: str, python: Tuple[int, ...]) -> None:
        self._scratch, self._python = scratch, python
        self.complaint = ""  # of the last program that failed

    def wheels(self) -> Iterator[str]:
        """Wheels that hold all of pip, the cheapest to get first."""
        yield from self._installed()
        if shutil.which("apt-get"):
            yield from self._from_apt()
            return
        manager = shutil.which("dnf") or shutil.which("yum")
        if manager and self._run(["sudo", "-n", manager, "install", "-y", "python3-pip"]):
            yield from self._installed()

    def _installed(self) -> Iterator[str]:
        for pattern in _WHEEL_FOLDERS:
            for folder in glob.glob(pattern):
                yield from self._in_folder(folder)
        for python in (sys.executable, *(os.path.abspath(conda + "/bin/python") for conda in _CONDAS)):
            if os.access(python, os.X_OK):
                yield from self._download(python)

    def _from_apt(self) -> Iterator[str]:
        settings, tree = os.path.join(self._scratch, "apt.conf"), os.path.join(self._scratch, "tree")
        for folder in ("lists/partial", "cache/archives/partial"):
            os.makedirs(os.path.join(self._scratch, folder))
        with open(settings, "w") as file:
            file.write(_PRIVATE_APT.format(folder=self._scratch))
        if not self._fetch_package(["apt-get"]):  # a new image's lists are often empty or stale
            self._run(["apt-get", "-c", settings, "-q", "update"])
            self._fetch_package(["apt-get", "-c", settings])
        for package in glob.glob(glob.escape(self._scratch) + "/*.deb"):
            self._run(["dpkg-deb", "-x", package, tree])
        yield from self._in_folder(tree + "/usr/share/python-wheels")

    def _fetch_package(self, apt: List[str]) -> bool:
        return any(self._run([*apt, "-q", "download", name]) for name in _DEBIAN_PACKAGES)

    def _in_folder(self, folder: str) -> Iterator[str]:
        for wheel in sorted(glob.glob(glob.escape(folder) + "/pip-*.whl"), reverse=True):
            if _is_whole(wheel):
                yield wheel
            else:  # its libraries lie beside it, so it is good only for fetching a whole one
                yield from self._download(sys.executable, glob.glob(glob.escape(folder) + "/*.whl"))

    def _download(self, python: str, path: Sequence[str] = ()) -> Iterator[str]:
        """Any pip knows its default index."""
        folder, version = os.path.join(self._scratch, "downloads"), "".join(map(str, self._python))
        wanted = ["--no-deps", "--only-binary", ":all:", "--python-version", version, "--dest", folder, "pip"]
        env = {"PYTHONPATH": os.pathsep.join(path), "PIP_DISABLE_PIP_VERSION_CHECK": "1", "PIP_RETRIES": "2"}
        if self._run([python, "-m", "pip", "download", "--quiet", *wanted], env):
            yield from glob.glob(glob.escape(folder) + "/pip-*.whl")

    def _run(self, argv: List[str], env: Optional[Dict[str, str]] = None) -> bool:
        try:
            done = subprocess.run(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=self._scratch,
                env={**os.environ, **(env or {})},
                timeout=PACKAGE_S,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            self.complaint = str(error)
            return False
        if done.returncode:
            self.complaint = done.stdout.decode("utf-8", "replace").strip()[-500:]
        return done.returncode == 0


def _is_whole(wheel: str) -> bool:
    with zipfile.ZipFile(wheel) as archive:
        return any(name.startswith("pip/_vendor/requests/") for name in archive.namelist())
