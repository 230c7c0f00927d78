"""Ends a cluster through its head, for when the cloud no longer accepts this machine's calls."""

from __future__ import annotations

from muster.autoscaler.protocol import END_FILE
from muster.cluster.client import ClusterClient
from muster.cluster.head import head_files
from muster.errors import MusterError
from muster.model import Instance


def ask_monitor_to_end(client: ClusterClient, head: Instance) -> bool:
    """Ask over SSH, and return whether a running monitor was asked. It uses the head's own credentials."""
    try:
        with client.connect(head).transport as transport:
            head_files.write(transport, {END_FILE: b""})
            return head_files.read_progress(transport).live_status is not None
    except MusterError:
        return False
