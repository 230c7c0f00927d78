"""Collects a file's problems, and knows where each value was written."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from muster.constants import MAX_CONFIG_PROBLEMS
from muster.model import Problem

KeyPath = tuple[str | int, ...]
Document = dict[str, Any]
Severity = Literal["error", "warning"]

LINE_BREAK = re.compile("[\n\x85\u2028\u2029]")  # as YAML counts lines
_CREDENTIAL = re.compile(r"(aws_(?:credentials?|secret|session_token|access_key)\w{0,40})\W.*", re.IGNORECASE)
_QUOTED_CHARS = 60


@dataclass(frozen=True)
class Place:
    """Where the file has a value, which is not always where the converted document has it."""

    path: KeyPath = ()
    line: int | None = None  # 0 for a value from the command line
    column: int | None = None


class Findings:
    def __init__(self, *, launching: bool = False) -> None:
        self.lines: list[str] = []
        self.places: dict[KeyPath, Place] = {}
        self._launching = launching
        self._problems: dict[Severity, dict[tuple[object, ...], Problem]] = {"error": {}, "warning": {}}
        self._failed: set[KeyPath] = set()

    @property
    def problems(self) -> tuple[Problem, ...]:
        found = [*self._problems["error"].values(), *self._problems["warning"].values()]
        return tuple(sorted(found, key=lambda problem: (problem.line or 0, problem.column or 0)))

    @property
    def has_errors(self) -> bool:
        return bool(self._problems["error"])

    def error(self, where: KeyPath | Place, code: str, message: str, fix: str) -> None:
        self._failed.add(where.path if isinstance(where, Place) else where)
        self._add("error", where, code, message, fix)

    def warn(self, where: KeyPath | Place, code: str, message: str, fix: str) -> None:
        self._add("warning", where, code, message, fix)

    def blocks_launch(self, where: KeyPath | Place, code: str, message: str, fix: str) -> None:
        """A fault of this machine or of an unfinished template: the file is valid, but cannot be launched."""
        (self.error if self._launching else self.warn)(where, code, message, fix)

    def no_effect(self, path: KeyPath, reason: str, fix: str = "Remove it.") -> None:
        self.warn(path, "no_effect", f"`{path[-1]}` has no effect: {reason}", fix)

    def failed(self, *path: str | int) -> bool:
        """Whether this value, or one that holds it, has an error. Checks that need it would only add noise."""
        return any(path[:length] in self._failed for length in range(1, len(path) + 1))

    def is_from_flag(self, key: str) -> bool:
        return self.places.get((key,), Place()).line == 0

    def spoil(self, path: KeyPath) -> None:
        """Count a value as failed, when its error was reported at another key."""
        self._failed.add(path)

    def moved(self, old: KeyPath, new: KeyPath) -> None:
        """Keep pointing at the user's own line after a value has been moved."""
        self.places[new] = self.places.get(old, Place(old))
        if self.failed(*old):
            self.spoil(new)

    def placed(self, problem: Problem) -> Problem:
        """A problem that has only a spelled path, at the nearest line that the file has for it."""
        holders = [path for path in self.places if f"{problem.path}.".startswith(f"{spell(path)}.")]
        if problem.line or not holders:
            return problem
        holder = max(holders, key=lambda path: len(spell(path)))
        rest = problem.path.removeprefix(spell(holder)).split(".")[1:]
        place = self._locate((*holder, *rest))
        line, column = place.line or None, place.column or None
        return replace(problem, path=spell(place.path), line=line, column=column, source_line=self._source_line(place))

    def _locate(self, path: KeyPath, hops: int = 3) -> Place:
        for length in range(len(path), 0, -1):
            if known := self.places.get(path[:length]):
                written = (*known.path, *path[length:])
                if hops and written != path and isinstance(path[length - 1], str):
                    return self._locate(written, hops - 1)
                return Place(written, known.line, known.column)
        return Place(path)

    def _add(self, severity: Severity, where: KeyPath | Place, code: str, message: str, fix: str) -> None:
        found = self._problems[severity]
        if len(found) >= MAX_CONFIG_PROBLEMS:
            return
        place = where if isinstance(where, Place) else self._locate(where)
        path, source = spell(place.path), self._source_line(place)
        problem = Problem(severity, code, path, message, fix, place.line or None, place.column or None, source)
        # An anchor used by five node types is still one mistake.
        found.setdefault((message, place.line or path, place.column), problem)

    def _source_line(self, place: Place) -> str:
        if not place.line or place.line > len(self.lines) or "aws_credentials" in place.path:
            return ""
        if "PRIVATE KEY-----" in self.lines[place.line - 1]:
            return ""
        nearby = self.lines[max(0, place.line - 8) : place.line]
        if not place.path and any("aws_credentials" in line for line in nearby):
            return ""  # a syntax error: nothing tells which part of the line is the secret
        return _CREDENTIAL.sub(r"\1 (hidden)", self.lines[place.line - 1])


def spell(path: KeyPath) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")


def quote(text: object) -> str:
    """A user's text for a message: short, on one line, and with no control characters."""
    whole = str(text)
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in whole[:_QUOTED_CHARS])
    return f"`{shown}...`" if len(whole) > _QUOTED_CHARS else f"`{shown}`"


def closest(word: str, choices: Iterable[str]) -> str | None:
    def squash(text: str) -> str:
        return re.sub(r"[\s_-]", "", text[:100].lower())

    by_spelling = {squash(choice): choice for choice in choices}
    matches = difflib.get_close_matches(squash(word), by_spelling, n=1, cutoff=0.75)
    return by_spelling[matches[0]] if matches else None
