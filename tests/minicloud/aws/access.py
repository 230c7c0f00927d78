"""Who is calling, and whether their policies allow the call."""

import dataclasses
import json

from tests.minicloud.aws import account, permissions, policy
from tests.minicloud.aws.call import ACCOUNT, JSON_SERVICES, Refusal


class Access:
    def __init__(self):
        self.user_policy = None  # None: the laptop's user may do anything
        self._sessions = {}  # access key to (instance id, role)

    def issue_key(self, instance_id, role):
        key = f"ASIA{instance_id[2:]}{role.id[-6:]}".upper()
        self._sessions[key] = (instance_id, role)
        return key

    def instance_of(self, call):
        return self._sessions.get(call.access_key, (None, None))[0]

    def check(self, call):
        policies = self._policies(call)
        if policies is None:
            return
        for request in permissions.needs(call):
            if reason := policy.denial(policies, _in_context(call, request)):
                raise self._refusal(call, request, reason)

    def allows(self, call, request):
        policies = self._policies(call)
        return policies is None or policy.denial(policies, _in_context(call, request)) is None

    def _policies(self, call):
        if call.access_key not in self._sessions:
            return None if self.user_policy is None else [self.user_policy]
        _, role = self._sessions[call.access_key]
        if role.id not in account.iam().roles:
            code = "AuthFailure" if call.service == "ec2" else "InvalidClientTokenId"
            raise Refusal(code, "AWS was not able to validate the provided access credentials")
        attached = [
            next(version.document for version in managed.versions if version.is_default)
            for managed in role.managed_policies.values()
        ]
        return [json.loads(text) if isinstance(text, str) else text for text in [*role.policies.values(), *attached]]

    def _refusal(self, call, request, reason):
        caller = f"arn:aws:iam::{ACCOUNT}:user/laptop"
        if call.access_key in self._sessions:
            instance_id, role = self._sessions[call.access_key]
            caller = f"arn:aws:sts::{ACCOUNT}:assumed-role/{role.name}/{instance_id}"
        message = f"User: {caller} is not authorized to perform: {request.action} on resource: {request.resource} "
        if reason == "an explicit deny":
            message += "with an explicit deny in an identity-based policy"
        else:
            message += f"because no identity-based policy allows the {request.action} action"
        denial = {"action": request.action, "resource": request.resource, "reason": reason}
        if call.service == "ec2":
            return Refusal(
                "UnauthorizedOperation", f"You are not authorized to perform this operation. {message}", denial
            )
        return Refusal("AccessDeniedException" if call.service in JSON_SERVICES else "AccessDenied", message, denial)


def _in_context(call, request):
    region = "us-east-1" if call.service == "iam" else call.region  # IAM is global, and lives there
    context = {"aws:RequestedRegion": region, "aws:PrincipalAccount": ACCOUNT, "aws:SecureTransport": True}
    if request.action.startswith("ec2:"):
        context["ec2:Region"] = region
    return dataclasses.replace(request, context=context | request.context)
