"""Rewrites the key tables of docs/configuration.md from the JSON Schema: `python docs/tools/configuration.py`.

`<!-- keys: SECTION KEY... -->` lists those keys of a section. With no keys it lists all that no other table of the
section names, so that a new key always reaches the page.
"""

import json
import re
from pathlib import Path

from muster.schemas.schema import file_schema, resolve, types_of

PAGE = Path(__file__).parent.parent / "configuration.md"
TABLE = re.compile(r"(<!-- keys: (\w+)([\w\s]*) -->\n).*?(<!-- end -->)", re.DOTALL)
PROVIDER_MARK = re.compile(r"^\w+: ")  # as in "aws: ", for editors
WORDS = {"string": "text", "integer": "whole number", "boolean": "true or false", "array": "list", "object": "mapping"}


def section_keys(name):
    schema = file_schema()
    section = schema if name in ("top", "old") else schema["$defs"][name]
    return {
        key: rule for key, rule in section["properties"].items() if rule.get("deprecated", False) == (name == "old")
    }


def rows(key, rule):
    if "properties" in rule and "description" in next(iter(rule["properties"].values())):
        for inner, inner_rule in rule["properties"].items():
            yield from rows(f"{key}.{inner}", inner_rule)
    else:
        yield key, rule


def row(key, rule, *, is_named):
    """A key that the page names stands under a heading that says which provider takes it."""
    kind = next(iter(types_of(resolve(rule, file_schema()))), "any")
    values = ", ".join(f"`{value}`" for value in rule.get("enum", ())) or WORDS.get(kind, kind)
    default = "`{}`".format(json.dumps(rule["default"]).replace('"', "")) if "default" in rule else ""
    meaning = PROVIDER_MARK.sub("", rule["description"]) if is_named else rule["description"]
    return f"| `{key}` | {values} | {default} | {meaning} |\n"


def table(name, named, page):
    rules = section_keys(name)
    elsewhere = {key for found in TABLE.finditer(page) if found[2] == name for key in found[3].split()}
    keys = named or [key for key in rules if key not in elsewhere]
    lines = [row(*pair, is_named=bool(named)) for key in keys for pair in rows(key, rules[key])]
    return "| Key | Value | Default | Meaning |\n|---|---|---|---|\n" + "".join(lines)


def refreshed(page):
    return TABLE.sub(lambda found: f"{found[1]}\n{table(found[2], found[3].split(), page)}\n{found[4]}", page)


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
