"""Steps that carry cluster_synced_files between a container and its host, from where they are passed on."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from shlex import quote

from muster.schemas.config import Docker
from muster.updater.paths import host_path, quote_path

OUT_LABEL = "copy cluster_synced_files out of the container"
IN_LABEL = "copy cluster_synced_files into the container"


def unmounted(synced: Sequence[str], mounts: Sequence[str]) -> list[str]:
    """Return the paths outside every mount. What lies in one is on the host already."""
    return [path for path in synced if not any(_is_within(path, mount) for mount in mounts)]


def copy_out(docker: Docker, paths: Sequence[str], mounts: Sequence[str]) -> str:
    lines = []
    for path in paths:
        base, name = _split(path)
        stage, inside = _stage(base), f"{_exec(docker, base)} sh -c"
        exists = quote(f"cd {base} && test -e {quote(name)}")
        pack = quote(f"cd {base} && tar -cf - {_selection(path, mounts)}")
        lines.append(f"if {inside} {exists}; then mkdir -p {stage}; {inside} {pack} | tar -xf - -C {stage}; fi")
    return _script(docker, lines)


def copy_in(docker: Docker, paths: Sequence[str], mounts: Sequence[str]) -> str:
    lines = []
    for path in paths:
        base, name = _split(path)
        stage, unpack = _stage(base), f"{_exec(docker, base)} sh -c {quote(f'cd {base} && tar -xf -')}"
        pack = f"tar -C {stage} -cf - {_selection(path, mounts)}"
        lines.append(f"if [ -e {stage}/{quote(name)} ]; then {pack} | {unpack}; fi")
    return _script(docker, lines)


def _script(docker: Docker, lines: Sequence[str]) -> str:
    """Join the lines into a script. Its first word is what sends it to the host."""
    check = f"{docker.program} container inspect {quote(docker.container_name)} >/dev/null || exit"
    return "\n".join([check, "set -e -o pipefail", *lines])


def _exec(docker: Docker, base: str) -> str:
    return f"{docker.program} exec -i {'-u 0 ' if base == '/' else ''}{quote(docker.container_name)}"


def _split(path: str) -> tuple[str, str]:
    """Split a path into the home folder or the root, and the rest."""
    return "/" if path.startswith("/") else "~", posixpath.normpath("./" + re.sub(r"^~(/|$)", "", path))


def _stage(base: str) -> str:
    return quote_path(host_path(base, in_container=True))


def _is_within(path: str, folder: str) -> bool:
    (base, name), (other_base, other) = _split(path), _split(folder)
    return base == other_base and (other in (".", name) or name.startswith(other + "/"))


def _selection(path: str, mounts: Sequence[str]) -> str:
    held = [f"--exclude={quote('./' + _split(mount)[1])}" for mount in mounts if _is_within(mount, path)]
    return " ".join([*held, quote("./" + _split(path)[1])])
