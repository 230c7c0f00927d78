"""Gets and returns machines."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from muster.model import Instance
    from muster.providers.base import Account, Provider
    from muster.schemas.config import ClusterConfig


def open_provider(config: ClusterConfig, state_dir: Path) -> Account:
    """`state_dir` is this cluster's private folder on the calling machine. Opening calls nothing."""
    if config.provider.type == "embedded":
        from muster.providers.embedded.provider import EmbeddedProvider

        return EmbeddedProvider(config, state_dir)
    if config.provider.type == "local":
        from muster.providers.local import LocalProvider

        return LocalProvider(config, state_dir)
    from muster.providers.aws.provider import AwsProvider

    return AwsProvider(config, state_dir)


def open_head_provider(config: ClusterConfig, state_dir: Path, hosts: Sequence[Instance]) -> Provider:
    """For the monitor. `hosts` is what the laptop knows of the local provider's machines."""
    if config.provider.type == "local":
        from muster.providers.local import LocalProvider

        local = LocalProvider(config, state_dir)
        local.adopt(hosts)
        return local
    if config.provider.type == "aws":
        from muster.providers.aws.provider import AwsProvider

        aws = AwsProvider(config, state_dir)
        aws.on_head = True
        return aws
    return open_provider(config, state_dir)
