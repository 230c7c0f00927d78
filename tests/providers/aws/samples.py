"""Small configs, orders and a scripted AWS for the provider's tests."""

from datetime import datetime, timezone

from muster.model import Market, Role
from muster.providers.aws.api import codes
from muster.providers.aws.api.client import AwsClient
from muster.providers.aws.model import Image, LaunchDetails, LaunchSpec
from muster.providers.base import HEAD_KEY, LaunchOrder, Offering
from muster.schemas.config import ClusterConfig, NodeType, ProviderConfig

REGION = "us-west-2"
SPOT = {"InstanceMarketOptions": {"MarketType": "spot"}}
SSM_PROXY = "aws ssm start-session --target %h --document-name AWS-StartSSHSession"
UBUNTU = Image("ami-1", volumes_gb={"/dev/sda1": 8}, default_kind="ubuntu-x86_64")
BOOT_PRIVATE = "-----BEGIN OPENSSH PRIVATE KEY-----\nsecret\n-----END OPENSSH PRIVATE KEY-----\n"


def config(worker=None, *, head=None, name="demo", provider=None, top=None, **worker_fields):
    kinds = {
        "head": NodeType("head", {"InstanceType": "m5.large", **(head or {})}),
        "cpu": NodeType("cpu", {"InstanceType": "m5.large", **(worker or {})}, max_workers=4, **worker_fields),
    }
    return ClusterConfig(
        name, ProviderConfig("aws", **{"region": REGION, **(provider or {})}), kinds, "head", **top or {}
    )


def launch_details(image=UBUNTU, **spec_fields):
    spec = LaunchSpec(image, **{"cluster_group": True, "cluster_key": True, **spec_fields})
    return LaunchDetails(
        {HEAD_KEY: spec, "cpu": spec}, "ubuntu-x86_64=ami-1", "sg-ours", "key", "ssh-ed25519 LOGIN", "hp"
    )


def order(market=Market.ON_DEMAND, **fields):
    usual = {
        "token": "token-1",
        "role": Role.WORKER,
        "node_type": "cpu",
        "offering": Offering("m5.large", "us-west-2a", market, "subnet-a"),
        "count": 3,
        "launch_hash": "hash",
        "boot_key_public": "ssh-ed25519 BOOT comment",
        "boot_key_private": BOOT_PRIVATE,
    }
    return LaunchOrder(**usual | fields)


def row(instance_id, state="pending", cluster="demo"):
    return {
        "InstanceId": instance_id,
        "State": {"Name": state},
        "LaunchTime": datetime(2026, 1, 1, tzinfo=timezone.utc),
        "Tags": [{"Key": "muster:cluster", "Value": cluster}],
    }


def error(code, message="", status=400):
    return codes.translate_error("ec2:Test", code, message, status)


class Scripted(AwsClient):
    """Answers each action from a function, or from a list whose last entry repeats. Exceptions are raised."""

    def __init__(self, **script):
        super().__init__(REGION)
        self.script = script
        self.calls = []

    def call(self, action, style="usual", /, **arguments):
        operation = action.partition(":")[2]
        self.calls.append((operation, arguments))
        answers = self.script[operation]
        answer = answers(**arguments) if callable(answers) else answers.pop(0) if answers[1:] else answers[0]
        if isinstance(answer, Exception):
            raise answer
        return answer

    def rows(self, action, key, style="usual", /, **arguments):
        return self.call(action, style, **arguments)[key]
