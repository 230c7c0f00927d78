"""Walking what travels from a folder. Names are bytes, whatever the locale. Also runs on nodes: see `bundle`."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterator, Sequence

from muster.updater.files.patterns import Filter

VANISHED = (FileNotFoundError, NotADirectoryError)
_FINE_TICK_NS = 20 * 10**6
_COARSE_TICK_NS = 2 * 10**9


class Selection:
    """rsync_exclude and rsync_filter."""

    def __init__(self, exclude: Sequence[str] = (), ignore_files: Sequence[str] = ()) -> None:
        self._excludes = Filter.from_excludes(exclude)
        self._ignore_files = [os.fsencode(os.path.basename(name)) for name in ignore_files]

    def skips(self, path: bytes, is_folder: bool) -> bool:
        """Whether a source that is named outright stays behind."""
        name = os.path.basename(path)
        return self._excludes.excludes(name, name, is_folder)

    def walk(self, root: bytes, top: bytes = b"") -> Iterator[tuple[bytes, bytes, os.stat_result]]:
        """(relative name, path, status) of the files, links and folders within, each folder before its contents.

        `top` is the folder's own name, where patterns see it: when it is copied itself and not just its contents.
        """
        seen_as = top + b"/" if top else b""
        pending = [(root, b"", self._excludes)]
        while pending:
            folder, prefix, rules = pending.pop()
            try:
                with os.scandir(folder) as listing:
                    entries = {entry.name: entry for entry in listing}
            except VANISHED:
                continue
            for name in self._ignore_files:
                if name in entries and entries[name].is_file():
                    rules = rules.with_ignore_file(_read(entries[name].path), seen_as + prefix)
            for name in sorted(entries):
                entry, relative = entries[name], prefix + name
                if rules.rules and rules.excludes(seen_as + relative, name, entry.is_dir(follow_symlinks=False)):
                    continue
                try:
                    status = entry.stat(follow_symlinks=False)
                except VANISHED:
                    continue
                kind = stat.S_IFMT(status.st_mode)
                if kind == stat.S_IFDIR:
                    pending.append((entry.path, relative + b"/", rules))
                if kind in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
                    yield relative, entry.path, status


def outwait_tick(modified_ns: int) -> None:
    """Before reading a file, let its clock tick pass, so that any later edit gives it another time."""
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
