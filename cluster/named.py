"""Reaching a cluster by its name alone: with the config that `up` kept on this machine, or else with the head's."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

from muster import serde
from muster.cluster.client import AskPassphrase, ClusterClient
from muster.cluster.store import muster_home
from muster.errors import ConfigError, MusterError, UsageError
from muster.events import Reporter
from muster.registry import PROVIDERS
from muster.schemas.config import ClusterConfig, FileRules
from muster.schemas.loading import Overrides, load_existing

_KEPT_FILE = "config.json"
_WHILE_LAUNCHED_FILE = "secrets.json"  # the store has it from `up` until `down`


@dataclass(frozen=True)
class _Kept:
    config: ClusterConfig
    file: str
    has_credentials: bool  # the file has its own, which are not kept
    version: int = 1


def keep_config(client: ClusterClient) -> None:
    config = client.config
    shareable = config.with_provider(aws_credentials={})
    kept = _Kept(shareable, str(Path(client.file).absolute()), bool(config.provider.aws_credentials))
    serde.write_private(client.store.folder / _KEPT_FILE, serde.dumps(kept))


def launched_names() -> list[str]:
    """Return the names of the clusters that this machine launched and has not seen end."""
    return sorted({file.parent.name for file in muster_home().glob(f"*/*/{_WHILE_LAUNCHED_FILE}")})


def is_known(name: str) -> bool:
    return bool(_folders(name, None))


def launched_from(name: str, region: str | None) -> str | None:
    """Return the file that this machine last launched the cluster from."""
    folders = _folders(name, region)
    kept = serde.try_read(_Kept, folders[0] / _KEPT_FILE) if len(folders) == 1 else None
    return kept.file if kept else None


def open_named(name: str, region: str | None, report: Reporter, ask_passphrase: AskPassphrase | None) -> ClusterClient:
    """Return the client of the cluster with this name. `region` may be None if this machine knows of just one."""
    folders = _folders(name, region)
    if len(folders) > 1:
        places = ", ".join(folder.parent.name for folder in folders)
        raise UsageError(f"There is a cluster named {name} in each of {places}.", "Add --region, or give its file.")
    kept = serde.try_read(_Kept, folders[0] / _KEPT_FILE) if folders else None
    if kept and kept.has_credentials:
        raise UsageError(
            f"Cluster {name} needs the credentials in its file.", f"Give {kept.file} in place of the name."
        )
    place = folders[0].parent.name if folders else region
    if kept is None and (place is None or place in PROVIDERS):
        hint = "Check the spelling. For a cluster that was launched from another machine, add --region."
        raise UsageError(f"{name} is neither a file nor a cluster that this machine knows.", hint)
    client = ClusterClient(kept.config if kept else _default_config(name, place), report, ask_passphrase)
    if not (kept and _is_launched(folders[0])):
        _adopt_heads_login(client)
        _adopt_heads_config(client)
    return client


def _folders(name: str, region: str | None) -> list[Path]:
    """Return the store's folders for this name. Those of clusters that have ended count only if no other does."""
    known = {file.parent for kind in (_KEPT_FILE, _WHILE_LAUNCHED_FILE) for file in muster_home().glob(f"*/*/{kind}")}
    found = sorted(folder for folder in known if folder.name == name and region in (None, folder.parent.name))
    return [folder for folder in found if _is_launched(folder)] or found


def _is_launched(folder: Path) -> bool:
    return (folder / _WHILE_LAUNCHED_FILE).exists()


def _default_config(name: str, region: str | None) -> ClusterConfig:
    """Return the config of a file that gives only this name and region, with the provider that `ls` lists."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "cluster.yaml")
        file.write_text(json.dumps({"provider": {"type": next(iter(PROVIDERS)), "region": region}}), encoding="utf-8")
        try:
            config = load_existing(file, Overrides(name))
        except ConfigError as error:
            raise UsageError(f"{name} in {region}: {error.problems[0].message}.", error.problems[0].fix) from None
    return dataclasses.replace(config, node_types={}, head_type="")  # the default types are not this cluster's


def _adopt_heads_login(client: ClusterClient) -> None:
    """Log in as the head was launched to be logged in to, since its config can be read only after that."""
    with contextlib.suppress(MusterError):
        if login := client.find_head().login:
            config = client.config.with_provider(connect=login.connect, team_access=login.team_access)
            client.config = dataclasses.replace(config, auth=dataclasses.replace(config.auth, ssh_user=login.user))


def _adopt_heads_config(client: ClusterClient) -> None:
    """Take the config that the head runs by, apart from its local paths. Commands that need no SSH work without it."""
    from muster.cluster.head import head_files

    with contextlib.suppress(MusterError), client.reach() as head:
        if spec := head_files.read_all(head.transport).spec:
            own, theirs = client.config, spec.config
            files = FileRules(exclude=theirs.files.exclude, filters=theirs.files.filters)
            provider = dataclasses.replace(theirs.provider, type=own.provider.type, region=own.provider.region)
            client.config = dataclasses.replace(theirs, name=own.name, provider=provider, auth=own.auth, files=files)
