"""Rewrites `node_config`, and its forms in older Ray releases, into the one form that EC2 takes."""

from __future__ import annotations

import copy
import re

from muster.schemas.defaults import infer_head_type
from muster.schemas.legacy import NODE_BLOCKS, note_old_key
from muster.schemas.placeholders import is_unfilled
from muster.schemas.problems import Document, KeyPath, ProblemList, quote

DEFAULT_HEAD = {"InstanceType": "m5.large"}
DEFAULT_WORKER = {"InstanceType": "m5.large", "InstanceMarketOptions": {"MarketType": "spot"}}
LEGACY_HEAD = "ray-legacy-head-node-type"
LEGACY_WORKER = "ray-legacy-worker-node-type"

REGION = re.compile(r"[a-z]{2,4}(-[a-z]+){1,2}-\d{1,2}", re.ASCII)

_SET_BY_EACH_LAUNCH = ("MinCount", "MaxCount", "ClientToken", "DryRun")


def is_spot(node_type: Document) -> bool:
    return bool(node_type.get("node_config", {}).get("InstanceMarketOptions", {}).get("MarketType") == "spot")


def zones_of(provider: Document) -> tuple[str, ...]:
    return tuple(dict.fromkeys(provider.get("availability_zone", "").replace(",", " ").split()))


def is_zone_of(region: str, zone: str) -> bool:
    return re.fullmatch(rf"{re.escape(region)}([a-z]|-[a-z0-9-]+)", zone) is not None


def skip_bad_zones(provider: Document, problems: ProblemList) -> None:
    """Drop the zones that are not the region's, as Ray does, if a good one is left."""
    region, zones = provider.get("region", ""), zones_of(provider)
    good = [zone for zone in zones if is_zone_of(region, zone)]
    if not good or len(good) == len(zones) or is_unfilled(provider["availability_zone"]):
        return
    for zone in zones:
        if zone not in good:
            message = f"{quote(zone)} is not a zone of the region {quote(region)}, so it is skipped"
            fix = f"Write it like {quote(good[0])}, or remove it."
            problems.warn(("provider", "availability_zone"), "bad_zone", message, fix)
    provider["availability_zone"] = ",".join(good)


def normalize_node_config(node_type: Document, path: KeyPath, problems: ProblemList) -> None:
    config = node_type["node_config"]
    for key in _SET_BY_EACH_LAUNCH:
        if config.pop(key, None) is not None:
            problems.no_effect((*path, key), "each launch sets it")
    if is_spot(node_type) and config.get("InstanceInitiatedShutdownBehavior") == "stop":
        del config["InstanceInitiatedShutdownBehavior"]
        problems.no_effect((*path, "InstanceInitiatedShutdownBehavior"), "a spot node cannot be stopped")
    for key in [key for key, value in config.items() if value in ("", [], {})]:
        del config[key]
    if "SubnetId" in config:
        if "SubnetIds" not in config:
            problems.moved((*path, "SubnetId"), (*path, "SubnetIds"))
        subnet = config.pop("SubnetId")
        if subnet not in config.setdefault("SubnetIds", []):
            config["SubnetIds"].append(subnet)
    if node_type.get("instance_types") and not {"InstanceType", "LaunchTemplate"} & config.keys():
        config["InstanceType"] = node_type["instance_types"][0]
    if "NetworkInterfaces" in config:
        _move_into_interfaces(config, path, problems)


def _move_into_interfaces(config: Document, path: KeyPath, problems: ProblemList) -> None:
    """Move the subnet and the groups into the interfaces, since EC2 refuses them beside interfaces."""
    for outer, inner in (("SubnetIds", "SubnetId"), ("SecurityGroupIds", "Groups")):
        if not (values := config.pop(outer, None)):
            continue
        lacking = [card for card in config["NetworkInterfaces"] if not {inner, "NetworkInterfaceId"} & card.keys()]
        for card in lacking:
            card[inner] = values[0] if inner == "SubnetId" else list(values)
        moved = "its first subnet" if inner == "SubnetId" and len(values) > 1 else "it"
        outcome = f"{moved} goes into each interface that has no `{inner}`" if lacking else "it has no effect"
        message = f"EC2 refuses `{outer}` beside `NetworkInterfaces`, so {outcome}"
        problems.warn((*path, outer), "beside_interfaces", message, f"Give each interface its own `{inner}` instead.")


def convert_node_blocks(document: Document, problems: ProblemList) -> None:
    """Turn the old `head_node` and `worker_nodes` into node types, or into defaults for the types of the file."""
    blocks: Document = {key: document.pop(key) for key in NODE_BLOCKS if key in document}
    for key, block in blocks.items():
        meaning = "it is read as `node_config`" if block else "it is empty, and has no effect"
        note_old_key(key, meaning, problems)
    if not any(blocks.values()):
        return
    if not document.get("available_node_types"):
        _add_legacy_types(document, blocks, problems)
    head = document.get("head_node_type") or infer_head_type(document["available_node_types"])
    for name, node_type in document["available_node_types"].items():
        source = "head_node" if name == head else "worker_nodes"
        own = node_type.setdefault("node_config", {})
        for key, value in blocks.get(source, {}).items():
            if key not in own:
                own[key] = copy.deepcopy(value)
                problems.moved((source, key), ("available_node_types", name, "node_config", key))


def _add_legacy_types(document: Document, blocks: Document, problems: ProblemList) -> None:
    types: Document = {}
    for name, key, default in (
        (LEGACY_HEAD, "head_node", DEFAULT_HEAD),
        (LEGACY_WORKER, "worker_nodes", DEFAULT_WORKER),
    ):
        block = blocks.get(key)
        if block and "LaunchTemplate" not in block:
            block.setdefault("InstanceType", default["InstanceType"])
        types[name] = {"node_config": {} if block else copy.deepcopy(default)}
        problems.moved((key,), ("available_node_types", name, "node_config"))
    if "min_workers" in document:
        types[LEGACY_WORKER]["min_workers"] = document["min_workers"]
        problems.moved(("min_workers",), ("available_node_types", LEGACY_WORKER, "min_workers"))
    if document.get("head_node_type", LEGACY_HEAD) != LEGACY_HEAD:
        problems.no_effect(("head_node_type",), "the file has no `available_node_types`")
    document.update(available_node_types=types, head_node_type=LEGACY_HEAD)
