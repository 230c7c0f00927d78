"""Removes keys that have no effect, with a warning for each, and gives `node_config` the one form that EC2 takes."""

from __future__ import annotations

from collections.abc import Iterator

from muster.schemas.defaults import DEFAULT_HEAD_TYPE, infer_head_type
from muster.schemas.findings import Document, Findings, KeyPath, quote

_IGNORED = {
    "metadata": ("nothing reads it", "Remove it, or turn it into a comment."),
    "no_restart": ("it is internal to Ray", "Remove it, and use `muster up --no-restart`."),
}
_IGNORED_IN_PROVIDER = {
    "cloudwatch": ("Muster does not set up CloudWatch", "Remove it, and install the agent in `setup_commands`."),
    "disable_node_updaters": ("Muster always sets up its nodes", "Remove it. To run nothing, empty the command lists."),
    "module": ("Muster loads no external providers", "Remove it."),
}
_IGNORED_IN_AUTH = {"ssh_public_key": ("the public key is derived from the private one", "Remove it.")}
_ANY_PROVIDER = {"type", "disable_launch_config_check", "use_internal_ips", "coordinator_address"}
_LOCAL_ONLY = {"head_ip", "external_head_ip", "worker_ips"}
_AWS_ONLY_IN_TYPE = ("node_config", "instance_types", "spot_fallback", "disk_gb")
_SET_BY_EACH_LAUNCH = ("MinCount", "MaxCount", "ClientToken", "DryRun")


def node_types(document: Document) -> Iterator[tuple[KeyPath, Document]]:
    for name, node_type in document.get("available_node_types", {}).items():
        yield ("available_node_types", name), node_type


def is_spot(node_type: Document) -> bool:
    return bool(node_type.get("node_config", {}).get("InstanceMarketOptions", {}).get("MarketType") == "spot")


def tidy(document: Document, findings: Findings) -> None:
    provider = document.get("provider", {})
    _drop_ignored(document, (), _IGNORED, findings)
    _drop_ignored(provider, ("provider",), _IGNORED_IN_PROVIDER, findings)
    _drop_ignored(document.get("auth", {}), ("auth",), _IGNORED_IN_AUTH, findings)
    if provider.get("type") in ("aws", "local", "embedded"):
        _drop_other_providers_keys(document, provider["type"], findings)
    for path, node_type in node_types(document):
        if "node_config" in node_type:
            _tidy_node_config(node_type, (*path, "node_config"), findings)
    _name_head_type(document, findings)


def _drop_ignored(section: Document, path: KeyPath, ignored: dict[str, tuple[str, str]], findings: Findings) -> None:
    for key in [key for key in section if key in ignored]:
        del section[key]
        findings.no_effect((*path, key), *ignored[key])


def _drop_other_providers_keys(document: Document, kind: str, findings: Findings) -> None:
    def drop(section: Document, path: KeyPath, key: str) -> None:
        if section.pop(key, None):
            findings.no_effect((*path, key), f"the provider is `{kind}`")

    for key in [key for key in document["provider"] if key not in _ANY_PROVIDER]:
        if kind != ("local" if key in _LOCAL_ONLY else "aws"):
            drop(document["provider"], ("provider",), key)
    if kind != "aws":
        drop(document, (), "use_baked_image")
        if kind == "embedded":
            drop(document, (), "auth")
        for path, node_type in node_types(document):
            for key in _AWS_ONLY_IN_TYPE:
                drop(node_type, path, key)


def _name_head_type(document: Document, findings: Findings) -> None:
    types = document.get("available_node_types")
    if types and "head_node_type" not in document and (head := infer_head_type(types)):
        document["head_node_type"] = head
        if len(types) > 1 and head != DEFAULT_HEAD_TYPE and not findings.failed("head_node_type"):
            message = f"`head_node_type` is missing, so {quote(head)} is taken for the head, by its name"
            findings.warn(("available_node_types", head), "head_inferred", message, "Add `head_node_type`.")


def _tidy_node_config(node_type: Document, path: KeyPath, findings: Findings) -> None:
    config = node_type["node_config"]
    for key in _SET_BY_EACH_LAUNCH:
        if config.pop(key, None) is not None:
            findings.no_effect((*path, key), "each launch sets it")
    if is_spot(node_type) and config.get("InstanceInitiatedShutdownBehavior") == "stop":
        del config["InstanceInitiatedShutdownBehavior"]
        findings.no_effect((*path, "InstanceInitiatedShutdownBehavior"), "a spot node cannot be stopped")
    for key in [key for key, value in config.items() if value in ("", [], {})]:
        del config[key]
    if "SubnetId" in config:
        if "SubnetIds" not in config:
            findings.moved((*path, "SubnetId"), (*path, "SubnetIds"))
        subnet = config.pop("SubnetId")
        if subnet not in config.setdefault("SubnetIds", []):
            config["SubnetIds"].append(subnet)
    if node_type.get("instance_types") and not {"InstanceType", "LaunchTemplate"} & config.keys():
        config["InstanceType"] = node_type["instance_types"][0]
    if "NetworkInterfaces" in config:
        _move_into_interfaces(config, path, findings)


def _move_into_interfaces(config: Document, path: KeyPath, findings: Findings) -> None:
    """EC2 refuses a subnet or a group beside interfaces."""
    for outer, inner in (("SubnetIds", "SubnetId"), ("SecurityGroupIds", "Groups")):
        if not (values := config.pop(outer, None)):
            continue
        lacking = [card for card in config["NetworkInterfaces"] if not {inner, "NetworkInterfaceId"} & card.keys()]
        for card in lacking:
            card[inner] = values[0] if inner == "SubnetId" else list(values)
        moved = "its first subnet" if inner == "SubnetId" and len(values) > 1 else "it"
        outcome = f"{moved} goes into each interface that has no `{inner}`" if lacking else "it has no effect"
        message = f"EC2 refuses `{outer}` beside `NetworkInterfaces`, so {outcome}"
        findings.warn((*path, outer), "beside_interfaces", message, f"Give each interface its own `{inner}` instead.")
