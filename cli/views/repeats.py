"""Takes out of a status what its screen would say twice. `status -v` and `--json` keep all of it."""

from __future__ import annotations

from dataclasses import replace

from muster.status import Failure, NodeState, NodeStatus, Status, WaitReason

RESOLVES_ITSELF = (WaitReason.FITS, WaitReason.STARTING)


def without_repeats(status: Status) -> Status:
    """Leave each cause where it first appears: in a warning, else beside the work that waits for it."""
    said = " ".join(status.warnings)
    failures = tuple(failure for failure in status.failures if not _is_explained(failure, status))
    nodes = tuple(
        replace(node, reason="") if node.reason in said or (failures and _is_about(failures[0], node)) else node
        for node in status.nodes
    )
    demands = []
    for demand in status.demands:
        is_calm = demand.reason_code in RESOLVES_ITSELF
        demands.append(replace(demand, reason="") if demand.reason in said and not is_calm else demand)
        said += f" {demand.reason}"
    failures = tuple(replace(failure, hint="") if failure.hint in said else failure for failure in failures)
    quoted = f" ({failures[0].message})" if failures else ""
    warnings = tuple(warning.replace(quoted, "") for warning in status.warnings)
    return replace(status, nodes=nodes, demands=tuple(demands), failures=failures, warnings=warnings)


def _is_about(failure: Failure, node: NodeStatus) -> bool:
    """Say whether a node's reason is this failed step. The latest failure is always shown, with its output."""
    is_cause = node.state is NodeState.FAILED or failure.message in node.reason
    return bool(failure.command) and failure.node == node.id and is_cause


def _is_explained(failure: Failure, status: Status) -> bool:
    """Say whether a failure is only the record of a refusal that still holds, and is shown as such."""
    if failure.code == "launch_refused":
        return bool(status.missing) or any(demand.reason_code is WaitReason.NO_CAPACITY for demand in status.demands)
    return failure.code == "end_refused" and any(node.state is NodeState.FAILED for node in status.nodes[1:])
