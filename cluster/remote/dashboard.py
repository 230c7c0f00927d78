"""A tunnel to Ray's dashboard that lasts until it is interrupted."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from muster import records
from muster.autoscaler.monitor.protocol import SECRETS_FILE, Secrets
from muster.cluster.handle import Handle, Link
from muster.cluster.remote.forward import Ports, forwarding
from muster.cluster.remote.reconnect import with_head
from muster.cluster.remote.streams import whole_lines
from muster.constants import FOLLOW_SILENCE_S
from muster.errors import Obstacle, Unreachable, UsageError
from muster.updater.shell import user_command

HEARTBEAT = "while echo; do sleep 2; done"


def head_secrets(link: Link) -> Secrets | None:
    """From the head itself, since another machine may have launched the cluster."""
    done = link.transport.run(f"cat {SECRETS_FILE}")
    try:
        return records.loads(Secrets, done.stdout)
    except (ValueError, TypeError, AttributeError):
        return None


def hold_dashboard(handle: Handle, ports: Ports, announce: Callable[[str | None], None]) -> None:
    """`announce` gets the token, if the cluster uses one."""
    if handle.config.engine != "ray":
        raise UsageError("This cluster does not run Ray, so it has no dashboard.", "Forward a port with `attach -p`.")
    announced = False

    def hold(link: Link) -> None:
        nonlocal announced
        with forwarding(link.transport, [ports], handle.report):
            if not announced:
                announce(_token(handle, link))
                announced = True
            _wait_for_loss(link)

    with_head(handle, hold)


def _token(handle: Handle, link: Link) -> str | None:
    if not handle.config.token_auth:
        return None
    # This file comes first: a mount of the user's own at that path is what Ray reads.
    read = user_command(
        "cat ~/.ray/auth_token", docker=handle.docker_for(link.instance), terminal=False, login_shell=False
    )
    done = link.transport.run(read)
    if not done.exit_code and done.stdout.split():
        return done.stdout.split()[-1].decode(errors="replace")
    secrets = head_secrets(link)
    return secrets.token if secrets else None


def _wait_for_loss(link: Link) -> None:
    with contextlib.closing(link.transport.spawn(HEARTBEAT)) as process:
        for _ in whole_lines(process, FOLLOW_SILENCE_S):
            pass
    raise Unreachable("The connection has ended.", obstacle=Obstacle.DROPPED)
