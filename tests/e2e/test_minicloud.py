"""The simulated EC2 behaves as the other end-to-end tests assume."""

import dataclasses
import json
import signal
import sys

import pytest
from botocore.exceptions import ClientError

from tests.e2e.harness import wait_for
from tests.minicloud.knobs import Knobs

QUICK = {
    "pending_s": 0,
    "boot_s": 1e6,
    "lag_s": 0,
    "iam_s": 0,
    "api_s": 0,
    "dying_s": 0,
    "stopping_s": 0,
    "throttle": 0,
}
IMAGE = "ami-0123456789abcdef0"
UBUNTU = "/aws/service/canonical/ubuntu/server/24.04/stable/current/{}/hvm/ebs-gp3/ami-id"
TRUST = {"Effect": "Allow", "Principal": {"Service": "ec2.amazonaws.com"}, "Action": "sts:AssumeRole"}
METADATA = """
token=$(curl -sX PUT -H 'X-aws-ec2-metadata-token-ttl-seconds: 60' $AWS_EC2_METADATA_SERVICE_ENDPOINT/latest/api/token)
curl -sf -H "X-aws-ec2-metadata-token: $token" $AWS_EC2_METADATA_SERVICE_ENDPOINT/latest/meta-data/"""


@pytest.fixture
def cloud(module_cloud):
    """The module's cloud, with no delays. Machines boot only where a test sets `boot_s`."""
    turn(module_cloud, **dataclasses.asdict(Knobs()) | QUICK)
    yield module_cloud
    module_cloud.ctl("clear")
    module_cloud.set_policy(None)
    for instance in module_cloud.instances():
        module_cloud.ctl("reclaim", instance["id"])
    turn(module_cloud, **QUICK)
    wait_for(lambda: all(i["state"] == "terminated" for i in module_cloud.instances(live=False)))
    assert module_cloud.log == ""


@pytest.fixture(scope="module")
def ec2(module_cloud):
    return module_cloud.client("ec2")


@pytest.fixture(scope="module")
def iam(module_cloud):
    return module_cloud.client("iam")


def turn(cloud, **knobs):
    cloud.ctl("set", *(f"{name}={value}" for name, value in knobs.items()))


def launch(ec2, count=1, zone="us-west-2a", **params):
    defaults = {"ImageId": IMAGE, "InstanceType": "m5.large", "MinCount": 1, "Placement": {"AvailabilityZone": zone}}
    return [i["InstanceId"] for i in ec2.run_instances(**defaults | params, MaxCount=count)["Instances"]]


def refusal(function, *args, **params):
    with pytest.raises(ClientError) as caught:
        function(*args, **params)
    return caught.value.response["Error"]["Code"], caught.value.response["ResponseMetadata"]["HTTPStatusCode"]


def describe(ec2, instance_id):
    return ec2.describe_instances(InstanceIds=[instance_id])["Reservations"][0]["Instances"][0]


def reach(ec2, instance_id, state):
    wait_for(lambda: describe(ec2, instance_id)["State"]["Name"] == state, what=state)
    return describe(ec2, instance_id)


def tagged(*kinds, value="a"):
    return [{"ResourceType": kind, "Tags": [{"Key": "team", "Value": value}]} for kind in kinds]


def policy(*statements):
    return json.dumps({"Version": "2012-10-17", "Statement": statements})


def allow(action, resource="*", **condition):
    return {"Effect": "Allow", "Action": action, "Resource": resource} | ({"Condition": condition} if condition else {})


def make_profile(iam, name, *statements):
    iam.create_role(RoleName=name, Path="/team/", AssumeRolePolicyDocument=policy(TRUST))
    iam.put_role_policy(RoleName=name, PolicyName="own", PolicyDocument=policy(*statements))
    iam.create_instance_profile(InstanceProfileName=name)
    iam.add_role_to_instance_profile(InstanceProfileName=name, RoleName=name)
    return {"Name": name}


