"""Look-ups in the account that moto holds."""

import functools

from moto.ec2.models import ec2_backends
from moto.iam.models import iam_backends

from tests.minicloud.aws import moto_setup
from tests.minicloud.aws.call import ACCOUNT, tag_dict

# An id's prefix: its kind in an ARN, and the code for one that does not exist.
KINDS = {
    "i": ("instance", "InvalidInstanceID.NotFound"),
    "sg": ("security-group", "InvalidGroup.NotFound"),
    "key": ("key-pair", "InvalidKeyPair.NotFound"),
    "ami": ("image", "InvalidAMIID.NotFound"),
    "snap": ("snapshot", "InvalidSnapshot.NotFound"),
    "vol": ("volume", "InvalidVolume.NotFound"),
    "eni": ("network-interface", "InvalidNetworkInterfaceID.NotFound"),
    "subnet": ("subnet", "InvalidSubnetID.NotFound"),
    "vpc": ("vpc", "InvalidVpcID.NotFound"),
    "lt": ("launch-template", "InvalidLaunchTemplateId.NotFound"),
}


@functools.cache
def region(name):
    """moto's EC2 in a region, with the route out that a real default VPC has."""
    moto_setup.load_offerings(name)
    backend = ec2_backends[ACCOUNT][name]
    table = next(iter(backend.route_tables.values()))
    gateway = backend.create_internet_gateway()
    backend.attach_internet_gateway(gateway.id, table.vpc_id)
    backend.create_route(table.id, "0.0.0.0/0", gateway_id=gateway.id)
    return backend


def iam():
    return iam_backends[ACCOUNT]["global"]


def role(name):
    return next((found for found in iam().roles.values() if found.name == name), None)


def profile(reference):
    """The instance profile that an IamInstanceProfile parameter names."""
    if not reference:
        return None
    profiles = iam().instance_profiles.values()
    return next((p for p in profiles if p.name == reference.get("Name") or p.arn == reference.get("Arn")), None)


def iam_tags(entity):
    tags = entity.tags
    if isinstance(tags, dict):
        return {key: value["Value"] if isinstance(value, dict) else value for key, value in tags.items()}
    return tag_dict(tags)


def groups(region_name):
    return region(region_name).describe_security_groups()


def subnets(region_name):
    return [subnet for in_zone in region(region_name).subnets.values() for subnet in in_zone.values()]


def kind_of(resource_id):
    return KINDS[resource_id.partition("-")[0]][0]


def find(region_name, resource_id):
    backend = region(region_name)
    candidates = {
        "i": backend.all_instances,
        "sg": backend.describe_security_groups,
        "key": backend.key_pairs.values,
        "ami": backend.amis.values,
        "snap": backend.snapshots.values,
        "vol": backend.volumes.values,
        "eni": backend.enis.values,
        "subnet": lambda: subnets(region_name),
        "vpc": backend.vpcs.values,
        "lt": backend.launch_templates.values,
    }.get(resource_id.partition("-")[0], list)
    return next((resource for resource in candidates() if resource.id == resource_id), None)


def leftovers():
    """What exists in the account beyond what a new account has."""
    regions = list(ec2_backends[ACCOUNT].values())
    return {
        "instances": [
            i.id for r in regions for i in r.all_instances() if i.state not in ("shutting-down", "terminated")
        ],
        "volumes": [volume for r in regions for volume in r.volumes],
        "security_groups": [g.name for r in regions for g in r.describe_security_groups() if g.name != "default"],
        "key_pairs": [name for r in regions for name in r.key_pairs],
        "launch_templates": [template.name for r in regions for template in r.launch_templates.values()],
        "images": [image.id for r in regions for image in r.amis.values() if image.owner_id == ACCOUNT],
        "snapshots": [s.id for r in regions for s in r.snapshots.values() if s.owner_id == ACCOUNT],
        "roles": [found.name for found in iam().roles.values() if "aws-service-role" not in found.path],
        "instance_profiles": list(iam().instance_profiles),
    }
