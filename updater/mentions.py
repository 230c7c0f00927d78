"""Which mounted files a command names."""

from __future__ import annotations

import bisect
import fnmatch
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

_HOME_VARIABLE = re.compile(r"""(["']?)\$(?:HOME\b|\{HOME\})\1|\$(?:HOME\b|\{HOME\})""")
_VARIABLE = re.compile(r"\$\{[^}]*\}|\$\w+")
_BARE_WORD = re.compile(r"""[^\s;&|<>()=,:'"`\[\]{}\\]+""")
_SHELL_WORD = re.compile(r"""(?:"[^"\n]*"|'[^'\n]*'|\\.|[^\s;&|<>()='"`\\])+""")
_QUOTED = re.compile(r""""([^"\n]*)"|'([^'\n]*)'|\\(.)""")


class MountIndex:
    """`homes` is a regular expression for the absolute spellings of the home folder."""

    def __init__(self, files: Mapping[str, str], folders: Iterable[str], homes: str) -> None:
        self._home = re.compile(f"^(?:{homes})(?=/|$)")
        self._digests = {self._canonical(path): digest for path, digest in files.items()}
        self._paths = sorted(self._digests)
        self._folders = [self._canonical(folder or "/").rstrip("/") + "/" for folder in folders]
        self._by_name: dict[str, list[str]] = defaultdict(list)
        for path in self._paths:
            self._by_name[path.rpartition("/")[2]].append(path)

    def named_by(self, command: str) -> dict[str, str]:
        """Return the digest of each file that the command names, itself or through a folder."""
        return {path: self._digests[path] for word in _words(command) for path in self._meant_by(word)}

    def _meant_by(self, word: str) -> list[str]:
        path = self._canonical(word)
        if path in self._digests:
            return [path]
        if inside := self._inside(path):
            return inside
        name = posixpath.basename(word)
        anchored = word.startswith(("/", "~"))
        if not re.search(r"[*?]", word):
            return [] if anchored else self._by_name.get(name, [])
        if self._is_mounted(re.split(r"[*?]", path)[0]) and "/" in word:
            return self._matching(path)
        if not name.strip("*?."):
            return []
        if anchored:
            return self._matching(path)
        return [each for match in fnmatch.filter(self._by_name, name) for each in self._by_name[match]]

    def _is_mounted(self, path: str) -> bool:
        return any(path.startswith(folder) for folder in self._folders)

    def _inside(self, folder: str) -> list[str]:
        prefix = folder.rstrip("/") + "/"
        return self._starting_with(prefix) if self._is_mounted(prefix) else []

    def _matching(self, pattern: str) -> list[str]:
        near = self._starting_with(re.split(r"[*?]", pattern)[0])
        return fnmatch.filter(near, pattern) + fnmatch.filter(near, pattern + "/*")

    def _starting_with(self, prefix: str) -> list[str]:
        first, end = (bisect.bisect_left(self._paths, edge) for edge in (prefix, prefix + "\U0010ffff"))
        return self._paths[first:end]

    def _canonical(self, path: str) -> str:
        """Return one spelling of a path. Commands begin in the home folder, and so do relative mount targets."""
        path = self._home.sub("~", re.sub("^/+", "/", _HOME_VARIABLE.sub("~", path)))
        return posixpath.normpath(path if path.startswith(("/", "~/")) or path == "~" else f"~/{path}")


def _words(command: str) -> set[str]:
    """Return whatever could be a path, with any variable standing for anything."""
    return {word for word in _readings(_VARIABLE.sub("*", _HOME_VARIABLE.sub("~", command))) if word.strip()}


def _readings(text: str) -> Iterator[str]:
    """Yield the words as the shell reads them, then those inside quotes, which may hold a command."""
    for word in _SHELL_WORD.findall(text):
        plain = _QUOTED.sub(lambda match: "".join(filter(None, match.groups())), word)
        yield plain
        if plain != word:
            yield from _readings(plain)
        else:
            yield from _BARE_WORD.findall(plain)
