"""Whose a cluster is and how it is logged in to, as its instances' tags record them. Pure."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from muster.model import Instance, Login, Role
from muster.providers.aws import names
from muster.schemas.config import ClusterConfig

# The SDKs name a session after the time, and EC2 after the instance, so such a name is nobody's.
_GENERATED_SESSION = re.compile(r"(.*[-_])?[0-9]{10,}|i-[0-9a-f]+")
_LOGIN = re.compile(r"([\w.@-]+) (ssh|ssm) (team|owner)(?: (\S+ \S+))?")


def person(arn: str) -> str:
    """Return a caller's name: an IAM user's, or a role session's, which under SSO is the person's."""
    kind, *path = arn.split(":", 5)[5].split("/")
    if kind == "assumed-role" and _GENERATED_SESSION.fullmatch(path[-1]):
        return path[0]
    return path[-1] if path else kind


def inherited(existing: Sequence[Instance], caller: str) -> tuple[str, str]:
    """Return the owner and the login key of a cluster. Only one with no instance becomes the caller's."""
    nodes = sorted((i for i in existing if i.exists), key=lambda i: i.role is not Role.HEAD)
    if not nodes:
        return caller, ""
    return nodes[0].owner, nodes[0].login.key if nodes[0].login else ""


def launch_tags(config: ClusterConfig, owner: str, login_key: str, taken: int) -> dict[str, str]:
    """Return as many of the two tags as fit beside `taken` others and the host key's, which is added later."""
    way = f"{config.auth.ssh_user} {config.provider.connect} {'team' if config.provider.team_access else 'owner'}"
    with_key = f"{way} {names.key_blob(login_key)}".strip()
    tags = {names.TAG_OWNER: owner, names.TAG_LOGIN: with_key if len(with_key) <= names.MAX_TAG_VALUE_CHARS else way}
    return dict([tag for tag in tags.items() if tag[1]][: max(0, names.MAX_TAGS - taken - 1)])


def login_of(tags: Mapping[str, str]) -> Login | None:
    found = _LOGIN.fullmatch(tags.get(names.TAG_LOGIN, ""))
    return Login(found[1], found[2], found[3] == "team", found[4] or "") if found else None