def test_a_token_holds_within_its_zone(cloud, ec2):
    cloud.ctl("fail", "RunInstances", "lose-reply", 1)
    assert refusal(launch, ec2, 2, ClientToken="t") == ("InternalError", 500)
    first = launch(ec2, 2, ClientToken="t")
    assert first == [instance["id"] for instance in cloud.instances()]
    assert refusal(launch, ec2, 3, ClientToken="t")[0] == "IdempotentParameterMismatch"
    assert launch(ec2, 2, "us-west-2b", ClientToken="t") != first
    ec2.terminate_instances(InstanceIds=first)
    assert refusal(launch, ec2, 2, ClientToken="t")[0] == "IdempotentInstanceTerminated"
    assert cloud.calls("RunInstances")[-1]["params"]["Placement"] == {"AvailabilityZone": "us-west-2a"}


def test_supply_runs_out_in_each_of_its_ways(cloud, ec2):
    cloud.ctl("capacity", "m5.large/us-west-2a/*", 2)
    assert len(launch(ec2, 5)) == 2
    assert refusal(launch, ec2) == ("InsufficientInstanceCapacity", 500)
    cloud.ctl("withdraw", "m5.large/us-west-2b")
    assert refusal(launch, ec2, 1, "us-west-2b") == ("Unsupported", 400)
    offerings = ec2.describe_instance_type_offerings(
        LocationType="availability-zone", Filters=[{"Name": "instance-type", "Values": ["m5.large"]}]
    )
    assert {o["Location"][-1] for o in offerings["InstanceTypeOfferings"]} == set("acd")
    cloud.ctl("addresses", "us-west-2c", 1)
    assert len(launch(ec2, 2, "us-west-2c")) == 1
    assert refusal(launch, ec2, 1, "us-west-2c")[0] == "InsufficientFreeAddressesInSubnet"
    cloud.ctl("quota", "standard/on-demand", 8)
    assert refusal(launch, ec2, 2, "us-west-2d") == ("VcpuLimitExceeded", 400)
    turn(cloud, quota_trims=1)
    assert len(launch(ec2, 2, "us-west-2d")) == 1


def test_a_burst_of_launches_is_throttled(cloud, ec2):
    turn(cloud, throttle=1)
    wait_for(lambda: ("RequestLimitExceeded", 503) in [refusal(launch, ec2, DryRun=True) for _ in range(20)])


def test_states_last_and_give_their_reasons(cloud, ec2):
    cloud.ctl("fail-late", "Client.VolumeLimitExceeded", 1)
    doomed, sound = launch(ec2, 2)
    ended = reach(ec2, doomed, "terminated")
    assert ended["StateReason"]["Code"] == "Client.VolumeLimitExceeded"
    assert not {"PrivateIpAddress", "PublicIpAddress", "SubnetId"} & set(ended)
    assert refusal(ec2.start_instances, InstanceIds=[doomed])[0] == "IncorrectInstanceState"
    before = reach(ec2, sound, "running")
    turn(cloud, stopping_s=1e6)
    assert ec2.stop_instances(InstanceIds=[sound])["StoppingInstances"][0]["CurrentState"]["Name"] == "stopping"
    assert refusal(ec2.start_instances, InstanceIds=[sound])[0] == "IncorrectInstanceState"
    turn(cloud, stopping_s=0)
    assert "PublicIpAddress" not in reach(ec2, sound, "stopped")
    ec2.start_instances(InstanceIds=[sound])
    after = reach(ec2, sound, "running")
    assert after["PrivateIpAddress"] == before["PrivateIpAddress"]
    assert after["PublicIpAddress"].startswith(("198.18.", "198.19."))


