"""Walking what travels from a folder. Names are bytes, whatever the locale. Also runs on nodes: see `bundle`."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Callable, Iterator, Sequence

from muster.updater.files.patterns import Filter

VANISHED = (FileNotFoundError, NotADirectoryError)
_FINE_TICK_NS = 20 * 10**6
_COARSE_TICK_NS = 2 * 10**9


class Selection:
    """rsync_exclude and rsync_filter, exact names that are `withheld` whatever those say, and one more test.

    `ignores` is given a path and whether it is a folder.
    """

    def __init__(
        self,
        exclude: Sequence[str],
        ignore_files: Sequence[str],
        withheld: Sequence[bytes] = (),
        ignores: Callable[[bytes, bool], bool] | None = None,
    ) -> None:
        self.filtered: dict[
            bytes, bool
        ] = {}  # the paths that an ignore file has left out, and whether each is a folder
        self._ignores = ignores
        self._withheld = withheld
        self._excludes = Filter.from_excludes(exclude)
        self.ignore_files = [os.fsencode(os.path.basename(name)) for name in ignore_files]

    def skips(self, path: bytes, is_folder: bool) -> bool:
        """Say whether a source that is named outright stays behind."""
        name = os.path.basename(path)
        return self._excludes.excludes(name, name, is_folder)

    def walk(
        self, root: bytes, top: bytes = b"", on_error: Callable[[OSError], None] | None = None
    ) -> Iterator[tuple[bytes, bytes, os.stat_result]]:
        """Yield (name, path, status) of the files, links and folders within, each folder before its contents.

        Names start with `top`: the folder's own name, when it is copied itself and not just its contents.
        """
        pending = [(root, top + b"/" if top else b"", self._excludes)]
        while pending:
            folder, prefix, rules = pending.pop()
            try:
                rules, found = self._list(folder, prefix, rules)
            except OSError as error:
                if not isinstance(error, VANISHED):
                    (on_error or _raise)(error)
                continue
            yield from found
            pending += [(path, name + b"/", rules) for name, path, status in found if stat.S_ISDIR(status.st_mode)]

    def _list(
        self, folder: bytes, prefix: bytes, rules: Filter
    ) -> tuple[Filter, list[tuple[bytes, bytes, os.stat_result]]]:
        with os.scandir(folder) as listing:
            entries = {entry.name: entry for entry in listing}
        for name in self.ignore_files:
            if name in entries and entries[name].is_file():
                rules = rules.with_ignore_file(_read(entries[name].path), prefix)
        found = []
        for name in sorted(entries):
            entry = entries[name]
            if self._withheld and prefix + name in self._withheld:
                continue
            is_folder = entry.is_dir(follow_symlinks=False)
            if rules.rules and rules.excludes(prefix + name, name, is_folder):
                if not self._excludes.excludes(prefix + name, name, is_folder):
                    self.filtered[entry.path] = is_folder
                continue
            if self._ignores and self._ignores(entry.path, is_folder):
                continue
            try:
                status = entry.stat(follow_symlinks=False)
            except VANISHED:
                continue
            if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
                found.append((prefix + name, entry.path, status))
        return rules, found


def outwait_tick(modified_ns: int) -> None:
    """Wait for a file's clock tick to pass before it is read, so that any later edit gives it another time."""
    tick = _FINE_TICK_NS if modified_ns % 10**9 else _COARSE_TICK_NS
    age = time.time_ns() - modified_ns
    if 0 <= age < tick:
        time.sleep((tick - age) / 1e9)


def _read(path: bytes) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except VANISHED:
        return b""


def _raise(error: OSError) -> None:
    raise error
