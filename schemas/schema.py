"""The JSON Schema of a cluster file, and its extension by the AWS SDK's model of EC2."""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any

Schema = dict[str, Any]

_JSON_TYPES = {"integer": "integer", "long": "integer", "float": "number", "double": "number", "boolean": "boolean"}


def schema_text() -> str:
    return Path(__file__).with_name("cluster.schema.json").read_text(encoding="utf-8")


@functools.cache
def file_schema() -> Schema:
    schema: Schema = json.loads(schema_text())
    return schema


@functools.cache
def ec2_schema() -> Schema:
    """The file's schema, closed over every argument that the installed botocore would send."""
    from botocore.loaders import Loader

    shapes = Loader().load_data("ec2/2016-11-15/service-2")["shapes"]
    node_config = _from_shape("RunInstancesRequest", shapes)
    node_config["properties"]["SubnetIds"] = {"type": "array", "items": {"type": "string"}}
    del node_config["required"]  # the counts, which each launch sets
    definitions = {"node_config": node_config, "ip_permission": _from_shape("IpPermission", shapes)}
    return {**file_schema(), "$defs": {**file_schema()["$defs"], **definitions}}


def resolve(schema: Schema, root: Schema) -> Schema:
    target: Schema = root["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    return target


def types_of(schema: Schema) -> list[str]:
    """The first is what the value becomes. The rest are what an editor should let pass."""
    kind = schema.get("type", [])
    return [kind] if isinstance(kind, str) else list(kind)


def _from_shape(name: str, shapes: dict[str, Any]) -> Schema:
    shape = shapes[name]
    if shape["type"] == "structure":
        members = {key: _from_shape(member["shape"], shapes) for key, member in shape["members"].items()}
        required = shape.get("required", [])
        return {"type": "object", "properties": members, "additionalProperties": False, "required": required}
    if shape["type"] == "list":
        return {"type": "array", "items": _from_shape(shape["member"]["shape"], shapes)}
    if shape["type"] in _JSON_TYPES:
        return {"type": _JSON_TYPES[shape["type"]], **({"minimum": shape["min"]} if "min" in shape else {})}
    # EC2 adds values faster than people upgrade botocore, so its lists are advice, not a rule.
    return {"type": "string", **({"x-known": shape["enum"]} if "enum" in shape else {})}
