"""Finds clusters that this machine launched, and that the file no longer names because it was edited."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from muster.cluster.client import ClusterClient
from muster.cluster.results import count
from muster.cluster.store import LaunchedCluster, file_identity, launched_clusters
from muster.concurrency import in_background, outcome
from muster.errors import MusterError, UsageError
from muster.events import Note

MOST_CHECKED = 5


@dataclass(frozen=True)
class OtherCluster:
    launched: LaunchedCluster
    nodes: int


def find_others(client: ClusterClient, *, renamed: bool) -> list[OtherCluster]:
    """Return those with nodes that have this name in another region or, with `renamed`, came from this file."""
    config, file = client.config, file_identity(client.file)
    if not config.provider.region:
        return []
    candidates = [
        each
        for each in launched_clusters()
        if (each.region, each.name) != (config.provider.region, config.name)
        and (each.name == config.name or (renamed and file and each.file == file))
    ]
    counting = [(each, in_background(_count_nodes, client, each)) for each in candidates[:MOST_CHECKED]]
    return [OtherCluster(each, nodes) for each, future in counting if (nodes := outcome(future))]


def _count_nodes(client: ClusterClient, launched: LaunchedCluster) -> int:
    config = dataclasses.replace(client.config.with_provider(region=launched.region), name=launched.name)
    try:
        return len(client.for_config(config).instances())
    except MusterError as error:
        text = f"Could not check whether {launched.name} still runs in {launched.region}: {error.message}"
        client.report(Note(text, warning=True))
        return 0


def warn_of(client: ClusterClient, other: OtherCluster) -> None:
    client.report(Note(f"{_fact(other)} {_advice(other)}", warning=True))


def check_nothing_is_missed(client: ClusterClient) -> None:
    """Fail a `down` that found nothing if the same file's cluster is in another region, and warn of any look-alike."""
    if client.store.was_launched_with_other_credentials():
        text = f"This machine launched {client.config.name} with other AWS credentials, perhaps in another account."
        client.report(Note(text, warning=True))
    file = file_identity(client.file)
    for other in find_others(client, renamed=True):
        if other.launched.name == client.config.name and file and other.launched.file in ("", file):
            message = f"There is nothing to end in {client.config.provider.region}. {_fact(other)}"
            raise UsageError(message, _advice(other), code="other_region")
        warn_of(client, other)


def _fact(other: OtherCluster) -> str:
    name, region = other.launched.name, other.launched.region
    return f"This machine launched {name} in {region}, where it still has {count(other.nodes, 'node')}."


def _advice(other: OtherCluster) -> str:
    return f"`muster down {other.launched.name} --region {other.launched.region}` ends it."
