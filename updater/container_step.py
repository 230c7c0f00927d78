"""The script that leaves a node's container running, made as the file says."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from shlex import quote

from muster.schemas.config import Docker
from muster.serde import fingerprint
from muster.updater.paths import host_path, quote_path

SHM_PERCENT = 33  # of available memory, for a container
SHM_MAX_BYTES = 200 * 10**9

# The new container is made before the old one goes, so a wrong image or option costs nothing.
_SCRIPT = """\
set -e
engine={program} name={name} image={image} shape={shape}
ask() {{ $engine container inspect -f "$1" "$name" 2>/dev/null; }}
pull() {{ $engine pull "$image"; pulled=1; }}
command -v $engine >/dev/null || {{ echo "No $engine here. Install it in initialization_commands."; exit 127; }}
for try in {{1..30}}; do
  said=$($engine ps -q 2>&1) && break
  if [[ $said == *"ermission denied"* ]] || ((try == 30)); then echo "$said"; exit 1; fi
  sleep 1
done
if found=$(ask '{{{{index .Config.Labels "muster.shape"}}}}') && [[ $found == "" || $found == "<no value>" ]]; then
  echo "A container named $name exists, and Muster did not make it. Remove it, or change docker.container_name."
  exit 1
fi
if [[ $found == "$shape" ]]; then
  [[ -n $MUSTER_RESUMED ]] || {refresh}
  if [[ -z $pulled || $(ask '{{{{.Image}}}}') == *$($engine image inspect -f '{{{{.Id}}}}' "$image") ]]; then
    $engine start "$name" >/dev/null
    exit
  fi
fi
[[ -n $pulled ]] || {obtain}
options=({options})
{detection}
{mounts}
$engine rm -f "$name-next" >/dev/null 2>&1 || true
new=$($engine create --name "$name-next" -it --label "muster.shape=$shape" --label "muster.home=$HOME" \\
  "${{options[@]}}" "${{mounts[@]}}" "$image" bash)
for old in $($engine ps -aq --no-trunc --filter "label=muster.home=$HOME"); do
  [[ $old == "$new" ]] || $engine rm -f "$old" >/dev/null
done
$engine rename "$new" "$name"
$engine start "$name" >/dev/null
{ownership}
if [[ $(ask '{{{{.State.Running}}}}') != true ]]; then
  $engine logs --tail 20 "$name"
  echo "The container stopped at once. Its image's entry point must run the command bash."
  exit 1
fi
"""

_GPU = """\
if [[ $($engine info -f '{{.Runtimes}}' 2>/dev/null) == *nvidia* ]] && nvidia-smi >/dev/null 2>&1; then
  options+=(--runtime=nvidia)
fi"""

_SHM = f"""\
shm=$(($(awk '/^MemAvailable/ {{print $2}}' /proc/meminfo) * 1024 * {SHM_PERCENT} / 100))
options+=(--shm-size=$((shm < {SHM_MAX_BYTES} ? shm : {SHM_MAX_BYTES}))b)"""

_HOME = """\
home=$($engine run --rm "${options[@]}" --entrypoint printenv "$image" HOME 2>/dev/null ||
  $engine run --rm --net=host --entrypoint printenv "$image" HOME)"""


def container_shape(docker: Docker, mounts: Sequence[str]) -> str:
    """Return a value that differs when only a new container can match the file."""
    detection = (docker.disable_automatic_runtime_detection, docker.disable_shm_size_detection)
    return fingerprint(docker.container_name, docker.image, docker.run_options, docker.use_podman, detection, mounts)


def container_script(docker: Docker, mounts: Sequence[str]) -> str:
    # Options are shell text, as in Ray: "--ulimit nofile=65536:65536", or "-v $HOME/data:/data".
    given = " ".join(option for option in docker.run_options if option.strip() not in ("-d", "--detach"))
    network = "" if _has(given, "--net", "--network") else "--net=host "
    detection = []
    if not (docker.disable_automatic_runtime_detection or _has(given, "--runtime")):
        detection.append(_GPU)
    if not (docker.disable_shm_size_detection or _has(given, "--shm-size") or re.search(r"--ipc[= ]host", given)):
        detection.append(_SHM)
    return _SCRIPT.format(
        program=docker.program,
        name=quote(docker.container_name),
        image=quote(docker.image),
        shape=container_shape(docker, mounts),
        refresh="pull" if docker.pull_before_run else "true",
        obtain="pull" if docker.pull_before_run else '$engine image inspect "$image" >/dev/null 2>&1 || pull',
        options=f"{network}-e LC_ALL=C.UTF-8 -e LANG=C.UTF-8 {given}\n",
        detection="\n".join(detection),
        mounts=_mounts(mounts),
        ownership=_ownership(mounts),
    )


def _has(options: str, *flags: str) -> bool:
    return any(re.search(rf"(^|\s){flag}[=\s]", options) for flag in flags)


def _under_home(target: str) -> str | None:
    return None if target.startswith("/") else posixpath.normpath(re.sub(r"^~(/+|$)", "", target))


def _mounts(targets: Sequence[str]) -> str:
    lines = [_HOME] if any(_under_home(target) for target in targets) else []
    lines.append("mounts=()")
    for target in targets:
        source, relative = quote_path(host_path(target, in_container=True)), _under_home(target)
        inside = f'"$home"/{quote(relative)}' if relative else quote(target)
        lines.append(f"[[ -e {source} ]] || mkdir -p {source}; mounts+=(-v {source}:{inside})")
    return "\n".join(lines)


def _ownership(targets: Sequence[str]) -> str:
    """Give the user the folders above each mount, which the container engine makes as root."""
    paths = [relative.split("/") for target in targets if (relative := _under_home(target))]
    folders = sorted({"/".join(parts[:end]) for parts in paths for end in range(1, len(parts))})
    if not folders:
        return ""
    listed = " ".join(f'"$home"/{quote(folder)}' for folder in folders)
    owner = """"$($engine exec "$name" sh -c 'echo $(id -u):$(id -g)')\""""
    return f'$engine exec -u 0 "$name" chown {owner} {listed} || true'
