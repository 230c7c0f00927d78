"""Dataclasses to JSON and back.

Reading ignores unknown fields and fills in defaults, so a release can add a field without a new format version.
The standard library handles the text, since msgspec refuses the surrogates that stand for a file name's odd bytes.
"""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")


def to_plain(value: Any) -> Any:
    return msgspec.to_builtins(value)


def from_plain(kind: type[T], value: Any) -> T:
    """Build a `kind` from JSON values. Raises ValueError if they do not fit it."""
    return msgspec.convert(value, kind, strict=False)


def dumps(value: Any) -> bytes:
    return json.dumps(to_plain(value), separators=(",", ":"), check_circular=False).encode()


def loads(kind: type[T], data: bytes | str) -> T:
    return from_plain(kind, json.loads(data))


def try_loads(kind: type[T], data: bytes | str | None) -> T | None:
    """Parse a file's contents, or return None if it is missing or damaged."""
    try:
        return loads(kind, data or b"")
    except ValueError:
        return None


def try_read(kind: type[T], path: Path) -> T | None:
    """Read and parse a local file, or return None if it is missing, unreadable or damaged."""
    try:
        return try_loads(kind, path.read_bytes())
    except OSError:
        return None


def fingerprint(*values: Any) -> str:
    """Return a short digest that is the same on every machine and in every release."""
    plain = msgspec.to_builtins(values, order="deterministic")
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:20]


def write_private(path: Path, data: bytes) -> None:
    """Replace a file in one step, readable by its owner alone."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
        os.replace(draft, path)
    except OSError:
        os.unlink(draft)
        raise
