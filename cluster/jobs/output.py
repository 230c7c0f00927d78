"""Joins the output of a job's attempts and ranks into one stream."""

from __future__ import annotations

from collections.abc import Iterable

from muster.cluster.remote.streams import Lines, Write
from muster.events import Note, Reporter
from muster.updater.jobs import Output


class JobOutput:
    """A job on one node passes through unchanged. With several, each line gets its rank in front."""

    def __init__(self, write: Write, report: Reporter, *, ranked: bool) -> None:
        self._write, self._report, self._ranked = write, report, ranked
        self._lines: dict[int, Lines] = {}  # by rank
        self._attempt = 1
        self._is_mid_line = False
        self.offsets: dict[str, int] = {}  # how much of each run has been taken

    def take(self, pieces: Iterable[Output]) -> None:
        for piece in pieces:
            if piece.attempt != self._attempt:
                self.flush()
                if self._is_mid_line:
                    self._give(piece.rank, b"\n")
                self._attempt = piece.attempt
                self._report(Note(f"Attempt {piece.attempt}:"))
            if dropped := piece.offset - self.offsets.get(piece.run, 0):
                self._give(piece.rank, f"\n[{dropped:,} bytes of output are no longer stored]\n".encode())
            self._give(piece.rank, piece.data)
            self.offsets[piece.run] = piece.offset + len(piece.data)

    def flush(self) -> None:
        for lines in self._lines.values():
            lines.flush()

    def _give(self, rank: int, data: bytes) -> None:
        if not self._ranked:
            self._is_mid_line = not data.endswith(b"\n")
            self._write(data)
            return
        if rank not in self._lines:
            self._lines[rank] = Lines(lambda line: self._write(b"[rank %d] %s\n" % (rank, line)))
        self._lines[rank].write(data)
