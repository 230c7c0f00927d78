"""The Python scripts that are sent to a node. Unlike the agent, they take its first Python, which may be 3.6."""

import ast
import base64
import json
import os
import re
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

from muster.cluster.remote import scripts
from tests.needs import require
from tests.pythons import find_python

SOURCES = sorted(Path(scripts.__file__).parent.glob("*_script.py"))
NEWER_THAN_3_6 = re.compile(
    r"from __future__|\b(dict|list|set|tuple|type)\[|\| None|from collections\.abc|capture_output|\btext=True"
    r"|missing_ok|strict=|\.remove(pre|suf)fix|shlex\.join|nullcontext|dataclasses|reversed\(\w+\.(items|keys|values)"
)
COMMENT, KEY = "muster-head-a.b", "ssh-ed25519 HEAD"
OURS = f"{KEY} {COMMENT}\n".encode()
THEIRS = b"ssh-rsa A j\xf6rg\n\n# \0note\r\nssh-rsa B muster-head-aXb\nssh-rsa C muster-head-a.b2\n"


@pytest.fixture(scope="module", params=["oldest", "current"])
def python(request):
    if request.param == "current":
        return sys.executable
    oldest = next(filter(None, map(find_python, ("3.6", "3.7", "3.8", "3.9"))), None)
    require(oldest, "needs Python 3.9 or older")
    return oldest


@pytest.fixture
def run(python, monkeypatch, tmp_path):
    monkeypatch.setattr(scripts, "FIND_PYTHON", f"py={python}; ")
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "LC_ALL": "C"}

    def run_script(*arguments, stdin=b"", first=""):
        line = first + scripts.python(*arguments)
        return subprocess.run(line, shell=True, cwd=tmp_path, env=env, input=stdin, capture_output=True, check=True)

    return run_script


@pytest.fixture
def keys(tmp_path):
    (tmp_path / ".ssh").mkdir()
    return tmp_path / ".ssh/authorized_keys"


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: path.name)
def test_a_script_uses_nothing_newer_than_python_3_6(path):
    source = path.read_text(encoding="ascii")  # it travels as an argument, in any locale
    tree = ast.parse(source, feature_version=(3, 6))
    assert [found[0] for found in NEWER_THAN_3_6.finditer(source)] == []
    imported = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    imported |= {name.name for node in ast.walk(tree) if isinstance(node, ast.Import) for name in node.names}
    assert imported <= sys.stdlib_module_names


def test_tail_reads_backups_first(run, tmp_path):
    (tmp_path / "log.1").write_text("one\ntwo\n")
    (tmp_path / "log").write_text("three\n")
    lines = run("tail", "log", "2", "once").stdout.splitlines()
    assert [line.partition(b" ")[2] for line in lines] == [b"", b"two", b"three"]


def test_gather_sends_files_and_output(run, tmp_path):
    (tmp_path / "a.log").write_bytes(b"\xff\n")
    request = {"limit": 100, "files": {"own": ["~", ["*.log"]]}, "commands": {"said": "echo out; echo err >&2"}}
    items = [line.split()[1:] for line in run("gather", json.dumps(request)).stdout.splitlines() if line]
    sent = {base64.b64decode(name): zlib.decompress(base64.b64decode(content)) for name, content in items}
    assert sent == {b"own/a.log": b"\xff\n", b"said": b"out\nerr\n"}


def test_receive_replaces_only_the_files_that_arrive_whole(run, tmp_path):
    (tmp_path / "b").write_text("old")
    with pytest.raises(subprocess.CalledProcessError):
        run("receive", "a", "2", "b", "9", stdin=b"12345")
    assert [(tmp_path / name).read_text() for name in "ab"] == ["12", "old"]


def test_adding_and_removing_the_key_leaves_every_other_byte_the_link_and_the_mode(run, keys, tmp_path):
    target = tmp_path / "dotfiles"
    target.write_bytes(THEIRS)
    target.chmod(0o640)
    keys.symlink_to(target)
    for _ in range(2):
        run("authorized_keys", COMMENT, KEY)
        assert keys.read_bytes() == THEIRS + OURS
    run("authorized_keys", COMMENT, "")
    assert (target.read_bytes(), target.stat().st_mode & 0o777, keys.is_symlink()) == (THEIRS, 0o640, True)


def test_the_key_gets_a_line_of_its_own(run, keys):
    keys.write_bytes(b"ssh-rsa A")
    run("authorized_keys", COMMENT, KEY)
    assert keys.read_bytes() == b"ssh-rsa A\n" + OURS


def test_a_missing_file_is_made_private_and_only_to_add_a_key(run, tmp_path):
    run("authorized_keys", COMMENT, "")
    assert not (tmp_path / ".ssh").exists()
    run("authorized_keys", COMMENT, KEY)
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in (".ssh", ".ssh/authorized_keys")] == [0o700, 0o600]


def test_a_write_that_fails_leaves_the_keys_whole(run, keys):
    keys.write_bytes(THEIRS + OURS)
    with pytest.raises(subprocess.CalledProcessError):
        run("authorized_keys", COMMENT, "", first="ulimit -f 0; ")
    assert (keys.read_bytes(), list(keys.parent.iterdir())) == (THEIRS + OURS, [keys])
