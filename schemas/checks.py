"""Checks across keys, and warnings for files that are valid and surely wrong."""

from __future__ import annotations

import ipaddress
import os
import re

from muster.schemas.build import local_path, zones_of
from muster.schemas.defaults import worker_hosts
from muster.schemas.findings import Document, Findings, KeyPath, quote
from muster.schemas.identity import REGION, check_identity
from muster.schemas.node_checks import check_ec2_arguments
from muster.schemas.placeholders import check_placeholders, is_unfilled, refuse, texts
from muster.schemas.size_checks import check_node_types
from muster.schemas.tidying import node_types

_CONTAINER_NAME = re.compile(r"[a-zA-Z0-9][\w.-]*", re.ASCII)
_HOST = re.compile(r"[\w:][\w.:%-]*", re.ASCII)


def check_document(given: Document, document: Document, findings: Findings) -> None:
    """`given` is what the file says, and `document` the same with defaults."""
    check_identity(document, findings)
    check_placeholders(given, findings)
    check_node_types(given, document, findings)
    _check_docker(document, findings)
    _check_auth(document["auth"], findings)
    _check_local_files(document, findings)
    _check_engine(given, findings)
    kind = document["provider"].get("type")
    if kind == "aws":
        _check_zones(document["provider"], findings)
        _check_cidrs(document["provider"], findings)
        _check_s3_access(document, findings)
        check_ec2_arguments(document, findings)
    elif kind == "local":
        _check_hosts(given, findings)
    if kind in ("local", "embedded"):
        _check_budget(document, findings)


def _check_docker(document: Document, findings: Findings) -> None:
    docker = document.get("docker", {})
    has_image = any(key.endswith("image") for key in docker)
    if not has_image and "container_name" not in docker:
        for path, owner in (((), document), *node_types(document)):
            if owner.get("docker") and not findings.failed("docker", "image"):
                findings.no_effect((*path, "docker"), "the top-level `docker` names no image and no `container_name`")
    elif document["provider"].get("type") == "embedded":
        message = "the `embedded` provider cannot run docker: its nodes are processes on this machine"
        findings.error(("docker",), "unsupported", message, "Remove `docker`, or use the `aws` or `local` provider.")
    elif not findings.failed("docker", "container_name") and not findings.failed("docker", "image"):
        _check_container(document, findings)


def _check_container(document: Document, findings: Findings) -> None:
    docker = document["docker"]
    name = docker.get("container_name")
    if name is None:
        fix = "Add `container_name: ray_container`."
        findings.error(("docker",), "missing_key", "`docker` names an image but no `container_name`", fix)
    elif not _CONTAINER_NAME.fullmatch(name) and not is_unfilled(name):
        message = f"docker does not accept {quote(name)} as a container's name"
        findings.error(("docker", "container_name"), "bad_value", message, "Use letters, digits and `_ . -`.")
    elif len(name) == 1 and not docker.get("use_podman"):
        message = "docker needs a container's name to have at least two characters"
        findings.blocks_launch(("docker", "container_name"), "bad_value", message, "Make it longer.")
    workers = [node_type for _, node_type in node_types(document) if node_type["max_workers"]]
    if document["provider"].get("type") == "local" and document["max_workers"]:
        workers = [{}]
    covered = "worker_image" in docker or all("worker_image" in worker.get("docker", {}) for worker in workers)
    if "image" not in docker and not ("head_image" in docker and covered):
        message = f"`docker` names no image for {'the workers' if 'head_image' in docker else 'the head'}"
        findings.error(("docker",), "missing_key", message, "Add `image`, or both `head_image` and `worker_image`.")


def _check_auth(auth: Document, findings: Findings) -> None:
    if auth["ssh_proxy_use_node_id"] and not auth.get("ssh_proxy_command"):
        message = "`ssh_proxy_use_node_id` needs `ssh_proxy_command`, since only a proxy can reach an instance id"
        findings.error(("auth", "ssh_proxy_use_node_id"), "missing_key", message, "Add `ssh_proxy_command`.")
    if re.search(r"\s|^-", auth["ssh_user"]) and not is_unfilled(auth["ssh_user"]):
        message = f"{quote(auth['ssh_user'])} is not a user name"
        findings.error(("auth", "ssh_user"), "bad_value", message, "Name the image's user, such as `ubuntu`.")


def _check_local_files(document: Document, findings: Findings) -> None:
    def is_missing(path: KeyPath, written: str) -> bool:
        return not is_unfilled(written) and not findings.failed(*path) and not os.path.exists(local_path(written))

    fix = "Create it, or correct the path. A relative path starts at the current directory."
    for remote, source in document["file_mounts"].items():
        if not remote.strip():
            findings.error(("file_mounts", remote), "bad_value", "a mount has no remote path", "Write `REMOTE: LOCAL`.")
        elif is_missing(("file_mounts", remote), source):
            message = f"the mount source {quote(source)} does not exist"
            findings.blocks_launch(("file_mounts", remote), "missing_file", message, fix)
    key = ("auth", "ssh_private_key")
    if "PRIVATE KEY-----" in (written := document["auth"].get("ssh_private_key", "")):
        message = "`ssh_private_key` must be the path of a key, not the key itself"
        findings.error(("auth",), "bad_value", message, "Save the key in a file of mode 600, and name that file.")
    elif written and is_missing(key, written):
        findings.blocks_launch(key, "missing_file", f"the key {quote(written)} does not exist", fix)
    for path, written in texts(document):
        if path[-2:-1] == ("watch",) and is_missing(path, written):
            findings.warn(path, "missing_file", f"the watched path {quote(written)} does not exist", fix)


