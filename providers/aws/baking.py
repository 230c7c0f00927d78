"""Turns a node into a private image."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable

from muster.constants import AWS_IMAGE_S
from muster.errors import CloudRefused, CloudUnavailable, NotReady
from muster.providers.aws import codes, images, names
from muster.providers.aws.instances import Fleet
from muster.providers.aws.pacing import attempts
from muster.providers.aws.session import Aws, filters
from muster.providers.base import BakedImage


def image_tags(fleet: Fleet, instance_id: str, base_image: str, last_fingerprint: str, steps: int) -> dict[str, str]:
    """A default image is recorded by its kind too, which outlasts its id."""
    pins = images.pins_of(instance for instance in fleet.members() if instance.id == instance_id)
    tags = {names.TAG_BASE_IMAGE: base_image, names.TAG_LAST_STEP: last_fingerprint, names.TAG_STEPS: str(steps)}
    kind = next((kind for kind in images.DEFAULTS if pins.get(kind) == base_image), None)
    return tags | ({names.TAG_BASE_KIND: kind} if kind else {})


def create_image(
    aws: Aws, cluster: str, instance_id: str, tags: dict[str, str], waiting: Callable[[str], None]
) -> BakedImage:
    """EC2 reboots a running instance for this, so that its file systems are whole."""
    now = aws.now()
    name = f"{names.resource_name(cluster)}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}-{secrets.token_hex(2)}"
    tags = names.own_tags(cluster, now) | tags | {"Name": name}
    reply = aws.call_unless(
        [codes.DUPLICATE_IMAGE],  # the name is new, so this is the SDK's own repeat of a call whose reply was lost
        "ec2:CreateImage",
        InstanceId=instance_id,
        Name=name,
        Description="Made by muster bake",
        TagSpecifications=[names.tag_specification(kind, tags) for kind in ("image", "snapshot")],
    )
    waiting(f"EC2 to make the image {reply['ImageId'] if reply else name}")
    for _ in attempts(AWS_IMAGE_S):
        try:
            rows = aws.rows("ec2:DescribeImages", "Images", Owners=["self"], Filters=filters({"name": name}))
        except CloudUnavailable:
            continue
        if rows and rows[0]["State"] == "available":
            return images.to_baked(rows[0])
        if rows and rows[0]["State"] not in ("pending", "transient"):
            why = rows[0].get("StateReason", {}).get("Message") or rows[0]["State"]
            raise CloudRefused(f"EC2 could not make the image {name}: {why}", "Run `muster bake` again.")
    raise NotReady(f"The image {name} is still not available", "`muster ls` will show it once it is.")
