"""Gets and returns machines."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from muster.providers.base import Account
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
