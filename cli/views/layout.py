"""The few shapes that every view is made of."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.measure import Measurement
from rich.padding import Padding
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from muster.cli.output import COMMAND, UNBREAKABLE_SPACE, clean, keep_whole, sentence

Cell = Text | str
DOT = " · "
_FACT = re.compile(r"(?<=· )[^·]+·?")


@dataclass(frozen=True)
class Wrapped:
    """Text that wraps, but not inside a phrase that fits on one line."""

    text: Text
    phrase: re.Pattern[str] = COMMAND

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        text = self.text.copy()
        text.plain = keep_whole(text.plain, self.phrase, options.max_width - len("(),"))
        for segment in console.render(text, options):
            yield Segment(segment.text.replace(UNBREAKABLE_SPACE, " "), segment.style)

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement.get(console, options, self.text)


def wrapped(view: RenderableType) -> RenderableType:
    return Wrapped(cell(view)) if isinstance(view, Cell) else view


def facts(line: Text) -> RenderableType:
    """Wrap a `joined` line between its parts."""
    return Wrapped(line, _FACT)


def cell(value: Cell, style: str = "") -> Text:
    return value if isinstance(value, Text) else Text(sentence(value), style)


def dim(value: str) -> Text:
    return cell(value, "dim")


def first_line(value: str) -> str:
    lines = clean(value).strip().splitlines()
    return (lines[0].expandtabs(1) + (" …" if len(lines) > 1 else "")) if lines else ""


def joined(parts: Iterable[Cell], separator: str = DOT) -> Text:
    line = Text()
    for part in filter(None, parts):
        line.append_text(Text.assemble(dim(separator) if line else "", cell(part)))
    return line


def heading(title: str, aside: Cell = "") -> Text:
    return joined([cell(title, "bold"), cell(aside, "dim")], "  ")


def bar(filled: int, width: int) -> Text:
    return Text.assemble(("━" * filled, "cyan"), ("─" * (width - filled), "dim"))


def indented(view: RenderableType, by: int = 2) -> RenderableType:
    return Padding(wrapped(view), (0, 0, 0, by), expand=False)


def clipped(line: Text) -> RenderableType:
    """Cut to one line, however narrow the screen."""
    line.no_wrap, line.overflow = True, "ellipsis"
    return Group(line)


def aligned(rows: Sequence[Sequence[Cell]], *, right: Collection[int] = (), indent: int = 2) -> list[Text]:
    """Return lines whose cells form columns. A column with nothing in it takes no room."""
    cells = [[cell(value) for value in row] for row in rows]
    widths = [max(value.cell_len for value in column) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        line = Text(" " * indent)
        for index, (value, width) in enumerate(zip(row, widths, strict=True)):
            if width:
                gap = " " * (width - value.cell_len)
                line.append_text(Text.assemble(gap, value, "  ") if index in right else Text.assemble(value, gap, "  "))
        line.rstrip()
        lines.append(line)
    return lines


def labelled(rows: Iterable[tuple[Cell, RenderableType]], *, gap: int = 2) -> Table:
    """Set short labels each beside text that wraps under itself."""
    table = Table.grid(padding=(0, gap, 0, 0))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for label, body in rows:
        table.add_row(cell(label), wrapped(body))
    return table


def stacked(sections: Iterable[Sequence[RenderableType]]) -> Group:
    """Stack the sections that have anything to say, a blank line apart."""
    lines: list[RenderableType] = []
    for section in filter(None, sections):
        lines += [Text(), *section] if lines else section
    return Group(*map(wrapped, lines))
