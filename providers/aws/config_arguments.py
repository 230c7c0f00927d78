"""Checks the arguments that a file passes on to EC2: each `node_config`, and the inbound rules."""

from __future__ import annotations

import re

from muster.constants import AWS_MAX_USER_DATA, MAX_USER_TAGS
from muster.providers.aws.config_forms import is_spot, zones_of
from muster.providers.aws.names import MAX_TAG_KEY_CHARS, MAX_TAG_VALUE_CHARS
from muster.schemas.defaults import node_types
from muster.schemas.placeholders import is_unfilled, report_malformed
from muster.schemas.problems import Document, KeyPath, ProblemList, quote

_INSTANCE_TYPE = re.compile(r"[a-z][a-z0-9-]*\.[a-z0-9-]+")
_TAGGABLE = ("instance", "volume", "network-interface", "spot-instances-request", "secondary-interface", "elastic-gpu")


def check_ec2_arguments(document: Document, problems: ProblemList) -> None:
    for path, node_type in node_types(document):
        config, inside = node_type.get("node_config", {}), (*path, "node_config")
        if problems.failed(*inside):
            continue
        _check_instance_types(path, node_type, problems)
        _check_market(path, node_type, problems)
        _check_tags(inside, config, problems)
        _check_volumes(inside, config, problems)
        _check_network(inside, config, zones_of(document["provider"]), problems)
        if len(config.get("UserData", "").encode()) > AWS_MAX_USER_DATA:
            message = f"`UserData` is over EC2's limit of {AWS_MAX_USER_DATA // 1024} KB"
            problems.error((*inside, "UserData"), "bad_value", message, "Move the script into `setup_commands`.")
    for index, rule in enumerate(document["provider"].get("security_group", {}).get("IpPermissions", ())):
        path = ("provider", "security_group", "IpPermissions", index, "IpProtocol")
        if "IpProtocol" not in rule and not problems.failed(*path):
            problems.error(path, "missing_key", "this rule has no `IpProtocol`", "Add `IpProtocol: tcp`.")


def _check_instance_types(path: KeyPath, node_type: Document, problems: ProblemList) -> None:
    config, own = node_type.get("node_config", {}), (*path, "node_config", "InstanceType")
    named: dict[KeyPath, str] = {
        (*path, "instance_types", index): name for index, name in enumerate(node_type.get("instance_types", ()))
    }
    if "InstanceType" in config:
        named[own] = config["InstanceType"]
    if "requirements" in node_type or problems.failed(*path, "requirements"):
        _check_requirements((*path, "requirements"), node_type.get("requirements", {}), bool(named), problems)
    elif not {"InstanceType", "LaunchTemplate"} & config.keys() and not problems.failed(*own):
        fix = "Add `InstanceType` to its `node_config`, such as `m5.large`, or give the type `requirements`."
        problems.error(own, "missing_key", f"the node type {quote(path[-1])} has no `InstanceType`", fix)
    for where, name in named.items():
        if not _INSTANCE_TYPE.fullmatch(name) and not problems.failed(*where):
            message = f"{quote(name)} is not an instance type"
            report_malformed(where, name, "bad_value", message, "Write it like `m5.large`.", problems)


def _check_requirements(path: KeyPath, wanted: Document, names_types: bool, problems: ProblemList) -> None:
    if names_types:
        message = "`requirements` takes the place of `InstanceType` and `instance_types`, and this node type has both"
        problems.error(path, "bad_value", message, "Remove one. `requirements.families` narrows the choice.")
    if wanted.get("gpus") == 0 and "gpu_name" in wanted:
        problems.error((*path, "gpus"), "bad_value", "`gpu_name` names a GPU, but `gpus` is 0", "Remove one of them.")


def _check_market(path: KeyPath, node_type: Document, problems: ProblemList) -> None:
    market = (*path, "node_config", "InstanceMarketOptions")
    spot = node_type.get("node_config", {}).get("InstanceMarketOptions", {}).get("SpotOptions", {})
    options = (*market, "SpotOptions")
    if spot.get("SpotInstanceType") == "persistent":
        message = "a `persistent` spot request launches a replacement for each node that is ended, even after `down`"
        fix = "Remove `SpotInstanceType`: Muster replaces reclaimed workers itself."
        problems.error((*options, "SpotInstanceType"), "persistent_spot", message, fix)
    elif spot.get("InstanceInterruptionBehavior") in ("stop", "hibernate") or "ValidUntil" in spot:
        key = "ValidUntil" if "ValidUntil" in spot else "InstanceInterruptionBehavior"
        message = f"this `{key}` needs a persistent spot request, which would outlive the cluster"
        problems.error((*options, key), "persistent_spot", message, "Remove it.")
    price = spot.get("MaxPrice", "1")
    if not re.fullmatch(r"\d+\.?\d*|\.\d+", price) and not is_unfilled(price):
        fix = "Give US dollars per hour, as in `0.50`, or remove it to pay at most the on-demand price."
        problems.blocks_launch((*options, "MaxPrice"), "bad_value", f"{quote(price)} is not a price", fix)
    if not is_spot(node_type) and not problems.failed(*market, "MarketType"):
        if spot:
            message = "`SpotOptions` is given without `MarketType: spot`"
            problems.blocks_launch(options, "missing_key", message, "Add `MarketType: spot` beside it, or remove it.")
        if node_type.get("spot_fallback") == "on-demand" and "LaunchTemplate" not in node_type.get("node_config", {}):
            problems.no_effect((*path, "spot_fallback"), "this type is not spot")