def test_new_things_are_unknown_for_a_while(cloud, ec2):
    turn(cloud, lag_s=1e6, group_lag_s=1e6)
    (instance,) = launch(ec2)
    assert refusal(describe, ec2, instance)[0] == "InvalidInstanceID.NotFound"
    group = ec2.create_security_group(GroupName="new", Description="new")["GroupId"]
    ec2.create_key_pair(KeyName="new", KeyType="ed25519")
    assert refusal(launch, ec2, SecurityGroupIds=[group])[0] == "InvalidGroup.NotFound"
    assert refusal(launch, ec2, KeyName="new")[0] == "InvalidKeyPair.NotFound"
    assert "new" not in [pair["KeyName"] for pair in ec2.describe_key_pairs()["KeyPairs"]]
    turn(cloud, lag_s=0, group_lag_s=0)
    (member,) = launch(ec2, KeyName="new", NetworkInterfaces=[{"DeviceIndex": 0, "Groups": [group]}])
    assert [g["GroupId"] for g in describe(ec2, member)["SecurityGroups"]] == [group]
    assert refusal(ec2.delete_security_group, GroupId=group)[0] == "DependencyViolation"
    assert refusal(ec2.create_security_group, GroupName="NEW", Description="new")[0] == "InvalidGroup.Duplicate"
    ec2.terminate_instances(InstanceIds=[member])
    reach(ec2, member, "terminated")
    ec2.delete_security_group(GroupId=group)


def test_small_pages_hold_everything(cloud, ec2):
    launched = launch(ec2, 5, TagSpecifications=tagged("instance", value="[paged]"))
    turn(cloud, page_size=2)
    listing = ec2.get_paginator("describe_instances").paginate(Filters=[{"Name": "tag:team", "Values": ["[paged]"]}])
    pages = [[i["InstanceId"] for r in page["Reservations"] for i in r["Instances"]] for page in listing]
    assert pages == [[], launched[:2], launched[2:4], launched[4:]]
    for name in ("subnets", "vpcs", "route_tables", "security_groups", "volumes", "images", "snapshots"):
        turn(cloud, page_size=0)
        whole = ec2.get_paginator(f"describe_{name}").paginate().build_full_result()
        turn(cloud, page_size=2)
        assert ec2.get_paginator(f"describe_{name}").paginate().build_full_result() == whole


def test_a_wrong_device_name_adds_a_volume(cloud, ec2):
    mapping = {"DeviceName": "/dev/xvda", "Ebs": {"VolumeSize": 100, "DeleteOnTermination": True}}
    launch(ec2, BlockDeviceMappings=[mapping], TagSpecifications=tagged("volume", value="disks"))
    assert cloud.instances()[0]["volumes_gib"] == {"/dev/sda1": 8, "/dev/xvda": 100}
    volumes = ec2.describe_volumes(Filters=[{"Name": "tag:team", "Values": ["disks"]}])["Volumes"]
    assert sorted(volume["Size"] for volume in volumes) == [8, 100]


def test_a_launch_template_fills_in_the_request(cloud, ec2):
    data = {
        "ImageId": IMAGE,
        "InstanceType": "c5.large",
        "UserData": "IyEvYmluL3No",
        "TagSpecifications": tagged("instance"),
    }
    ec2.create_launch_template(LaunchTemplateName="base", LaunchTemplateData=data)
    ec2.run_instances(LaunchTemplate={"LaunchTemplateName": "base", "Version": "$Latest"}, MinCount=1, MaxCount=1)
    assert [(i["type"], i["tags"]) for i in cloud.instances()] == [("c5.large", {"team": "a"})]


def test_image_parameters_and_prices(cloud, ec2):
    ssm, pricing = cloud.client("ssm"), cloud.client("pricing", "us-east-1")
    arm = ssm.get_parameter(Name=UBUNTU.format("arm64"))["Parameter"]["Value"]
    assert ec2.describe_images(ImageIds=[arm])["Images"][0]["Architecture"] == "arm64"
    assert refusal(launch, ec2, ImageId=arm)[0] == "InvalidParameterValue"
    assert refusal(ssm.get_parameter, Name=UBUNTU.format("amd64").replace("24", "22"))[0] == "ParameterNotFound"
    query = {
        "ServiceCode": "AmazonEC2",
        "Filters": [{"Type": "TERM_MATCH", "Field": "instanceType", "Value": "m5.large"}],
    }
    assert refusal(pricing.get_products, **query)[0] == "AccessDeniedException"
    turn(cloud, prices=1)
    assert '"USD": "0.096' in pricing.get_products(**query)["PriceList"][0]
    history = ec2.describe_spot_price_history(InstanceTypes=["m5.large"])["SpotPriceHistory"]
    assert [0.02 < float(price["SpotPrice"]) < 0.05 for price in history] == [True] * 4


