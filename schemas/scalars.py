"""Turns a scalar's text into the type that its key needs, and fills in `--var` values."""

from __future__ import annotations

import re
from collections.abc import Mapping

VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}", re.ASCII)

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DECIMAL = re.compile(r"[-+]?(\d[\d_]{0,24}(\.\d{0,30})?|\.\d{1,30})(e[-+]?\d{1,2})?", re.ASCII | re.IGNORECASE)
_OCTAL = re.compile(r"[-+]?0+[1-9]\d+")
_LARGEST = 2**63


class Mistyped(Exception):
    """`cause` finishes the sentence that says what was expected."""

    def __init__(self, fix: str, cause: str = "") -> None:
        super().__init__(fix)
        self.fix, self.cause = fix, cause


def fill(text: str, variables: Mapping[str, str]) -> str:
    return VARIABLE.sub(lambda found: variables.get(found[1], found[0]), text)


def convert(text: str, kind: str) -> str | bool | int | float:
    if kind == "string":
        return text
    if kind == "boolean":
        if text.strip().lower() not in _BOOLEANS:
            raise Mistyped("Write `true` or `false`.")
        return _BOOLEANS[text.strip().lower()]
    number = _number(text.strip())
    if kind == "integer" and number != int(number):
        raise Mistyped("Round it to a whole number.")
    return int(number) if kind == "integer" else number


def guess(text: str) -> str | bool | int | float:
    """For an unquoted value whose type no schema gives."""
    for kind in ("number", "boolean"):
        try:
            return convert(text, kind)
        except Mistyped:
            continue
    return text


def _number(text: str) -> int | float:
    if _OCTAL.fullmatch(text):
        raise Mistyped("Remove the leading zero.", ", which YAML may read as octal")
    if not _DECIMAL.fullmatch(text):
        raise Mistyped("Write digits only, with a point for decimals, and no unit or comma.")
    digits = text.replace("_", "")
    number = int(digits) if digits.lstrip("+-").isdigit() else float(digits)
    if abs(number) >= _LARGEST:
        raise Mistyped("Use a smaller number.", ", which is too large")
    return number
