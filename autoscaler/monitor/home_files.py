"""The monitor's files in the head's real home folder."""

from __future__ import annotations

import contextlib
import logging
import os
from pathlib import Path

from muster import serde


class HomeFiles:
    """The HeadFiles on disk."""

    def __init__(self, home: Path) -> None:
        self._home = home

    def read(self, path: str) -> bytes | None:
        with contextlib.suppress(OSError):
            return (self._home / path).read_bytes()
        return None

    def write(self, path: str, data: bytes) -> bool:
        try:
            serde.write_private(self._home / path, data)
        except OSError as error:
            logging.getLogger("muster.monitor").error("Cannot write %s: %s", path, error)
            return False
        return True

    def names(self, folder: str) -> list[str]:
        with contextlib.suppress(OSError):
            return sorted(name for name in os.listdir(self._home / folder) if name.endswith(".json"))
        return []

    def remove(self, path: str) -> None:
        with contextlib.suppress(OSError):
            (self._home / path).unlink()
