"""Reads the manual: its pages, code blocks and commands."""

import re
import shlex
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
SHELLS = ("", "sh", "bash")


def tokens(page):
    """Blocks and what is inline in them, in order."""
    for token in MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text(encoding="utf-8")):
        yield token
        yield from token.children or ()


def blocks(page, *languages):
    return [t.content for t in tokens(page) if t.type in ("fence", "code_block") and t.info in languages]


def spans(page):
    return [token.content for token in tokens(page) if token.type == "code_inline"]


def shell_lines(page):
    return [line.strip() for block in blocks(page, *SHELLS) for line in block.replace("\\\n", " ").splitlines()]


def arguments(line, program):
    """What a line of shell gives to the program, up to any pipe or redirection. None if it does not call it."""
    call = re.match(rf"(?:\w+=\S+ |step |exec |.*[$<]\()*{program}(?: (.*)|$)", line)
    if not call:
        return None
    lexer = shlex.shlex((call[1] or "").removesuffix(')"'), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    words = []
    for word in lexer:
        if set(word) <= set("|&;<>()"):
            break
        words.append(word)
    return words
