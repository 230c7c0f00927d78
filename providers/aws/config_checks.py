"""Checks a file's provider settings for what AWS would refuse, or would bill in a way that nobody meant."""

from __future__ import annotations

import ipaddress
import re

from muster.constants import MAX_USER_TAGS
from muster.providers.aws.config_forms import REGION, is_spot, is_zone_of, zones_of
from muster.providers.aws.names import MAX_TAG_KEY_CHARS, MAX_TAG_VALUE_CHARS
from muster.schemas.config import VolumeMount
from muster.schemas.defaults import node_types
from muster.schemas.placeholders import is_unfilled, report_malformed, strings
from muster.schemas.problems import Document, ProblemList, quote

_RAY_PROFILES = ("ray-autoscaler-v1", "ray-autoscaler-cloudwatch-v1")


def check_spot_head(document: Document, problems: ProblemList) -> None:
    name = document.get("head_node_type", "")
    if is_spot(document["available_node_types"].get(name, {})) and not problems.failed("available_node_types"):
        path = ("available_node_types", name, "node_config", "InstanceMarketOptions")
        message = "the head is a spot instance: when EC2 takes it back, the whole cluster and its work are lost"
        problems.warn(path, "spot_head", message, "Remove `InstanceMarketOptions` from the head's node type.")


def check_zones(provider: Document, problems: ProblemList) -> None:
    region, path = provider.get("region", ""), ("provider", "availability_zone")
    if not REGION.fullmatch(region) or is_unfilled(provider.get("availability_zone", "")):
        return
    for zone in zones_of(provider):
        if not is_zone_of(region, zone):
            message = f"{quote(zone)} is not a zone of the region `{region}`"
            fix = f"Name zones such as `{region}a`, or remove the key for any zone."
            report_malformed(path, zone, "bad_zone", message, fix, problems)


def check_cidrs(provider: Document, problems: ProblemList) -> None:
    for index, cidr in enumerate(provider["ssh_cidrs"]):
        try:
            meant = str(ipaddress.ip_network(cidr, strict=False))
        except ValueError:
            meant = "203.0.113.0/24"
        if meant != cidr.lower() and not is_unfilled(cidr):
            message = f"{quote(cidr)} is not an address range in CIDR form"
            problems.error(("provider", "ssh_cidrs", index), "bad_value", message, f"Write it like `{meant}`.")


def check_access(given: Document, document: Document, problems: ProblemList) -> None:
    if document["provider"]["connect"] == "ssm" and document["auth"].get("ssh_proxy_command"):
        message = "`ssh_proxy_command` and `provider.connect: ssm` are two ways to reach the head"
        problems.error(("auth", "ssh_proxy_command"), "bad_value", message, "Remove one of them.")
    if (key := given.get("auth", {}).get("ssh_private_key")) and "ssh_private_key" not in document["auth"]:
        message = f"the key {quote(key)} does not exist, so with `team_access` Muster uses one of its own"
        problems.warn(("auth", "ssh_private_key"), "missing_file", message, "Remove `ssh_private_key`, or correct it.")


