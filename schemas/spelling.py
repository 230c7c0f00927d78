"""Says what an unknown key was meant to be: a misspelling, or a right key in the wrong place."""

from __future__ import annotations

from collections.abc import Container

from muster.schemas.findings import Findings, Place, closest, quote
from muster.schemas.schema import Schema

_SECTIONS = {
    "provider": "under `provider`",
    "auth": "under `auth`",
    "docker": "under `docker`",
    "limits": "under `limits`",
    "node_type": "in a node type, under `available_node_types`",
    "node_config": "under a node type's `node_config`",
}
_OTHER_NAMES = {
    "worker_node_types": "available_node_types",
    "node_types": "available_node_types",
    "name": "cluster_name",
}


def explain_unknown_key(
    place: Place, siblings: Container[str], schema: Schema, root: Schema, findings: Findings
) -> None:
    """An error where the schema is closed. Ray lets any key pass in the other sections, so there it is a warning."""
    key, known = str(place.path[-1]), schema["properties"]
    closed = schema.get("additionalProperties") is False
    if "aws_credentials" in place.path and not (key.isidentifier() and key.islower()):
        # A missing space after the colon makes the secret part of the key.
        hidden = Place(place.path[:-1], place.line, place.column)
        findings.error(hidden, "unknown_key", "unknown key in `aws_credentials`", "Put a space after each colon.")
        return
    message = f"unknown key {quote(key)}" if closed else f"unknown key {quote(key)} has no effect"
    near = _OTHER_NAMES[key] if _OTHER_NAMES.get(key) in known else closest(key, known)
    if home := _home(key, schema, root):
        message, fix = f"{message}: it belongs {home}", f"Move it, so that it stands {home}."
    elif key != key.strip():
        fix = "It starts or ends with a no-break space, as text copied from a web page does. Retype the spaces."
    elif near:
        message, fix = f"{message}; did you mean `{near}`?", f"Rename it to `{near}`."
    elif "InstanceType" in known:
        fix = "Remove it: `node_config` takes the arguments of EC2's RunInstances, and `SubnetIds`."
    else:
        fix = "Remove it, or check its indentation. `muster schema` lists every key."
    if closed and near and near not in siblings and not home:
        findings.spoil((*place.path[:-1], near))
    (findings.error if closed else findings.warn)(place, "unknown_key", message, fix)


def _home(key: str, schema: Schema, root: Schema) -> str | None:
    homes = [words for name, words in _SECTIONS.items() if key in root["$defs"][name]["properties"]]
    in_node_config = "InstanceType" in schema["properties"]
    if schema is not root and key in root["properties"] and not (in_node_config and homes):
        return "at the top level"
    return homes[0] if homes else None
