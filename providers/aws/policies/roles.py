"""The user's statements about IAM: making the cluster's roles, or only passing those that an administrator made."""

from __future__ import annotations

from muster.model import Role
from muster.providers.aws import names
from muster.providers.aws.model import (
    bake_policies,
    launched_types,
    profile_name,
    uses_administrators_roles,
    workers_need_role,
)
from muster.providers.aws.policies import instances
from muster.providers.aws.policies.statements import Scope, Statement, allow, ec2
from muster.providers.base import HEAD_KEY
from muster.schemas.config import ClusterConfig

SPOT_SERVICE = "spot.amazonaws.com"
SPOT_ROLE = "AWSServiceRoleForEC2Spot"

_ON_ROLES = (
    *("TagRole", "DeleteRole", "GetRolePolicy", "DeleteRolePolicy"),
    *("ListRolePolicies", "ListAttachedRolePolicies", "DetachRolePolicy"),
)
_ON_PROFILES = (
    *("CreateInstanceProfile", "TagInstanceProfile", "DeleteInstanceProfile"),
    *("AddRoleToInstanceProfile", "RemoveRoleFromInstanceProfile"),
)


def needs_worker_profile(config: ClusterConfig) -> bool:
    bare = any(not kind.node_config.get("IamInstanceProfile") for kind in config.worker_types)
    return bare and workers_need_role(config)


def named_roles(scope: Scope, settings: instances.Settings) -> list[str]:
    """Return the roles in the file's own profiles. Only those that `iam-policy --head` describes are known."""
    known = {names.role_name(scope.cluster, scope.region, role) for role in Role}
    named = {
        profile_name(one.get("IamInstanceProfile") or {})
        for one in settings
        if one.get("IamInstanceProfile") or "LaunchTemplate" in one
    }
    return [scope.iam_arn(f"role/{name}") for name in (sorted(named) if named <= known else ["*"])]


def for_user(scope: Scope, config: ClusterConfig) -> list[Statement]:
    kinds = launched_types(config)
    settings = [kind.node_config for kind in kinds.values()]
    made = [] if kinds[HEAD_KEY].node_config.get("IamInstanceProfile") else [Role.HEAD]
    made += [Role.WORKER] if needs_worker_profile(config) else []
    policies = sorted({*config.provider.head_policies, *bake_policies(config)})
    bare = not all(one.get("IamInstanceProfile") for one in settings)
    baking = [Role.WORKER] if bare and bake_policies(config) else []
    roles = scope.iam("role", *made) + scope.for_bake.iam("role", *baking)
    profiles = scope.iam("instance-profile", *made) + scope.for_bake.iam("instance-profile", *baking)
    theirs = named_roles(scope, settings)
    any_profile = scope.iam_arn("role/*") in theirs
    seen = scope.any_iam("role") + (
        [scope.iam_arn("instance-profile/*")] if any_profile else scope.any_iam("instance-profile")
    )
    attach = allow("AttachPolicies", ["iam:AttachRolePolicy"], roles if policies else [])
    head = scope.ec2("instance") if Role.HEAD in made else []
    return [
        allow("SeeRoles", ["iam:GetRole", "iam:GetInstanceProfile"], seen + _spot_role(scope, settings)),
        instances.passing(scope, theirs if any_profile else roles + theirs),
        *_writing(roles, profiles, config.provider.permissions_boundary),
        attach | {"Condition": {"ArnEquals": {"iam:PolicyARN": policies}}},
        allow("GiveHeadItsRole", ec2("AssociateIamInstanceProfile"), head, scope.tagged),
        allow(
            "EnableSpot",
            ["iam:CreateServiceLinkedRole"],
            [] if uses_administrators_roles(config) else _spot_role(scope, settings),
            {"iam:AWSServiceName": SPOT_SERVICE},
        ),
    ]


def _writing(roles: list[str], profiles: list[str], boundary: str | None) -> list[Statement]:
    """Allow making and removing roles. With a boundary, a role can be made or widened only inside it."""
    usual, widening = [f"iam:{name}" for name in (*_ON_ROLES, *_ON_PROFILES)], ["iam:CreateRole", "iam:PutRolePolicy"]
    if not boundary:
        return [allow("OwnRoles", widening + usual, roles + profiles)]
    return [
        allow("OwnRoles", usual, roles + profiles),
        allow(
            "BoundRoles", [*widening, "iam:PutRolePermissionsBoundary"], roles, {"iam:PermissionsBoundary": boundary}
        ),
    ]


def _spot_role(scope: Scope, settings: instances.Settings) -> list[str]:
    """Return a pattern for spot's service-linked role, which has no path until it exists."""
    return [scope.iam_arn(f"role/*{SPOT_ROLE}*")] if instances.may_spot(settings) else []
