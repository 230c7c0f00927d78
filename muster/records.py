"""Dataclasses to JSON values and back.

Reading ignores unknown fields and fills in defaults, so a release can add a field without breaking its neighbours.
"""

from __future__ import annotations

import collections.abc
import dataclasses
import functools
import hashlib
import json
import os
import tempfile
import types
import typing
from enum import Enum
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


def to_plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if value is None or isinstance(value, (str, int, float)):
        return value
    if dataclasses.is_dataclass(value):
        return {name: to_plain(getattr(value, name)) for name in value.__dataclass_fields__}
    if isinstance(value, collections.abc.Mapping):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, (set, frozenset)):
        return sorted(to_plain(item) for item in value)
    return [to_plain(item) for item in value]


def from_plain(kind: type[T], value: Any) -> T:
    return typing.cast(T, _build(kind, value))


def dumps(value: Any) -> bytes:
    return json.dumps(to_plain(value), separators=(",", ":")).encode()


def loads(kind: type[T], data: bytes | str) -> T:
    return from_plain(kind, json.loads(data))


def fingerprint(*values: Any) -> str:
    """A short digest that is the same on every machine and in every release."""
    return hashlib.sha256(json.dumps(to_plain(values), sort_keys=True).encode()).hexdigest()[:20]


def write_private(path: Path, data: bytes) -> None:
    """Replace a file in one step, readable by its owner alone."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    with os.fdopen(descriptor, "wb") as file:
        file.write(data)
    os.replace(draft, path)


@functools.cache
def _field_types(kind: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def _build(kind: Any, value: Any) -> Any:
    if value is None or kind in (str, int, float, bool, Any):
        return value
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return _build(next(option for option in arguments if option is not type(None)), value)
    if origin in (tuple, list, set, frozenset):
        return origin(_build(arguments[0], item) for item in value)
    if origin in (dict, collections.abc.Mapping):
        return {key: _build(arguments[1], item) for key, item in value.items()}
    if isinstance(kind, type) and issubclass(kind, Enum):
        return kind(value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = _field_types(kind)
        return kind(**{name: _build(fields[name], item) for name, item in value.items() if name in fields})
    return value
