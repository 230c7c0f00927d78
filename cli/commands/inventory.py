"""`ls` and `gc`, which need no cluster file."""

from __future__ import annotations

import os
import time

import click

from muster.cli import options, output
from muster.cli.config_argument import CONFIG_VARIABLE, DEFAULT_FILE
from muster.cli.hints import region_of
from muster.cli.options import ClusterFile
from muster.cli.views.inventory import collected_view, listing_view
from muster.cli.views.progress import ProgressView
from muster.cluster import inventory
from muster.errors import MusterError, UsageError
from muster.providers import open_inventory


def _region(ctx: click.Context, param: click.Parameter, given: str | None) -> str | None:
    """Where neither the option nor the provider's settings give a region, take that of the default cluster file."""
    path = os.environ.get(CONFIG_VARIABLE) or DEFAULT_FILE
    if given or not os.path.isfile(path):
        return given
    try:
        return open_inventory(None).region
    except UsageError:
        return region_of(ClusterFile(path, None, {}))


region_option = click.option(
    "-r", "--region", metavar="REGION", callback=_region, help="Default: your AWS settings', or else cluster.yaml's."
)


@click.command("ls")
@region_option
@options.json_option
@options.logging_options
def ls(region: str | None, as_json: bool) -> None:
    """List every cluster and baked image in a region, with age and cost."""
    listing = inventory.list_clusters(region)
    if as_json:
        output.emit_json(listing)
    else:
        output.show(listing_view(listing, time.time()))


@click.command("gc")
@region_option
@click.option("--images", is_flag=True, help="Also remove baked images and their snapshots.")
@click.option("--dry-run", is_flag=True, help="Only show what would be removed.")
@options.yes_option
@options.json_option
@options.logging_options
def gc(region: str | None, images: bool, dry_run: bool, yes: bool, as_json: bool) -> None:
    """Remove what Muster made in a region and no cluster uses. Shows it first, and asks."""
    with ProgressView(yes=yes or dry_run) as progress:
        collected = inventory.collect_garbage(
            region, images=images, dry_run=dry_run, confirm=progress.confirm, report=progress.report
        )
    output.show(collected_view(collected, dry_run=dry_run), err=as_json)
    failure = None
    if collected.left:
        failure = MusterError(f"Could not remove: {', '.join(collected.left)}.", "Try again soon.", code="leftovers")
    output.conclude(collected, failure)