def test_the_laptop_is_judged_resource_by_resource(cloud, ec2, iam):
    profile = make_profile(iam, "passed", allow("ec2:Describe*"))
    new = [f"arn:aws:ec2:*:*:{kind}/*" for kind in ("instance", "volume", "network-interface")]
    used = ["arn:aws:ec2:*::image/*", "arn:aws:ec2:*:*:subnet/*", "arn:aws:ec2:*:*:security-group/*"]
    statements = [
        allow("ec2:RunInstances", new, StringEquals={"aws:RequestTag/team": "a"}),
        allow("ec2:RunInstances", used),
        allow("ec2:CreateTags", new, StringEquals={"ec2:CreateAction": "RunInstances"}),
        allow("iam:GetRole", "arn:aws:iam::*:role/team/*"),
    ]
    cloud.set_policy(policy(*statements))
    tags = tagged("instance", "volume", "network-interface")
    (instance,) = launch(ec2, TagSpecifications=tags)
    assert refusal(launch, ec2, TagSpecifications=tags[:2]) == ("UnauthorizedOperation", 403)
    assert cloud.denials()[-1]["resource"].endswith(":network-interface/*")
    assert refusal(ec2.create_tags, Resources=[instance], Tags=tags[0]["Tags"])[0] == "UnauthorizedOperation"
    assert cloud.denials()[-1]["reason"] == "unmet condition: StringEquals ec2:CreateAction"
    refusal(launch, ec2, TagSpecifications=tags, IamInstanceProfile=profile)
    assert cloud.denials()[-1]["action"] == "iam:PassRole"
    spot = {"TagSpecifications": tags, "InstanceMarketOptions": {"MarketType": "spot"}}
    assert refusal(launch, ec2, **spot)[0] == "AuthFailure.ServiceLinkedRoleCreationNotPermitted"
    assert iam.get_role(RoleName="passed")["Role"]["Path"] == "/team/"
    assert refusal(iam.get_role, RoleName="absent") == ("AccessDenied", 403)

    cloud.set_policy(policy(*statements, allow("iam:CreateServiceLinkedRole")))
    role = iam.create_service_linked_role(AWSServiceName="spot.amazonaws.com")["Role"]
    assert role["RoleName"] == "AWSServiceRoleForEC2Spot"
    assert refusal(iam.create_service_linked_role, AWSServiceName="spot.amazonaws.com")[0] == "InvalidInput"
    assert launch(ec2, **spot)


def test_an_instance_gets_its_roles_rights_and_no_more(cloud, ec2, iam):
    own = allow("ec2:TerminateInstances", StringEquals={"aws:ResourceTag/team": "a"})
    profile = make_profile(iam, "head", own)
    iam.attach_role_policy(RoleName="head", PolicyArn="arn:aws:iam::aws:policy/AmazonEC2ReadOnlyAccess")
    turn(cloud, pending_s=1e6, boot_s=0)
    (head,) = launch(ec2, InstanceInitiatedShutdownBehavior="terminate")
    attach = {"InstanceId": head, "IamInstanceProfile": profile}
    assert refusal(ec2.associate_iam_instance_profile, **attach)[0] == "IncorrectInstanceState"
    turn(cloud, pending_s=0, iam_s=1e6)
    assert cloud.shell(head, METADATA + "iam/security-credentials/", check=False).returncode != 0
    assert refusal(ec2.associate_iam_instance_profile, **attach)[0] == "InvalidParameterValue"
    turn(cloud, iam_s=0, boot_s=1e6)
    ec2.associate_iam_instance_profile(**attach)

    ours, theirs = (launch(ec2, TagSpecifications=tagged("instance", value=value))[0] for value in "ab")
    script = (
        "import boto3; ec2 = boto3.client('ec2', 'us-west-2'); ec2.describe_vpcs()\n"
        f"for target in {[ours, theirs]}: ec2.terminate_instances(InstanceIds=[target])"
    )
    assert "UnauthorizedOperation" in cloud.shell(head, "python -", input=script, check=False).stderr
    assert [instance["id"] for instance in cloud.instances()] == [head, theirs]
    cloud.ctl("rebalance", head)
    assert "noticeTime" in cloud.shell(head, METADATA + "events/recommendations/rebalance").stdout
    cloud.shell(head, "sudo shutdown -h now", check=False)
    assert reach(ec2, head, "terminated")["StateReason"]["Code"] == "Client.InstanceInitiatedShutdown"


