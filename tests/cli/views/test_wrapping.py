"""A line breaks between commands and between facts, so that what a user copies is whole."""

import io

import pytest
from rich.console import Console

from muster.cli import output
from muster.cli.views.layout import facts, indented, joined, labelled, stacked
from muster.schemas.writing import starter

COMMAND = "`muster down --terminate`"


def drawn(view, width):
    console = Console(file=io.StringIO(), width=width)
    console.print(view)
    return [line.rstrip() for line in console.file.getvalue().splitlines()]


@pytest.mark.parametrize("lead", range(1, 20, 3))
def test_a_command_stays_on_one_line(monkeypatch, capsys, lead):
    text = f"{'a ' * lead}{COMMAND}, and then some more words."
    for view in (labelled([("fix", text)]), indented(text), stacked([[text]])):
        assert any(COMMAND in line for line in drawn(view, 40))
    monkeypatch.setenv("COLUMNS", "40")
    monkeypatch.setattr(output, "is_terminal", lambda stream: True)
    output.say(text, label="fix:")
    said = capsys.readouterr().err
    assert COMMAND in said and said.count("\n") > 1


def test_a_command_wider_than_the_screen_breaks_at_its_spaces():
    assert drawn(indented(COMMAND), 20) == ["  `muster down", "  --terminate`"]


def test_a_headline_breaks_between_its_facts():
    assert drawn(facts(joined(["demo", "$1 so far", "as of 20s ago"])), 28) == ["demo · $1 so far ·", "as of 20s ago"]


def test_the_starter_file_fits_80_columns():
    assert max(map(len, starter("my-cluster", "us-west-2").splitlines())) <= 80
