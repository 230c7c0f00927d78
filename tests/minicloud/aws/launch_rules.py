"""What EC2 refuses in a RunInstances request, or in tags, whatever the account holds. Pure."""

import base64
import binascii

from tests.minicloud.aws.call import Refusal, refuse_if, tags_by_kind

TAGGABLE_AT_LAUNCH = {"instance", "volume", "network-interface"}
USER_DATA_BYTES = 16384
INVALID, CLASH = "InvalidParameterValue", "InvalidParameterCombination"


def market_of(params):
    return params.get("InstanceMarketOptions", {}).get("MarketType", "on-demand")


def subnet_id(params):
    return params.get("SubnetId") or next((i.get("SubnetId") for i in params.get("NetworkInterfaces", [])), None)


def group_ids(params):
    on_interfaces = [
        group for interface in params.get("NetworkInterfaces", []) for group in interface.get("Groups", [])
    ]
    return [*params.get("SecurityGroupIds", []), *on_interfaces]


def check_launch(params):
    token = params.get("ClientToken", "")
    refuse_if(len(token) > 64 or not token.isascii(), INVALID, "ClientToken must be at most 64 ASCII characters")
    refuse_if(not 1 <= params["MinCount"] <= params["MaxCount"], INVALID, "MinCount must be from 1 to MaxCount")
    refuse_if(not params.get("ImageId"), "MissingParameter", "The request must contain the parameter ImageId")
    _check_launch_tags(params)
    _check_interfaces(params)
    _check_user_data(params.get("UserData", ""))
    _check_options(params)
    if market_of(params) == "spot":
        _check_spot(params)


def check_tags(tags):
    keys = [tag.get("Key", "") for tag in tags]
    refuse_if(len(tags) > 50, "TagLimitExceeded", "The maximum number of Tags for a resource has been reached.")
    refuse_if(len(set(keys)) < len(keys), INVALID, "Duplicate tag key specified")
    for key, tag in zip(keys, tags, strict=True):
        refuse_if(not 1 <= len(key) <= 127, INVALID, "Tag keys must have from 1 to 127 characters")
        refuse_if(len(tag.get("Value", "")) > 256, INVALID, "Tag value exceeds the maximum length of 256 characters")
        refuse_if(
            key.lower().startswith("aws:"), INVALID, "Tag keys starting with 'aws:' are reserved for internal use"
        )


def check_tag_specifications(params, allowed):
    kinds = [spec.get("ResourceType") for spec in params.get("TagSpecifications", [])]
    refuse_if(len(set(kinds)) < len(kinds), INVALID, "The same resource type may not be specified more than once")
    for kind, spec in zip(kinds, params.get("TagSpecifications", []), strict=True):
        refuse_if(kind not in allowed, INVALID, f"'{kind}' is not a valid taggable resource type for this operation.")
        refuse_if(not spec.get("Tags"), INVALID, "Tag specification must have at least one tag")
        check_tags(spec["Tags"])


def _check_launch_tags(params):
    spot_request = {"spot-instances-request"} if market_of(params) == "spot" else set()
    check_tag_specifications(params, TAGGABLE_AT_LAUNCH | spot_request)
    if params.get("MetadataOptions", {}).get("InstanceMetadataTags") == "enabled":
        for key in tags_by_kind(params).get("instance", {}):
            refuse_if("/" in key or " " in key, INVALID, f"'{key}' is not a valid tag key for instance metadata")


def _check_interfaces(params):
    interfaces = params.get("NetworkInterfaces", [])
    for name in ("SubnetId", "SecurityGroupIds", "SecurityGroups", "PrivateIpAddress"):
        message = f"Network interfaces and an instance-level {name} may not be specified on the same request"
        refuse_if(interfaces and params.get(name), CLASH, message)
    message = "The parameter groupName cannot be used with the parameter subnet"
    refuse_if(params.get("SecurityGroups") and params.get("SubnetId"), CLASH, message)
    refuse_if(
        any("DeviceIndex" not in i for i in interfaces), INVALID, "Each network interface requires a device index."
    )
    refuse_if(interfaces and all(i["DeviceIndex"] for i in interfaces), INVALID, "No interface has device index 0")
    message = "The associatePublicIPAddress parameter cannot be specified when launching with multiple interfaces."
    refuse_if(len(interfaces) > 1 and any(i.get("AssociatePublicIpAddress") for i in interfaces), CLASH, message)


def _check_user_data(encoded):
    try:
        size = len(base64.b64decode(encoded, validate=True))
    except binascii.Error:
        raise Refusal("InvalidUserData.Malformed", "Invalid BASE64 encoding of user data.") from None
    refuse_if(size > USER_DATA_BYTES, INVALID, f"User data is limited to {USER_DATA_BYTES} bytes")


def _check_options(params):
    metadata = params.get("MetadataOptions", {})
    refuse_if(not 1 <= metadata.get("HttpPutResponseHopLimit", 1) <= 64, INVALID, "The hop limit must be from 1 to 64")
    refuse_if(metadata.get("HttpTokens", "optional") not in ("optional", "required"), INVALID, "Invalid HttpTokens")
    behavior = params.get("InstanceInitiatedShutdownBehavior", "stop")
    refuse_if(behavior not in ("stop", "terminate"), INVALID, f"Invalid shutdown behavior '{behavior}'")
    profile = params.get("IamInstanceProfile", {})
    refuse_if("Name" in profile and "Arn" in profile, CLASH, "An instance profile takes a name or an ARN, not both")


def _check_spot(params):
    options = params["InstanceMarketOptions"].get("SpotOptions", {})
    persistent = options.get("SpotInstanceType") == "persistent"
    terminates = options.get("InstanceInterruptionBehavior", "terminate") == "terminate"
    refuse_if(persistent == terminates, CLASH, "One-time requests must terminate, and persistent ones must not")
    refuse_if("ValidUntil" in options and not persistent, CLASH, "ValidUntil is for persistent requests only")
    stops = params.get("InstanceInitiatedShutdownBehavior") == "stop"
    refuse_if(stops and not persistent, CLASH, "The shutdown behavior 'stop' is not supported for one-time Spot")
    refuse_if(params.get("DisableApiTermination"), CLASH, "Spot Instances cannot have termination protection")
