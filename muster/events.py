"""The progress that a command reports while it runs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from muster.model import Problem
from muster.status import NodeStatus


@dataclass(frozen=True)
class Note:
    """One line of progress."""

    text: str
    warning: bool = False


@dataclass(frozen=True)
class Findings:
    """Warnings about the cluster file."""

    file: str
    problems: tuple[Problem, ...]


@dataclass(frozen=True)
class NodeRows:
    """Every node's present state. It replaces the rows before it."""

    nodes: tuple[NodeStatus, ...]


@dataclass(frozen=True)
class Transfer:
    """A copy in progress; the last event of one has `finished` set."""

    label: str
    done_bytes: int
    total_bytes: int
    files: int = 0
    finished: bool = False


Event = Note | Findings | NodeRows | Transfer
Reporter = Callable[[Event], None]  # may be called from any thread


def ignore(event: Event) -> None:
    """Drop an event. This is the reporter for callers that want no progress."""
