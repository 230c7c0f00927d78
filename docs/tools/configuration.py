"""Rewrites the key tables of docs/configuration.md from the JSON Schema: `python docs/tools/configuration.py`."""

import json
import re
from pathlib import Path

from muster.schemas.schema import file_schema, resolve, types_of

PAGE = Path(__file__).parent.parent / "configuration.md"
TABLE = re.compile(r"(<!-- keys: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
WORDS = {"string": "text", "integer": "whole number", "boolean": "true or false", "array": "list", "object": "mapping"}


def rows(section, prefix=""):
    for key, rule in section["properties"].items():
        if "properties" in rule and "description" in next(iter(rule["properties"].values())):
            yield from rows(rule, f"{prefix}{key}.")
        else:
            yield prefix + key, rule


def row(key, rule):
    kind = next(iter(types_of(resolve(rule, file_schema()))), "any")
    values = ", ".join(f"`{value}`" for value in rule.get("enum", ())) or WORDS.get(kind, kind)
    default = "`{}`".format(json.dumps(rule["default"]).replace('"', "")) if "default" in rule else ""
    return f"| `{key}` | {values} | {default} | {rule['description']} |\n"


def table(name):
    schema = file_schema()
    section = schema if name in ("top", "old") else schema["$defs"][name]
    chosen = [(key, rule) for key, rule in rows(section) if rule.get("deprecated", False) == (name == "old")]
    return "| Key | Value | Default | Meaning |\n|---|---|---|---|\n" + "".join(row(*pair) for pair in chosen)


def refreshed(page):
    return TABLE.sub(lambda found: f"{found[1]}\n{table(found[2])}\n{found[3]}", page)


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
