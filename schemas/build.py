"""Turns a complete document into a ClusterConfig, applying Ray's merge rules."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from muster.schemas.config import (
    Auth,
    ClusterConfig,
    Commands,
    Docker,
    FileRules,
    Limits,
    NodeType,
    ProviderConfig,
    Step,
)
from muster.schemas.defaults import worker_hosts
from muster.schemas.findings import Document

LOCAL_HEAD = "local.cluster.head"
LOCAL_WORKER = "local.cluster.node"

_DOCKER_SWITCHES = (
    "pull_before_run",
    "disable_automatic_runtime_detection",
    "disable_shm_size_detection",
    "use_podman",
)


def local_path(written: str) -> str:
    return os.path.abspath(os.path.expanduser(written))


def zones_of(provider: Document) -> tuple[str, ...]:
    return tuple(dict.fromkeys(provider.get("availability_zone", "").replace(",", " ").split()))


def build(document: Document) -> ClusterConfig:
    local = document["provider"]["type"] == "local"
    types = _local_types(document) if local else document["available_node_types"]
    room = min(document["max_workers"], sum(node_type["max_workers"] for node_type in types.values()))
    return ClusterConfig(
        name=document["cluster_name"],
        provider=_provider(document["provider"]),
        node_types={name: _node_type(name, given, document) for name, given in types.items()},
        head_type=LOCAL_HEAD if local else document.get("head_node_type", ""),
        head_commands=_commands("head", document, {}),
        auth=_auth(document["auth"]),
        engine="none" if document["engine"] == "none" else "ray",
        token_auth=document["auth_mode"] != "disabled",
        min_workers=min(document["min_workers"], room),
        max_workers=document["max_workers"],
        initial_workers=min(document["initial_workers"], room),
        upscaling_speed=document.get("upscaling_speed"),
        target_utilization_fraction=document.get("target_utilization_fraction"),
        files=FileRules(
            mounts={remote: local_path(source) for remote, source in document["file_mounts"].items()},
            synced=tuple(document["cluster_synced_files"]),
            continuous=document["file_mounts_sync_continuously"],
            exclude=tuple(document["rsync_exclude"]),
            filters=tuple(document["rsync_filter"]),
        ),
        limits=Limits(**document["limits"]),
        use_baked_image=document["use_baked_image"],
        replace_outdated_workers=not document["provider"].get("disable_launch_config_check", False),
    )


def _local_types(document: Document) -> Document:
    return {
        LOCAL_HEAD: {"min_workers": 0, "max_workers": 0},
        LOCAL_WORKER: {"min_workers": document["min_workers"], "max_workers": document["max_workers"]},
    }


def _provider(given: Document) -> ProviderConfig:
    group = given.get("security_group", {})
    return ProviderConfig(
        type=given["type"],
        region=given.get("region", ""),
        zones=zones_of(given),
        cache_stopped_nodes=given.get("cache_stopped_nodes", False),
        use_internal_ips=given.get("use_internal_ips", False),
        use_external_head_ip=given.get("use_external_head_ip", False),
        security_group_name=group.get("GroupName") or None,
        ip_permissions=tuple(group.get("IpPermissions", ())),
        key_name=given.get("key_pair", {}).get("key_name") or None,
        aws_credentials=given.get("aws_credentials", {}),
        ssh_cidrs=tuple(given.get("ssh_cidrs", ProviderConfig.ssh_cidrs)),
        head_policies=tuple(given.get("head_policies", ())),
        worker_policies=tuple(given.get("worker_policies", ())),
        head_ip=given.get("head_ip"),
        external_head_ip=given.get("external_head_ip") or None,
        worker_ips=tuple(worker_hosts(given)),
    )


def _auth(given: Document) -> Auth:
    private = given.get("ssh_private_key")
    return Auth(
        ssh_user=given["ssh_user"],
        ssh_private_key=local_path(private) if private else None,
        ssh_proxy_command=given.get("ssh_proxy_command") or None,
        ssh_proxy_use_node_id=given["ssh_proxy_use_node_id"],
    )


def _node_type(name: str, given: Document, document: Document) -> NodeType:
    node_config = given.get("node_config", {})
    others = (other for other in given.get("instance_types", ()) if other != node_config.get("InstanceType"))
    return NodeType(
        name=name,
        node_config=node_config,
        resources=given.get("resources", {}),
        labels=given.get("labels", {}),
        min_workers=given["min_workers"],
        max_workers=given["max_workers"],
        idle_timeout_s=float(given.get("idle_timeout_s", document["idle_timeout_minutes"] * 60)),
        priority=given.get("priority", 0),
        instance_types=tuple(dict.fromkeys(others)),
        spot_fallback=given.get("spot_fallback", "none"),
        price_per_hour=given.get("price_per_hour"),
        disk_gb=given.get("disk_gb"),
        commands=_commands("worker", document, given),
    )


def _commands(role: str, document: Document, node_type: Document) -> Commands:
    setup = [*document["setup_commands"], *document[f"{role}_setup_commands"]]
    return Commands(
        initialization=_steps({**document, **node_type}["initialization_commands"]),
        setup=_steps(node_type.get("worker_setup_commands", setup)),
        start=_steps(document[f"{role}_start_ray_commands"]),
        docker=_docker(role, {**document.get("docker", {}), **node_type.get("docker", {})}),
    )


def _steps(written: Iterable[Any]) -> tuple[Step, ...]:
    steps = ({"run": step} if isinstance(step, str) else step for step in written)
    return tuple(
        Step(step["run"], tuple(map(local_path, step["watch"])) if "watch" in step else None)
        for step in steps
        if step.get("run", "").strip()
    )


def _docker(role: str, given: Document) -> Docker | None:
    image = given.get(f"{role}_image") or given.get("image")
    if not image or "container_name" not in given:
        return None
    options = (*given.get("run_options", ()), *given.get(f"{role}_run_options", ()))
    switches = {key: given[key] for key in _DOCKER_SWITCHES if key in given}
    return Docker(given["container_name"], image, options, **switches)
