"""Rewrites the forms of older Ray releases into today's keys."""

from __future__ import annotations

import copy
import re

from muster.schemas.defaults import AWS_HEAD, AWS_WORKER, infer_head_type
from muster.schemas.findings import Document, Findings, quote

LEGACY_HEAD = "ray-legacy-head-node-type"
LEGACY_WORKER = "ray-legacy-worker-node-type"

_UPGRADE = "`muster validate --upgrade` prints this file in today's form."
_STARTS_RAY = re.compile(r"\bray (start|stop)\b")


def upgrade(document: Document, findings: Findings) -> None:
    _convert_init_commands(document, findings)
    _drop_empty_docker(document, findings)
    _convert_node_blocks(document, findings)
    _put_default_worker_first(document, findings)
    if document.pop("autoscaling_mode", None):
        meaning = "it has no effect, as only `upscaling_speed` limits how fast the cluster grows"
        _note("autoscaling_mode", meaning, findings)


def _note(key: str, meaning: str, findings: Findings) -> None:
    findings.warn((key,), "legacy", f"`{key}` is an old key: {meaning}", _UPGRADE)


def _convert_init_commands(document: Document, findings: Findings) -> None:
    for role in ("", "head_", "worker_"):
        old, setup, start = f"{role}init_commands", f"{role}setup_commands", f"{role}start_ray_commands"
        if old not in document:
            continue
        steps = document.pop(old)
        # One list once did both jobs. Setup runs only once, so what starts Ray has to leave it.
        starts = [index for index, step in enumerate(steps) if _STARTS_RAY.search(str(step))]
        split = starts[0] if role and starts and start not in document else len(steps)
        _note(old, f"it is read as `{setup}`" + (f" and `{start}`" if steps[split:] else ""), findings)
        for index in range(len(steps)):
            new = (setup, len(document.get(setup, [])) + index) if index < split else (start, index - split)
            findings.moved((old, index), new)
        document[setup] = [*document.get(setup, []), *steps[:split]]
        if steps[split:]:
            document[start] = steps[split:]


def _drop_empty_docker(document: Document, findings: Findings) -> None:
    """Ray's old templates turned docker off with `image: ""`."""
    for owner in (document, *document.get("available_node_types", {}).values()):
        given = owner.get("docker", {})
        kept = {key: value for key, value in given.items() if value != ""}
        has_image = any(key.endswith("image") for key in kept)
        if owner is document and given.get("image") == "" and not has_image:
            if "container_name" in kept:
                findings.no_effect(("docker",), "its `image` is empty", "Name an image, or remove the section.")
            kept = {}
        if kept:
            owner["docker"] = kept
        else:
            owner.pop("docker", None)


def _convert_node_blocks(document: Document, findings: Findings) -> None:
    blocks: Document = {key: document.pop(key) for key in ("head_node", "worker_nodes") if key in document}
    on_aws = document.get("provider", {}).get("type") == "aws"
    for key, block in blocks.items():
        meaning = "it is read as `node_config`" if block else "it is empty, and has no effect"
        _note(key, meaning if on_aws else "it has no effect with this provider", findings)
    if not on_aws or not any(blocks.values()):
        return
    if not document.get("available_node_types"):
        _add_legacy_types(document, blocks, findings)
    head = document.get("head_node_type") or infer_head_type(document["available_node_types"])
    for name, node_type in document["available_node_types"].items():
        source = "head_node" if name == head else "worker_nodes"
        own = node_type.setdefault("node_config", {})
        for key, value in blocks.get(source, {}).items():
            if key not in own:
                own[key] = copy.deepcopy(value)
                findings.moved((source, key), ("available_node_types", name, "node_config", key))


def _add_legacy_types(document: Document, blocks: Document, findings: Findings) -> None:
    types: Document = {}
    for name, key, default in ((LEGACY_HEAD, "head_node", AWS_HEAD), (LEGACY_WORKER, "worker_nodes", AWS_WORKER)):
        block = blocks.get(key)
        if block and "LaunchTemplate" not in block:
            block.setdefault("InstanceType", default["InstanceType"])
        types[name] = {"node_config": {} if block else copy.deepcopy(default)}
        findings.moved((key,), ("available_node_types", name, "node_config"))
    if "min_workers" in document:
        types[LEGACY_WORKER]["min_workers"] = document["min_workers"]
        findings.moved(("min_workers",), ("available_node_types", LEGACY_WORKER, "min_workers"))
    if document.get("head_node_type", LEGACY_HEAD) != LEGACY_HEAD:
        findings.no_effect(("head_node_type",), "the file has no `available_node_types`")
    document.update(available_node_types=types, head_node_type=LEGACY_HEAD)


def _put_default_worker_first(document: Document, findings: Findings) -> None:
    key = "worker_default_node_type"
    if (name := document.pop(key, None)) is None:
        return
    types = document.get("available_node_types", {})
    if name in types:
        _note(key, f"it puts {quote(name)} first among the node types", findings)
        document["available_node_types"] = {name: types[name], **types}
    elif not findings.failed("available_node_types"):
        message = f"`{key}` names {quote(name)}, which is not in `available_node_types`"
        findings.error((key,), "unknown_node_type", message, "Name one of the node types, or remove the key.")
