"""Finds what a template's user was meant to fill in."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from muster.schemas.findings import Document, Findings, KeyPath, quote
from muster.schemas.scalars import VARIABLE

_UNFILLED = re.compile(r"\$\{[^{}]{1,80}\}|<{1,2}[^<>\n]{1,80}>{1,2}|\{\{[^{}]{1,80}\}\}|^\$[A-Z_]+$")
_SUSPECT = re.compile(
    r"(?<![a-z])(replace|change)[-_ ]?me(?![a-z])|(^|[/_-])your[-_]|^/path/to/|^(todo|fixme)$"
    r"|^(ami|subnet|sg|vpc|lt)-(x{3,}|\.{3})",
    re.IGNORECASE,
)
_SHELL_TEXT = ("_commands", "run_options", "ssh_proxy_command", "UserData", "aws_credentials")
_FREE_TEXT = {"TagSpecifications", "labels", "Description", "rsync_exclude", "rsync_filter"}


def is_unfilled(text: str) -> bool:
    return bool(_UNFILLED.search(text))


def without_unfilled(text: str) -> str:
    return _UNFILLED.sub("x", text)


def refuse(path: KeyPath, text: str, code: str, message: str, fix: str, findings: Findings) -> None:
    """Report a malformed value. A template that only waits to be filled in is still a valid file."""
    if is_unfilled(text):
        return  # reported as a placeholder
    stands_in = _SUSPECT.search(text) or re.fullmatch(r"[A-Z_]+", text)
    (findings.blocks_launch if stands_in else findings.error)(path, code, message, fix)


def texts(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, (dict, list)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from texts(item, (*path, key))


def check_placeholders(document: Document, findings: Findings) -> None:
    targets = [(("file_mounts", remote), remote) for remote in document.get("file_mounts", ())]
    for path, text in (*texts(document), *targets):
        if not any(str(part).endswith(_SHELL_TEXT) for part in path) and not findings.failed(*path):
            check_placeholder(path, text, findings)


def check_placeholder(path: KeyPath, text: str, findings: Findings) -> None:
    report = findings.blocks_launch if _FREE_TEXT.isdisjoint(path) else findings.warn
    if names := list(dict.fromkeys(VARIABLE.findall(text))):
        flags = " ".join(f"--var {name}=VALUE" for name in names)
        message = f"{quote(text)} holds a placeholder that is not filled in: pass {flags}"
        report(path, "unfilled_variable", message, f"Add `{flags}` to the command, or write the value here.")
    elif is_unfilled(text):
        report(path, "placeholder", f"{quote(text)} is a placeholder", "Replace it with your own value.")
    elif _SUSPECT.search(text):
        findings.warn(path, "placeholder", f"{quote(text)} looks like a placeholder", "Replace it with your own value.")
