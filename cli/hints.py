"""Making the commands in hints run as printed, on the cluster that the user gave.

The lower layers write `muster up`, since they do not know how the user named the cluster. Beside another cluster.yaml,
that command would act on the wrong one.
"""

from __future__ import annotations

import os
import re
import shlex
from typing import TYPE_CHECKING

import click

from muster.cli.config_argument import config_type, has_config, leaf_command
from muster.errors import ConfigError

if TYPE_CHECKING:
    from muster.cli.options import ClusterFile

_COMMAND = re.compile(r"`muster ([a-z][^`\n]*?)(?: CONFIG)?`(?! of | on )")  # "`muster up` of ann" speaks of a run


def aimed_at(file: ClusterFile, root: click.Command, text: str) -> str:
    """Return the text with the cluster, or its region, put into each whole command that leaves it out."""

    def aim(match: re.Match[str]) -> str:
        try:
            words = shlex.split(match[1])
        except ValueError:
            return match[0]
        command, depth = leaf_command(root, words)
        kind, rest = config_type(command), words[depth:]
        if kind is None and not rest and any("--region" in param.opts for param in command.params):
            region = region_of(file) if command.name != "init" else None
            return f"`muster {match[1]} --region {shlex.quote(region)}`" if region else match[0]
        if file.is_default:
            return f"`muster {match[1]}`"
        if kind is None or "--help" in rest or has_config(command, rest) or _is_only_named(command, rest):
            return match[0]
        line = file.command(" ".join(words[:depth]), needs_file=not kind.takes_name)
        return f"`{' '.join([line, *match[1].split(None, depth)[depth:]])}`"

    return _COMMAND.sub(aim, text)


def region_of(file: ClusterFile) -> str | None:
    """Return the cluster's region, or None if its file cannot be read."""
    from muster.schemas.loading import load_existing

    if file.is_name or not os.path.isfile(file.path):
        return file.region
    try:
        return load_existing(file.path, file.overrides).provider.region
    except ConfigError:
        return None


def _is_only_named(command: click.Command, rest: list[str]) -> bool:
    """Say whether a sentence speaks of the command, as of `muster scale`, without the arguments to run it."""
    arguments = [param for param in command.params if isinstance(param, click.Argument)][1:]
    return not rest and any(argument.required for argument in arguments)
