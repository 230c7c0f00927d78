"""The LoginAccess of EC2."""

from __future__ import annotations

from muster.model import Instance
from muster.providers.aws.access.ownership import person
from muster.providers.aws.access.session_manager import SessionManager
from muster.providers.aws.api.client import AwsClient
from muster.providers.aws.names import key_blob
from muster.schemas.config import ClusterConfig
from muster.tunnel import Tunnel


class AwsLoginAccess:
    def __init__(self, aws: AwsClient, config: ClusterConfig) -> None:
        self._aws = aws
        self._sessions = SessionManager(aws, config.provider.aws_credentials)

    def caller(self) -> str:
        return person(self._aws.call("sts:GetCallerIdentity")["Arn"])

    def open_tunnel(self, instance: Instance) -> Tunnel:
        return self._sessions.open(instance)

    def send_key(self, instance: Instance, user: str, public_key: str) -> None:
        self._aws.call(
            "ec2-instance-connect:SendSSHPublicKey",
            InstanceId=instance.id,
            InstanceOSUser=user,
            SSHPublicKey=key_blob(public_key),
        )