def test_an_image_carries_the_disk_to_a_new_first_boot(cloud, ec2):
    turn(cloud, boot_s=0, image_s=0)
    group = ec2.create_security_group(GroupName="ssh", Description="ssh")["GroupId"]
    ec2.authorize_security_group_ingress(GroupId=group, IpProtocol="tcp", FromPort=22, ToPort=22, CidrIp="0.0.0.0/0")
    cloud.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "key"])
    ec2.import_key_pair(KeyName="ssh", PublicKeyMaterial=(cloud.cwd / "key.pub").read_bytes())
    data = "#cloud-config\nwrite_files: [{path: /etc/boots, content: x, append: true}]\n"
    (source,) = launch(ec2, UserData=data + "ssh_authorized_keys: [ssh-ed25519 OLD]")
    cloud.shell(source, "sudo touch /usr/local/bin/tool /opt/env/added ~/kept /tmp/lost; sudo rm /usr/bin/tmux")
    old_host_key = cloud.shell(source, "cat /etc/ssh/ssh_host_ed25519_key.pub").stdout
    image = ec2.create_image(InstanceId=source, Name="baked", TagSpecifications=tagged("image", "snapshot"))["ImageId"]
    ours = {"Owners": ["self"], "Filters": [{"Name": "tag:team", "Values": ["a"]}]}
    wait_for(lambda: ec2.describe_images(**ours)["Images"][0]["State"] == "available")
    assert cloud.shell(source, "cat /etc/boots; ls /usr/local/bin").stdout == "xtool\n"

    (copy,) = launch(ec2, ImageId=image, UserData=data, KeyName="ssh", SecurityGroupIds=[group])
    assert cloud.shell(copy, "cat /etc/ssh/ssh_host_ed25519_key.pub").stdout != old_host_key
    ssh = ["ssh", "-F", "none", "-i", "key", "-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null"]
    check = (
        "ls /usr/local/bin/tool /opt/env/added kept >/dev/null && test ! -e /usr/bin/tmux -a ! -e /tmp/lost"
        " && grep -q OLD .ssh/authorized_keys && cat /etc/boots"
    )
    assert cloud.run([*ssh, f"ubuntu@{describe(ec2, copy)['PublicIpAddress']}", check]).stdout == "xx"

    assert cloud.leftovers()["images"] == [image]
    (snapshot,) = cloud.leftovers()["snapshots"]
    assert ec2.describe_snapshots(OwnerIds=["self"], Filters=ours["Filters"])["Snapshots"][0]["SnapshotId"] == snapshot
    assert refusal(ec2.delete_snapshot, SnapshotId=snapshot)[0] == "InvalidSnapshot.InUse"
    ec2.deregister_image(ImageId=image)
    ec2.delete_snapshot(SnapshotId=snapshot)
    assert not {"images", "snapshots"} & set(cloud.leftovers())
    assert refusal(launch, ec2, ImageId=image)[0] == "InvalidAMIID.Unavailable"


def test_a_signal_reaches_the_real_process(cloud):
    script = "import time\ntry:\n print('up', flush=True); time.sleep(600)\nexcept KeyboardInterrupt:\n exit(130)"
    process = cloud.start([sys.executable, "-c", script])
    wait_for(lambda: process.stdout)
    process.send_signal(signal.SIGINT)
    assert process.wait().returncode == 130


def test_two_clouds_share_nothing(cloud, ec2, make_cloud):
    other = make_cloud(**QUICK | {"boot_s": 0})
    turn(cloud, boot_s=0)
    address = {"PrivateIpAddress": "172.31.0.9"}
    (here,), (there,) = launch(ec2, **address), launch(other.client("ec2"), **address)
    assert cloud.shell(here, METADATA + "instance-id").stdout == here
    assert other.shell(there, METADATA + "instance-id").stdout == there
    assert [instance["id"] for instance in other.instances()] == [there]
