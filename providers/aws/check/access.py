"""Names what Session Manager and Instance Connect need that no call can show before a node runs."""

from __future__ import annotations

from muster.providers.aws.check.subject import Subject
from muster.providers.aws.model import uses_session_manager
from muster.providers.base import HEAD_KEY, AccountCheck


def check(subject: Subject) -> AccountCheck:
    provider, unchecked = subject.config.provider, []
    images = {key: subject.details.specs[key].image for key in subject.keys}
    if uses_session_manager(subject.config):
        unchecked.append("whether the head's subnet reaches the ssm and ssmmessages endpoints")
        if HEAD_KEY in images and not images[HEAD_KEY].default_kind:
            unchecked.append(f"whether {images[HEAD_KEY].id} has the SSM agent")
    if provider.team_access:
        unchecked.append("your colleagues' permissions: each can run this check")
        unchecked += [f"whether {one.id} has EC2 Instance Connect" for one in images.values() if not one.default_kind]
    checked = ("Session Manager's plugin on this machine",) if provider.connect == "ssm" else ()
    return AccountCheck(checked=checked, unchecked=tuple(unchecked))
