"""The remote command line behind `exec` and `attach`."""

from __future__ import annotations

from shlex import join, quote
from typing import TYPE_CHECKING

from muster.updater.agent.layout import ENV
from muster.updater.agent.login import LOGIN_MARK, NO_PROMPTS, in_bash

if TYPE_CHECKING:
    from muster.schemas.config import Docker


def user_command(command: str | None, *, docker: Docker | None, terminal: bool, login_shell: bool = True) -> str:
    """For Transport.spawn: `command`, or the user's shell for None, in the environment that steps have."""
    if command is None:
        command = "exec bash" if docker else 'exec "${SHELL:-bash}"'
    prompts = "" if terminal else f"{NO_PROMPTS}; "
    line = in_bash(f"{prompts}[ ! -r ~/{ENV} ] || . ~/{ENV}; eval {quote(command)}", login_shell)
    if docker:
        program = "podman" if docker.use_podman else "docker"
        streams = '-it -e "TERM=${TERM:-xterm}"' if terminal else "-i"
        line = f"{program} exec {streams} {join([docker.container_name, 'sh', '-c', _outlasting(line)])}"
    # The agent counts this shell as a login for as long as it is in the process list.
    return f'exec sh -c {quote(_outlasting(line))} {LOGIN_MARK} "$HOME"'


def _outlasting(line: str) -> str:
    """Ctrl-C is for the command to answer, not for the shell that waits for it."""
    return f"trap : INT QUIT; {line}; exit $?"