def check_provider_tags(document: Document, problems: ProblemList) -> None:
    """Check `provider.tags` against IAM's rules too, which are stricter than EC2's."""
    tags, path = document["provider"].get("tags", {}), ("provider", "tags")
    seen: set[str] = set()
    for key, value in tags.items():
        if key.lower().startswith(("muster:", "aws:")):
            message = f"the tag {quote(key)} is reserved: `muster:` and `aws:` tags cannot be set"
            problems.error((*path, key), "reserved_tag", message, "Give the tag another key.")
        elif not 0 < len(key) <= MAX_TAG_KEY_CHARS or len(value) > MAX_TAG_VALUE_CHARS:
            message = (
                f"a tag's key has 1 to {MAX_TAG_KEY_CHARS} characters, and its value at most {MAX_TAG_VALUE_CHARS}"
            )
            problems.error((*path, key), "bad_tag", message, "Shorten it.")
        elif (bad := re.search(r"[^\w .:/=+@-]", key + value)) and not is_unfilled(value):
            fix = "Use letters, digits, spaces and `_ . : / = + - @`."
            problems.error((*path, key), "bad_tag", f"IAM takes no {quote(bad[0])} in a tag", fix)
        elif key.lower() in seen:
            message = f"the tag {quote(key)} is given twice, since IAM ignores the case of a key"
            problems.error((*path, key), "bad_tag", message, "Remove one.")
        seen.add(key.lower())
    groups = [
        group for _, kind in node_types(document) for group in kind.get("node_config", {}).get("TagSpecifications", ())
    ]
    own = [{tag.get("Key") for tag in group.get("Tags", ())} for group in groups]
    if tags and any(len(keys | tags.keys()) > MAX_USER_TAGS for keys in (set(), *own)):
        message = f"more than {MAX_USER_TAGS} tags, with those of a node type: EC2 allows 50, and Muster needs the rest"
        problems.error(path, "bad_tag", message, "Remove some.")


def check_s3_access(document: Document, problems: ProblemList) -> None:
    types = document["available_node_types"]
    head = types.get(document.get("head_node_type"), {})

    def lacks_access(role: str, owners: list[Document]) -> bool:
        own_profile = ({"IamInstanceProfile", "LaunchTemplate"} & o.get("node_config", {}).keys() for o in owners)
        return not document["provider"].get(f"{role}_policies") and not all(own_profile)

    workers = [node_type for node_type in types.values() if node_type["max_workers"] and document["max_workers"]]
    for path, text in strings(document):
        in_type = path[0] == "available_node_types"
        key = str(path[2 if in_type else 0])
        if not key.endswith("_commands") or "s3://" not in text or "--no-sign-request" in text:
            continue
        roles = {
            "head": [] if in_type or key.startswith("worker") else [head],
            "worker": [types[path[1]]] if in_type else [] if key.startswith("head") else workers,
        }
        if lacking := [role for role, owners in roles.items() if lacks_access(role, owners)]:
            keys = " and ".join(f"`provider.{role}_policies`" for role in lacking)
            message = (
                "this command names `s3://`, but Muster gives nodes no access to S3 (Ray gives its head all of S3)"
            )
            fix = f"Add a policy to {keys}, such as `arn:aws:iam::aws:policy/AmazonS3ReadOnlyAccess`."
            problems.warn(path, "s3_access", message, fix)


def check_volume_sizes(document: Document, problems: ProblemList) -> None:
    limits_gb = {"gp2": (1, 16384), "st1": (125, 16384), "sc1": (125, 16384)}
    for path, node_type in node_types(document):
        for target, volume in node_type.get("volumes", {}).items():
            if volume.get("type") in limits_gb and not problems.failed(*path, "volumes", target, "size_gb"):
                least, most = limits_gb[volume["type"]]
                if not least <= volume.get("size_gb", VolumeMount.size_gb) <= most:
                    message = f"a volume of type `{volume['type']}` has from {least} to {most} GiB"
                    problems.error((*path, "volumes", target), "bad_value", message, "Set `size_gb`, or use `gp3`.")


def check_ray_profile(document: Document, problems: ProblemList) -> None:
    for path, node_type in node_types(document):
        for key, value in node_type.get("node_config", {}).get("IamInstanceProfile", {}).items():
            if (name := str(value).rpartition("/")[2]) in _RAY_PROFILES:
                message = f"the instance profile `{name}` exists only in an account where `ray up` has made it"
                fix = (
                    "Remove `IamInstanceProfile`, and Muster makes the roles. "
                    "`provider.head_policies` and `provider.worker_policies` give them access to S3."
                )
                problems.warn((*path, "node_config", "IamInstanceProfile", key), "ray_profile", message, fix)