def _check_engine(given: Document, findings: Findings) -> None:
    if given.get("engine") == "none":
        for key in ("auth_mode", "target_utilization_fraction"):
            if key in given and given[key] != "token":
                findings.no_effect((key,), "the engine is `none`")
        return
    for key in ("head_start_ray_commands", "worker_start_ray_commands"):
        needed = key.startswith("head") or given.get("max_workers") != 0
        if needed and given.get(key) == [] and not findings.failed(key, 0):
            fix = "Remove the key to get the default commands, or set `engine: none` for plain machines."
            findings.warn((key,), "no_start_commands", f"`{key}` is empty, so nothing starts Ray there", fix)


def _check_zones(provider: Document, findings: Findings) -> None:
    region, path = provider.get("region", ""), ("provider", "availability_zone")
    if not REGION.fullmatch(region) or is_unfilled(provider.get("availability_zone", "")):
        return
    for zone in zones_of(provider):
        if not re.fullmatch(rf"{region}([a-z]|-[a-z0-9-]+)", zone):
            message = f"{quote(zone)} is not a zone of the region `{region}`"
            fix = f"Name zones such as `{region}a`, or remove the key for any zone."
            refuse(path, zone, "bad_zone", message, fix, findings)


def _check_cidrs(provider: Document, findings: Findings) -> None:
    for index, cidr in enumerate(provider["ssh_cidrs"]):
        try:
            meant = str(ipaddress.ip_network(cidr, strict=False))
        except ValueError:
            meant = "203.0.113.0/24"
        if meant != cidr.lower() and not is_unfilled(cidr):
            message = f"{quote(cidr)} is not an address range in CIDR form"
            findings.error(("provider", "ssh_cidrs", index), "bad_value", message, f"Write it like `{meant}`.")


def _check_s3_access(document: Document, findings: Findings) -> None:
    types = document["available_node_types"]
    head = types.get(document.get("head_node_type"), {})

    def lacks_access(role: str, owners: list[Document]) -> bool:
        own_profile = ({"IamInstanceProfile", "LaunchTemplate"} & o.get("node_config", {}).keys() for o in owners)
        return not document["provider"].get(f"{role}_policies") and not all(own_profile)

    workers = [node_type for node_type in types.values() if node_type["max_workers"] and document["max_workers"]]
    for path, text in texts(document):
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
            findings.warn(path, "s3_access", message, fix)


def _check_hosts(given: Document, findings: Findings) -> None:
    provider = given["provider"]
    if "coordinator_address" in provider:
        message = "`coordinator_address` is not supported; list `head_ip` and `worker_ips`"
        fix = "Replace it with `head_ip: HOST` and `worker_ips: [HOST, ...]`."
        findings.error(("provider", "coordinator_address"), "unsupported", message, fix)
        return
    if not provider.get("head_ip") and not findings.failed("provider", "head_ip"):
        fix = "Add the head's address or host name."
        findings.error(("provider", "head_ip"), "missing_key", "`provider.head_ip` is missing", fix)
    for path, host in texts(provider, ("provider",)):
        if str(path[1]).endswith(("_ip", "_ips")) and host and not _HOST.fullmatch(host) and not is_unfilled(host):
            message = f"{quote(host)} is not an address or a host name"
            findings.error(path, "bad_value", message, "Give one host in each item, with no user name.")
    hosts = len(worker_hosts(provider))
    if hosts < len(provider.get("worker_ips", ())):
        message = "`worker_ips` repeats a host, or lists the head; each machine is used once"
        findings.warn(("provider", "worker_ips"), "repeated_host", message, "List each worker once.")
    for key in ("min_workers", "max_workers"):
        if given.get(key, 0) > hosts:
            message = f"`{key}` is {given[key]}, but `worker_ips` lists only {hosts}"
            findings.warn((key,), "max_cut_off", message, "List more hosts, or remove the key to use them all.")


def _check_budget(document: Document, findings: Findings) -> None:
    priced = [node_type.get("price_per_hour") is not None for _, node_type in node_types(document)]
    if "max_cost_usd" in document["limits"] and not (priced and all(priced)):
        message = f"`max_cost_usd` needs prices, and the `{document['provider']['type']}` provider has none"
        fix = "Use `max_hours`" + (", or give every node type a `price_per_hour`." if priced else ".")
        findings.error(("limits", "max_cost_usd"), "no_prices", message, fix)
