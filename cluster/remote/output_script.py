"""Runs on a node (Python 3.6, standard library): runs a shell line, passes on its output, and ends when the line does.

Arguments: LINE LC_CTYPE. sshd keeps a command open for as long as any process holds its output, so one that was left in
the background must hold other pipes. Those are read for as long as it lives, or its next write would kill it.
"""

# ruff: noqa: UP006, UP035
import _signal  # type: ignore[import-not-found]  # `signal` loads `enum`, which would double the start-up time
import os
import select
import sys
import time

TYPE_CHECKING = False  # importing `typing` would slow every command
if TYPE_CHECKING:
    from typing import Dict, Tuple

LATE_OUTPUT_S = 0.5  # for a helper such as `tee`, which ends just after the command
POLL_S = 0.1
PIPE_BYTES = 2**20  # the most that a pipe holds, so one read empties it


def copy(targets: "Dict[int, int]", timeout: float) -> None:
    """Pass on what waits in each pipe. A pipe that has ended, or whose reader has gone, is closed."""
    for pipe in select.select(list(targets), [], [], timeout)[0]:
        data = rest = os.read(pipe, PIPE_BYTES)
        try:
            while rest:
                rest = rest[os.write(targets[pipe], rest) :]
        except OSError:
            data = b""
        if not data:
            os.close(pipe)
            del targets[pipe]


def discard_in_background(targets: "Dict[int, int]") -> None:
    if os.fork():
        return
    os.setsid()
    for stream in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    while targets:
        copy(targets, 3600)


def become(line: str, locale: str, pipes: "Dict[int, Tuple[int, int]]") -> None:
    """Replace this process with the line's shell, undoing what Python changes at its start."""
    for stream, (_, writer) in pipes.items():
        os.dup2(writer, stream)
    for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(number, _signal.SIG_DFL)
    os.environ["LC_CTYPE"] = locale
    if not locale:
        del os.environ["LC_CTYPE"]
    os.execv("/bin/sh", ["sh", "-c", line])


def main(line: str, locale: str) -> int:
    pipes = {stream: os.pipe() for stream in (1, 2)}
    child = os.fork()
    if not child:
        become(line, locale, pipes)
    for _, writer in pipes.values():
        os.close(writer)
    targets = {reader: stream for stream, (reader, _) in pipes.items()}
    ended = status = 0
    while not ended:
        copy(targets, POLL_S if targets else 0)
        ended, status = os.waitpid(child, os.WNOHANG if targets else 0)
    copy(targets, 0)
    deadline = time.monotonic() + LATE_OUTPUT_S
    while targets and time.monotonic() < deadline:
        copy(targets, POLL_S)
    if targets:
        discard_in_background(targets)
    return os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status)


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))
