"""`volume ls` and `volume rm`, and what `down` says of the volumes that it leaves."""

from __future__ import annotations

from dataclasses import dataclass

from muster.cluster.results import Change, Confirm, Question, agree
from muster.errors import CloudRefused, Declined, UsageError
from muster.events import Note, Reporter, ignore
from muster.providers import open_inventory, provider_type
from muster.providers.volumes import Volume
from muster.schemas.config import ClusterConfig


@dataclass(frozen=True)
class VolumeListing:
    region: str
    volumes: tuple[Volume, ...]


def list_volumes(region: str | None) -> VolumeListing:
    """List a region's named volumes. With no region, the provider's own setting applies."""
    store = open_inventory(region).volume_store()
    return VolumeListing(store.region, tuple(store.list_volumes()))


def remove_volume(wanted: str, region: str | None, *, confirm: Confirm = agree, report: Reporter = ignore) -> Volume:
    """Delete the volume with this name or id, after asking through `confirm`."""
    store = open_inventory(region).volume_store()
    matches = [volume for volume in store.list_volumes() if wanted in (volume.name, volume.id)]
    if not matches:
        hint = f"`muster volume ls --region {store.region}` lists them."
        raise UsageError(f"There is no volume {wanted} in {store.region}.", hint, code="no_such_volume")
    if matches[1:]:
        hint = f"Give its id: {' or '.join(volume.id for volume in matches)}."
        raise UsageError(f"Several volumes have the name {wanted}.", hint, code="volume_ambiguous")
    volume = matches[0]
    if volume.instance and not volume.releasing:
        raise volume.in_use_error(store.region)
    change = Change("remove", f"the {volume.describe()}; all its data will be lost")
    if not confirm(Question(f"Delete the volume {volume.name}?", changes=(change,))):
        raise Declined
    store.delete(volume, lambda what: report(Note(f"Waiting for {what}.")))
    return volume


def describe_kept(config: ClusterConfig) -> list[str]:
    """Say what each of the file's volumes goes on costing. For a file that has none, it makes no call."""
    wanted = [mount.name for mount in config.volumes]
    if not wanted:
        return []
    try:
        listed = provider_type(config).volume_store(config).list_volumes()
    except CloudRefused:  # the cluster has ended all the same
        return [f"any volume that was made ({', '.join(wanted)}); `muster volume ls` lists them"]
    return [volume.describe_bill(config.provider.region) for volume in listed if volume.name in wanted]
