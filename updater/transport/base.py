"""Running commands on a node, over SSH or on this machine. A lost connection raises Unreachable."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from types import TracebackType
from typing import Protocol, TypeVar

T = TypeVar("T", bound="Transport")


@dataclass(frozen=True)
class Terminal:
    columns: int
    rows: int
    name: str = "xterm-256color"


@dataclass(frozen=True)
class Completed:
    exit_code: int
    stdout: bytes
    stderr: bytes


class Process(Protocol):
    """A running command. Each stream may have a thread of its own."""

    def write(self, data: bytes) -> None: ...

    def close_input(self) -> None: ...

    def read(self, timeout: float | None = None) -> bytes:
        """Return the next piece of standard output, or b"" at its end. Raises TimeoutError."""

    def read_error(self, timeout: float | None = None) -> bytes: ...

    def resize(self, terminal: Terminal) -> None: ...

    def wait(self) -> int:
        """Return the exit code, once both outputs have been read to their end."""

    def close(self) -> None: ...


class Stream(Protocol):
    """The part of a socket that a tunnel offers."""

    def sendall(self, data: bytes, /) -> None: ...

    def recv(self, size: int, /) -> bytes: ...

    def shutdown(self, how: int, /) -> None: ...

    def close(self) -> None: ...


class Transport(ABC):
    """Commands run in the user's home folder, in bash, whatever the login shell is. Safe from several threads."""

    @abstractmethod
    def spawn(self, command: str, *, terminal: Terminal | None = None) -> Process: ...

    @abstractmethod
    def run(self, command: str, *, stdin: bytes = b"", timeout: float | None = 60.0) -> Completed:
        """Run to the end. Running out of time raises Unreachable."""

    @abstractmethod
    def tunnel(self, host: str, port: int) -> Stream:
        """Open a TCP connection from the node."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self: T) -> T:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()