def _check_tags(path: KeyPath, config: Document, problems: ProblemList) -> None:
    for index, group in enumerate(config.get("TagSpecifications", ())):
        here = (*path, "TagSpecifications", index)
        if group.get("ResourceType") not in _TAGGABLE and not problems.failed(*here, "ResourceType"):
            fix = "Set `ResourceType` to `instance`, `volume`, `network-interface` or `spot-instances-request`."
            problems.error((*here, "ResourceType"), "bad_tag", "a launch cannot tag this kind of resource", fix)
        if len(group.get("Tags", ())) > MAX_USER_TAGS:
            message = f"more than {MAX_USER_TAGS} tags: EC2 allows 50, and Muster needs the rest"
            problems.error((*here, "Tags"), "bad_tag", message, "Remove some.")
        for number, tag in enumerate(group.get("Tags", ())):
            _check_tag((*here, "Tags", number), tag, problems)


def _check_tag(path: KeyPath, tag: Document, problems: ProblemList) -> None:
    key = str(tag.get("Key", ""))
    if key.lower().startswith(("muster:", "aws:")):
        message = f"the tag {quote(key)} is reserved: `muster:` and `aws:` tags cannot be set"
        problems.error((*path, "Key"), "reserved_tag", message, "Give the tag another key.")
    elif not 0 < len(key) <= MAX_TAG_KEY_CHARS and not problems.failed(*path, "Key"):
        message = f"a tag needs a `Key` of 1 to {MAX_TAG_KEY_CHARS} characters"
        problems.error((*path, "Key"), "bad_tag", message, "Write it as `{Key: team, Value: research}`.")
    if len(tag.get("Value", "")) > MAX_TAG_VALUE_CHARS:
        message = f"a tag's `Value` can have at most {MAX_TAG_VALUE_CHARS} characters"
        problems.error((*path, "Value"), "bad_tag", message, "Shorten it.")


def _check_volumes(path: KeyPath, config: Document, problems: ProblemList) -> None:
    devices = set()
    for index, mapping in enumerate(config.get("BlockDeviceMappings", ())):
        here, ebs = (*path, "BlockDeviceMappings", index), mapping.get("Ebs", {})
        device, kind = mapping.get("DeviceName"), ebs.get("VolumeType", "")
        if (not device or device in devices) and not problems.failed(*here, "DeviceName"):
            fix = "Name the device. To size the root volume, whatever its name, use the node type's `disk_gb`."
            problems.error((*here, "DeviceName"), "bad_volume", "each mapping needs a `DeviceName` of its own", fix)
        devices.add(device)
        if ebs.get("VolumeSize", 1) < 1:
            problems.error((*here, "Ebs", "VolumeSize"), "bad_volume", "`VolumeSize` must be at least 1", "Give GiB.")
        if kind in ("io1", "io2") and "Iops" not in ebs and not problems.failed(*here, "Ebs", "Iops"):
            problems.error((*here, "Ebs"), "bad_volume", f"an `{kind}` volume needs `Iops`", "Add it, or use `gp3`.")
        if "Throughput" in ebs and kind and not kind.startswith("gp3") and not is_unfilled(kind):
            message = f"`Throughput` is for `gp3` volumes, not {quote(kind)}"
            problems.blocks_launch((*here, "Ebs", "Throughput"), "bad_volume", message, "Remove it, or use `gp3`.")


def _check_network(path: KeyPath, config: Document, zones: tuple[str, ...], problems: ProblemList) -> None:
    cards = config.get("NetworkInterfaces", ())
    for index, card in enumerate(cards):
        if len(cards) > 1 and card.get("AssociatePublicIpAddress"):
            where = (*path, "NetworkInterfaces", index, "AssociatePublicIpAddress")
            message = "EC2 gives no public address to an instance with several interfaces"
            problems.blocks_launch(where, "bad_network", message, "Remove it, and set `provider.use_internal_ips`.")
    if cards and "SecurityGroups" in config:
        message = "EC2 refuses `SecurityGroups` beside `NetworkInterfaces`"
        fix = "Put the groups' ids in each interface's `Groups`."
        problems.blocks_launch((*path, "SecurityGroups"), "bad_network", message, fix)
    zone = config.get("Placement", {}).get("AvailabilityZone")
    if zone and zones and zone not in zones and not is_unfilled(zone):
        message = f"{quote(zone)} is not among the zones of `provider.availability_zone`"
        problems.warn((*path, "Placement", "AvailabilityZone"), "bad_zone", message, "Make the two agree.")
