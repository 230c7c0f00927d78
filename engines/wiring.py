"""The variables and files that every node gets, whatever its engine."""

from __future__ import annotations

import functools
import shlex
from importlib.resources import files as package_files

from muster.engines.base import NodeSettings, NodeWiring
from muster.schemas.config import ClusterConfig
from muster.updater.paths import NODE_DIR

LEAVE_GRACE_S = 5  # between SIGTERM and SIGKILL when a node leaves its cluster

ENGINE_DIR = f"{NODE_DIR}/engine"
START_MARK = "MUSTER_STARTED"  # inherited by all that the start commands leave running


def plain_wiring(config: ClusterConfig, node: NodeSettings) -> NodeWiring:
    instance, head_ip = node.instance, node.head_ip
    mark = f"{config.name}/{instance.id}"
    leave = f"{ENGINE_DIR}/leave.sh"
    return NodeWiring(
        env={
            "MUSTER_CLUSTER": config.name,
            "MUSTER_HEAD_IP": head_ip,
            "MUSTER_NODE_ID": instance.id,
            "MUSTER_NODE_ROLE": instance.role.value,
            "MUSTER_NODE_TYPE": instance.node_type,
            "RAY_HEAD_IP": head_ip,
        },
        start_env={START_MARK: mark, "MUSTER_HEAD_IP": head_ip, "RAY_HEAD_IP": head_ip},
        files={leave: shipped_file("leave.sh")},
        leave_commands=(f"env -u {START_MARK} bash ~/{leave} {shlex.quote(f'{START_MARK}={mark}')} {LEAVE_GRACE_S}",),
    )


@functools.cache
def shipped_file(name: str) -> str:
    return package_files("muster.engines").joinpath(name).read_text(encoding="utf-8")
