"""Gives the YAML tree the types that the schema names. A value that cannot have its type is reported and left out.

Later stages can therefore trust every type, and still find the rest of a file's problems in the same run.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from muster.constants import MAX_CONFIG_PROBLEMS
from muster.schemas import scalars
from muster.schemas.findings import Document, Findings, KeyPath, Place, closest, quote, spell
from muster.schemas.schema import Schema, resolve, types_of
from muster.schemas.source import Node
from muster.schemas.spelling import explain_unknown_key

_WORDS = {
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "array": "a list",
    "object": "a mapping",
}
_UNDECODED = re.compile("[\ufffd\ud800-\udfff]")  # from a file, and from the command line
_EC2_ARGUMENTS = {"node_config", "head_node", "worker_nodes", "IpPermissions"}
_DEFAULT_WHEN_NULL = {"head_start_ray_commands", "worker_start_ray_commands", "ssh_cidrs"}


class Shaper:
    def __init__(self, root: Schema, variables: Mapping[str, str], findings: Findings) -> None:
        self._root = root
        self._variables = variables
        self._findings = findings
        self._unknown_keys = 0  # guessing at each is slow, and only so many are shown

    def document(self, tree: Node) -> Document:
        document: Document = self._value(tree, self._root, Place())
        return document

    def _value(self, node: Node, schema: Schema, place: Place) -> Any:
        """None for a value to leave out."""
        schema = resolve(schema, self._root)
        kinds = types_of(schema)
        if node.is_null:
            return self._null(node, kinds, place)
        if isinstance(node.value, str):
            return self._scalar(node.value, node.plain, schema, place)
        if isinstance(node.value, list) and (not kinds or "array" in kinds):
            return self._items(node.value, schema.get("items", {}), place)
        if isinstance(node.value, dict) and (not kinds or "object" in kinds) and not _is_split_command(node, schema):
            return self._pairs(node.value, schema, place)
        if not node.value and kinds[0] in ("array", "object"):
            return [] if kinds[0] == "array" else {}
        self._wrong_collection(node, kinds[0], place)
        return None

    def _null(self, node: Node, kinds: list[str], place: Place) -> Any:
        key, parents = place.path[-1], place.path[:-1]
        if place.path == ("cluster_name",) or parents == ("file_mounts",):
            message = f"{quote(key)} has no value" + (f": YAML reads `{node.value}` as nothing" if node.value else "")
            self._findings.error(place, "missing_value", message, "Give it a value, in quotes, or remove the line.")
        elif parents == ("available_node_types",):
            return {}
        elif kinds[:1] == ["array"] and key not in _DEFAULT_WHEN_NULL and not _is_ec2_argument(parents):
            return []
        return None

    def _is_text(self, text: str, place: Place) -> bool:
        if _UNDECODED.search(text):
            self._findings.error(place, "encoding", "this value is not valid UTF-8", "Save the file as UTF-8.")
        elif "\0" in text:
            self._findings.error(place, "bad_value", "this value holds a NUL character", "Put it in single quotes.")
        else:
            return True
        return False

    def _scalar(self, written: str, plain: bool, schema: Schema, place: Place) -> Any:
        text, kinds = scalars.fill(written, self._variables), types_of(schema)
        if not self._is_text(text, place):
            return None
        if not kinds:
            return scalars.guess(text) if plain else text
        try:
            if kinds[0] in ("array", "object"):
                raise scalars.Mistyped(_collection_fix(kinds[0]))
            value = scalars.convert(text, kinds[0])
        except scalars.Mistyped as mistake:
            self._wrong_scalar(text, kinds[0], mistake, place)
            return None
        self._check_known(text, schema.get("x-known"), place)
        return value

    def _wrong_scalar(self, text: str, kind: str, mistake: scalars.Mistyped, place: Place) -> None:
        names = list(dict.fromkeys(scalars.VARIABLE.findall(text)))
        if "aws_credentials" in place.path:
            message = f"{_name(place.path)} must be {_WORDS[kind]}"
            self._findings.error(place, "wrong_type", message, mistake.fix)
        elif names:
            flags = " ".join(f"--var {name}=VALUE" for name in names)
            message = f"{_name(place.path)} must be {_WORDS[kind]}, but {quote(text)} is not filled in: pass {flags}"
            self._findings.error(place, "unfilled_variable", message, f"Add `{flags}` to the command.")
        else:
            message = f"{_name(place.path)} must be {_WORDS[kind]}, not {quote(text)}{mistake.cause}"
            self._findings.error(place, "wrong_type", message, mistake.fix)

    def _check_known(self, text: str, known: list[str] | None, place: Place) -> None:
        if not known or text in known or "${" in text or "<" in text:
            return
        near = closest(text, known) or (known[0] if len(known) == 1 else None)
        message = f"{quote(text)} is not a value of {_name(place.path)} that the AWS SDK knows"
        if near and (near.lower() == text.lower() or place.path[-1] == "MarketType"):
            self._findings.error(place, "bad_value", f"{message}; did you mean `{near}`?", f"Write `{near}`.")
        else:
            message += f"; did you mean `{near}`?" if near else ""
            self._findings.warn(place, "unknown_value", message, "Check the spelling. A very new value is fine.")

    def _wrong_collection(self, node: Node, kind: str, place: Place) -> None:
        given = "a list" if isinstance(node.value, list) else "a mapping"
        message = f"{_name(place.path)} must be {_WORDS[kind]}, not {given}"
        fix = _collection_fix(kind)
        if kind == "string" and isinstance(place.path[-1], int):
            cause = (
                "it holds `: ` or ends in `:`" if given == "a mapping" else "it starts with `[` or `- `, or is an alias"
            )
            message = f"YAML read {_name(place.path)} as {given}, not as text, because {cause}"
            fix = "Put the whole item in quotes, or write it as a `|` block."
        elif place.path == ("head_node_type",):
            fix = "Define the type under `available_node_types`, and give only its name here."
        elif place.path == ("provider", "availability_zone"):
            fix = "Separate the zones with commas, as in `us-west-2a,us-west-2b`."
        self._findings.error(place, "wrong_type", message, fix)

    def _items(self, nodes: list[Node], schema: Schema, parent: Place) -> list[Any]:
        items: list[Any] = []
        for index, node in enumerate(nodes):
            place = Place((*parent.path, index), node.line, node.column)
            self._findings.places[place.path] = place
            if not node.is_null and (item := self._value(node, schema, place)) is not None:
                self._findings.places[(*parent.path, len(items))] = place
                items.append(item)
        return items

    def _pairs(self, nodes: dict[str, Node], schema: Schema, parent: Place) -> Document:
        pairs = {}
        for written, node in nodes.items():
            key = scalars.fill(written, self._variables)
            place = self._findings.places[(*parent.path, key)] = Place((*parent.path, key), node.line, node.column)
            if not self._is_text(key, place):
                continue
            inner = schema.get("properties", {}).get(key, schema.get("additionalProperties"))
            if inner is False or (inner is None and "properties" in schema):
                self._unknown_keys += 1
                if self._unknown_keys <= MAX_CONFIG_PROBLEMS or (inner is False and not self._findings.has_errors):
                    explain_unknown_key(place, nodes, schema, self._root, self._findings)
            elif (value := self._value(node, inner if isinstance(inner, dict) else {}, place)) is not None:
                pairs[key] = value
        return pairs


def _is_ec2_argument(path: KeyPath) -> bool:
    # A node type may itself be named `head_node`.
    return not _EC2_ARGUMENTS.isdisjoint(path[2:] if path[:1] == ("available_node_types",) else path)


def _is_split_command(node: Node, schema: Schema) -> bool:
    """`- echo note: done` is a mapping to YAML, as is `{run: ...}`."""
    return "run" in schema.get("properties", ()) and not any(key in node.value for key in schema["properties"])


def _collection_fix(kind: str) -> str:
    if kind == "array":
        return "Put each item on a line of its own, after `- `."
    if kind == "object":
        return "Put `key: value` lines below it, indented, with no `- ` and a space after each colon."
    return "Give a single value. If it is text that holds `: ` or starts with a bracket, put it in quotes."


def _name(path: KeyPath) -> str:
    return quote(spell(path[-2:] if isinstance(path[-1], int) else path[-1:]))
