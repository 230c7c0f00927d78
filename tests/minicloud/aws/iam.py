"""What IAM refuses and moto does not, and how long EC2 takes to learn of an instance profile."""

import json
import re
import time

from moto.iam import models

from tests.minicloud.aws import account, wire
from tests.minicloud.aws.call import Refusal, refuse_if

NAME_LENGTHS = {"RoleName": 64, "InstanceProfileName": 128, "PolicyName": 128}
INLINE_POLICY_CHARACTERS = 10240
SPOT_ROLE_NAME = "AWSServiceRoleForEC2Spot"


class Iam:
    def __init__(self, knobs):
        self.knobs = knobs
        self._changed = {}  # profile name to when it was made or got its role
        models.SERVICE_NAME_CONVERSION["spot"] = "EC2Spot"

    def answer(self, call):
        _check(call)
        response = wire.forward(call)
        if call.action in ("CreateInstanceProfile", "AddRoleToInstanceProfile") and response.status_code == 200:
            self._changed[call.params["InstanceProfileName"]] = time.time()
        return response

    def profile_for_ec2(self, reference):
        profile = account.profile(reference)
        if profile is None or time.time() - self._changed.get(profile.name, 0) < self.knobs.iam_s:
            field, word = ("Arn", "ARN") if "Arn" in reference else ("Name", "name")
            where = f"Value ({reference.get(field)}) for parameter iamInstanceProfile.{field.lower()}"
            raise Refusal("InvalidParameterValue", f"{where} is invalid. Invalid IAM Instance Profile {word}")
        message = f"IAM Instance Profile {profile.name} has no associated IAM Roles"
        refuse_if(not profile.roles, "InvalidParameterValue", message)
        return profile


def trusts_ec2(role):
    statements = json.loads(role.assume_role_policy_document)["Statement"]
    return any(
        statement["Effect"] == "Allow" and '"ec2.amazonaws.com"' in json.dumps(statement.get("Principal"))
        for statement in (statements if isinstance(statements, list) else [statements])
    )


def _check(call):
    params, iam = call.params, account.iam()
    for name, length in NAME_LENGTHS.items():
        valid = re.fullmatch(rf"[\w+=,.@-]{{1,{length}}}", params.get(name, "absent"), re.ASCII)
        refuse_if(not valid, "ValidationError", f"{name} must be at most {length} of the characters [\\w+=,.@-]")
    for tag in params.get("Tags", []):
        valid = re.fullmatch(r"[\w\s.:/=+@-]{1,128}", tag["Key"]) and re.fullmatch(
            r"[\w\s.:/=+@-]{0,256}", tag["Value"]
        )
        refuse_if(not valid, "ValidationError", f"The tag {tag['Key']} is too long or holds a forbidden character")
    if call.action == "CreateRole":
        _check_unused("Role", params["RoleName"], [role.name for role in iam.roles.values()])
    elif call.action == "CreateInstanceProfile":
        _check_unused("Instance Profile", params["InstanceProfileName"], iam.instance_profiles)
    elif call.action == "CreateServiceLinkedRole" and params["AWSServiceName"] == "spot.amazonaws.com":
        message = f"Service role name {SPOT_ROLE_NAME} has been taken in this account, please try a different suffix."
        refuse_if(account.role(SPOT_ROLE_NAME), "InvalidInput", message)
    elif call.action == "PutRolePolicy" and (role := account.role(params["RoleName"])):
        documents = role.policies | {params["PolicyName"]: params["PolicyDocument"]}
        size = len("".join("".join(documents.values()).split()))
        message = f"Maximum policy size of {INLINE_POLICY_CHARACTERS} bytes exceeded for role {role.name}"
        refuse_if(size > INLINE_POLICY_CHARACTERS, "LimitExceeded", message)


def _check_unused(kind, name, names):
    refuse_if(name.lower() in map(str.lower, names), "EntityAlreadyExists", f"{kind} with name {name} already exists.")
