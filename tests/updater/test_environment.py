"""The monitor's own environment, built from a folder of wheels."""

import ensurepip
import platform
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from muster.updater.agent import environment
from muster.updater.agent.layout import AgentError
from tests.needs import require

pytestmark = pytest.mark.slow


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    """It has no uv, so pip must do the work."""
    pips = list(Path(ensurepip.__file__).with_name("_bundled").glob("pip-*.whl"))
    require(pips, "needs ensurepip's wheel of pip")
    folder = tmp_path / "wheels"
    folder.mkdir()
    shutil.copy(pips[0], folder)
    with zipfile.ZipFile(folder / "greeting-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("greeting.py", "print('hello')")
        wheel.writestr("greeting-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
        wheel.writestr("greeting-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("greeting-1.0.dist-info/RECORD", "")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(folder))
    return folder


@pytest.fixture
def old_node(wheels, tmp_path, monkeypatch):
    """Its PATH is the folder returned, and has no Python that is new enough."""
    programs = tmp_path / "bin"
    programs.mkdir()
    monkeypatch.setattr(environment, "_PLACES", ())
    monkeypatch.setenv("PATH", str(programs))
    return programs


def program(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def greeting(built):
    return subprocess.check_output([built["python"], "-S", "-m", "greeting"], cwd=built["libraries"], text=True)


def test_it_is_built_once(wheels):
    built = environment.build("env", ["greeting"])
    shutil.rmtree(wheels)

    assert greeting(environment.build("env", ["greeting"])) == "hello\n"
    assert greeting(built) == "hello\n"


def test_the_newest_uv_for_this_machine_does_the_work(wheels):
    here = platform.machine()
    for version, machine in [("0.9.0", here), ("0.10.0", here), ("0.11.0", "vax")]:
        tags = f"manylinux_2_17_{machine}.manylinux2014_{machine}"
        with zipfile.ZipFile(wheels / f"uv-{version}-py3-none-{tags}.whl", "w") as wheel:
            script = f'#!/bin/sh\nmkdir "$7"; echo "print({version!r})" >"$7/greeting.py"'  # $7 follows --target
            wheel.writestr(f"uv-{version}.data/scripts/uv", script)

    assert greeting(environment.build("env", ["greeting"])) == "0.10.0\n"


def test_a_damaged_uv_leaves_the_work_to_pip(wheels):
    (wheels / f"uv-1.0-py3-none-manylinux_2_17_{platform.machine()}.whl").write_text("no archive")

    assert greeting(environment.build("env", ["greeting"])) == "hello\n"


def test_a_library_that_the_index_lacks_is_named(wheels):
    with pytest.raises(AgentError, match=r"(?s)this node's index.*farewell"):
        environment.build("env", ["farewell"])


def test_a_node_with_an_old_python_gets_another(old_node):
    program(old_node / "sudo", 'shift; exec "$@"')
    program(old_node / "dnf", f'/bin/ln -s {Path(sys.executable).resolve()} {old_node}/"$3"')

    built = environment.build("env", ["greeting"])

    assert built["python"] == str(old_node / "python3.11")
    assert greeting(built) == "hello\n"


def test_a_node_that_cannot_get_one_says_what_it_needs(old_node):
    with pytest.raises(AgentError, match=r"needs Python 3\.10 or later"):
        environment.build("env", ["greeting"])
