"""EC2's limits on filters and pages. Pure."""

from tests.minicloud.aws.call import refuse_if

# A listing's action: the field of its result, and the parameter that asks by id.
LISTINGS = {
    "DescribeInstances": ("Reservations", "InstanceIds"),
    "DescribeImages": ("Images", "ImageIds"),
    "DescribeInstanceTypes": ("InstanceTypes", None),
    "DescribeInstanceTypeOfferings": ("InstanceTypeOfferings", None),
    "DescribeRouteTables": ("RouteTables", "RouteTableIds"),
    "DescribeSecurityGroups": ("SecurityGroups", "GroupIds"),
    "DescribeSnapshots": ("Snapshots", "SnapshotIds"),
    "DescribeSpotPriceHistory": ("SpotPriceHistory", None),
    "DescribeSubnets": ("Subnets", "SubnetIds"),
    "DescribeVolumes": ("Volumes", "VolumeIds"),
    "DescribeVpcs": ("Vpcs", "VpcIds"),
}
LARGEST_PAGE = {"DescribeInstanceTypes": 100, "DescribeRouteTables": 100}
ALWAYS_PAGED = ("DescribeInstanceTypes", "DescribeInstanceTypeOfferings")


def check_listing(call):
    values = [value for wanted in call.params.get("Filters", []) for value in wanted.get("Values", [])]
    refuse_if(len(values) > 200, "FilterLimitExceeded", "The maximum number of filter values on a single call is 200")
    refuse_if(any(len(v) > 255 for v in values), "FilterLimitExceeded", "A filter value has at most 255 characters")
    if call.action in LISTINGS and "MaxResults" in call.params:
        by_id, largest = LISTINGS[call.action][1], LARGEST_PAGE.get(call.action, 1000)
        message = f"The parameter {by_id} cannot be used with the parameter maxResults"
        refuse_if(call.params.get(by_id), "InvalidParameterCombination", message)
        message = f"The parameter maxResults must be from 5 to {largest}"
        refuse_if(not 5 <= call.params["MaxResults"] <= largest, "InvalidParameterValue", message)


def page(call, items, forced_size):
    """The items of this page, and the token of the next. A forced size also makes the first page empty."""
    params = call.params
    if params.get(LISTINGS[call.action][1]):
        return items, None
    if forced_size and items and "NextToken" not in params:
        return [], "0"
    natural = LARGEST_PAGE.get(call.action, 1000) if call.action in ALWAYS_PAGED else len(items)
    token = params.get("NextToken", "0")
    refuse_if(not token.isdigit(), "InvalidPaginationToken", f"Invalid token: {token}")
    end = int(token) + min(params.get("MaxResults", natural), int(forced_size) or natural or 1)
    return items[int(token) : end], str(end) if end < len(items) else None
