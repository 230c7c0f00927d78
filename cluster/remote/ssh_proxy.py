"""OpenSSH's ProxyCommand, for nodes that are reached through the provider's tunnel or logged in to with a sent key."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from muster import serde
from muster.cluster.client import ClusterClient
from muster.concurrency import in_background
from muster.errors import UsageError
from muster.model import Instance
from muster.schemas.config import ClusterConfig
from muster.updater.transport.base import Stream

_FILE = "ssh-proxy.json"
_PIECE_BYTES = 64 * 1024
_SECRET_SETTINGS = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")


@dataclass(frozen=True)
class _ProxyNodes:
    """What `ssh-config` found, so that a connection needs neither the cluster file nor a listing."""

    config: ClusterConfig
    head: Instance
    workers: tuple[Instance, ...]
    public_key: str  # to send before each connection; empty if the nodes have it
    version: int = 1


def keep_nodes(client: ClusterClient, head: Instance, workers: Sequence[Instance], public_key: str) -> Path:
    """Write the file that `relay` reads, without the cluster file's own keys to the cloud, and return its path."""
    provider, path = client.config.provider, client.store.folder / _FILE
    settings = {name: value for name, value in provider.aws_credentials.items() if name not in _SECRET_SETTINGS}
    config = client.config.with_provider(aws_credentials=settings)
    serde.write_private(path, serde.dumps(_ProxyNodes(config, head, tuple(workers), public_key)))
    return path


def relay(file: Path, node_id: str) -> None:
    """Join standard input and output to a node's SSH port. OpenSSH checks the host key and logs in."""
    kept = serde.try_read(_ProxyNodes, file)
    node = next((one for one in (kept.head, *kept.workers) if one.id == node_id), None) if kept else None
    if kept is None or node is None:
        raise UsageError(f"The SSH entry for {node_id} is out of date.", "Run `muster ssh-config` again.")
    client = ClusterClient(kept.config)
    client.store.login_key_file = file.with_name(client.store.login_key_file.name)  # an editor may lack MUSTER_HOME
    with contextlib.ExitStack() as stack:
        if kept.public_key:
            client.access.send_key(node, kept.config.auth.ssh_user, kept.public_key)
        if node is kept.head:
            stream = stack.enter_context(client.dial_head(node))
        else:
            head = stack.enter_context(client.connect(kept.head).transport)
            stream = stack.enter_context(contextlib.closing(head.tunnel(node.private_ip or "", 22)))
        in_background(_send_input, stream)
        with contextlib.suppress(OSError):
            while data := stream.recv(_PIECE_BYTES):
                while data:
                    data = data[os.write(1, data) :]


def _send_input(stream: Stream) -> None:
    with contextlib.suppress(OSError, EOFError):
        while data := os.read(0, _PIECE_BYTES):
            stream.sendall(data)
    with contextlib.suppress(OSError, EOFError):
        stream.shutdown(socket.SHUT_RDWR)
