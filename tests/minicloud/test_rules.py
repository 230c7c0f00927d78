"""EC2's refusals and limits that need no account."""

import base64

import pytest

from tests.minicloud.aws.call import Call, Refusal
from tests.minicloud.aws.faults import Faults, RateBuckets
from tests.minicloud.aws.launch_rules import check_launch
from tests.minicloud.aws.paging import check_listing, page
from tests.minicloud.aws.volumes import plan_volumes

LAUNCH = {"ImageId": "ami-1", "MinCount": 1, "MaxCount": 1}
SPOT = {"InstanceMarketOptions": {"MarketType": "spot"}}
ROOT = {"DeviceName": "/dev/sda1", "Ebs": {"SnapshotId": "snap-1", "VolumeSize": 8, "VolumeType": "gp3"}}
INVALID, CLASH = "InvalidParameterValue", "InvalidParameterCombination"


def call(action, **params):
    return Call("ec2", action, "us-west-2", params)


def code_of(check, *args):
    try:
        check(*args)
    except Refusal as refusal:
        return refusal.code
    return None


def tags(*kinds, key="k", value="v"):
    return {"TagSpecifications": [{"ResourceType": kind, "Tags": [{"Key": key, "Value": value}]} for kind in kinds]}


@pytest.mark.parametrize(
    ("params", "code"),
    [
        (SPOT | tags("spot-instances-request", "instance"), None),
        (tags("spot-instances-request"), INVALID),
        (tags("instance", "instance"), INVALID),
        (tags("instance", key="aws:k"), INVALID),
        (tags("instance", value="v" * 257), INVALID),
        (tags("instance", key="a/b") | {"MetadataOptions": {"InstanceMetadataTags": "enabled"}}, INVALID),
        ({"ClientToken": "t" * 65}, INVALID),
        ({"MinCount": 2}, INVALID),
        ({"UserData": base64.b64encode(b"x" * 16384).decode()}, None),
        ({"UserData": base64.b64encode(b"x" * 16385).decode()}, INVALID),
        ({"NetworkInterfaces": [{"DeviceIndex": 0}], "SecurityGroupIds": ["sg-1"]}, CLASH),
        ({"NetworkInterfaces": [{"DeviceIndex": 0, "AssociatePublicIpAddress": True}, {"DeviceIndex": 1}]}, CLASH),
        (SPOT | {"InstanceInitiatedShutdownBehavior": "stop"}, CLASH),
        ({"InstanceMarketOptions": {"MarketType": "spot", "SpotOptions": {"SpotInstanceType": "persistent"}}}, CLASH),
    ],
)
def test_launch_requests(params, code):
    assert code_of(check_launch, LAUNCH | params) == code


@pytest.mark.parametrize(
    ("ebs", "code"),
    [
        ({"Encrypted": True}, None),
        ({"VolumeSize": 100, "Iops": 16000, "Throughput": 1000}, None),
        ({"VolumeSize": 7}, "InvalidBlockDeviceMapping"),
        ({"Iops": 16000}, INVALID),
        ({"Throughput": 1000}, INVALID),
        ({"VolumeType": "io2"}, CLASH),
        ({"VolumeType": "gp2", "Throughput": 125}, CLASH),
    ],
)
def test_root_volumes(ebs, code):
    assert code_of(plan_volumes, ROOT, [{"DeviceName": "/dev/sda1", "Ebs": ebs}]) == code


def test_listings():
    many = [{"Name": "instance-id", "Values": ["i-1"] * 201}]
    assert code_of(check_listing, call("DescribeInstances", Filters=many)) == "FilterLimitExceeded"
    assert code_of(check_listing, call("DescribeInstances", InstanceIds=["i-1"], MaxResults=5)) == CLASH
    assert code_of(check_listing, call("DescribeInstanceTypes", MaxResults=101)) == INVALID
    assert page(call("DescribeInstanceTypes"), list(range(150)), 0) == (list(range(100)), "100")
    assert page(call("DescribeInstances", InstanceIds=["a", "b"]), ["a", "b"], 1) == (["a", "b"], None)


def test_buckets_empty_and_refill():
    buckets, launch = RateBuckets(), call("RunInstances", MaxCount=1)
    assert [buckets.admit(launch, 0) for _ in range(6)] == [True] * 5 + [False]
    assert [buckets.admit(launch, 1) for _ in range(3)] == [True, True, False]
    assert [buckets.admit(call("RunInstances", MaxCount=600), 100) for _ in range(2)] == [True, False]


def test_faults_end_by_count_or_by_time():
    faults = Faults()
    faults.add("Run*", "Blocked", "1", "*", now=0)
    faults.add("*", "Unavailable", "60s", "instance", now=0)
    assert [faults.take("RunInstances", "laptop", 1) for _ in range(2)] == ["Blocked", None]
    assert [faults.take("DescribeVpcs", "instance", now) for now in (1, 59, 60)] == ["Unavailable", "Unavailable", None]
