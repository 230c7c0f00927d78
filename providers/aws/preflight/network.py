"""Reads the region's subnets, and decides which ones each node type may use."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from muster.concurrency import in_background, wait_all
from muster.model import Problem
from muster.providers.aws.api import codes
from muster.providers.aws.api.client import AwsClient, Json
from muster.providers.aws.model import NodeTemplate
from muster.providers.base import HEAD_KEY, some_ids
from muster.schemas.config import ProviderConfig


@dataclass(frozen=True)
class Subnet:
    id: str
    vpc: str
    zone: str
    default: bool = False
    gives_public_ip: bool = False
    routed: bool = False  # to an internet gateway
    private_route: bool = False  # a default route that needs no public address, as through NAT; true if unknown
    zone_id: str = ""


@dataclass(frozen=True)
class SubnetChoice:
    subnets: tuple[Subnet, ...] = ()  # best first
    ask_public_ip: tuple[str, ...] = ()
    problems: tuple[Problem, ...] = ()


def read_subnets(aws: AwsClient) -> list[Subnet]:
    subnets = in_background(lambda: aws.rows("ec2:DescribeSubnets", "Subnets"))
    tables = in_background(lambda: _route_tables(aws))
    wait_all(subnets, tables)
    return [
        to_subnet(row, tables.result())
        for row in subnets.result()
        if row.get("State", "available") == "available" and not row.get("Ipv6Native")
    ]


def _route_tables(aws: AwsClient) -> list[Json] | None:
    with codes.ignoring(*codes.DENIED):
        return aws.rows("ec2:DescribeRouteTables", "RouteTables")
    return None


def to_subnet(row: Json, tables: Sequence[Json] | None) -> Subnet:
    gives = bool(row.get("MapPublicIpOnLaunch"))
    links = [(link, table) for table in tables or () for link in table.get("Associations", ())]
    own = [table for link, table in links if link.get("SubnetId") == row["SubnetId"]]
    main = [table for link, table in links if link.get("Main") and table.get("VpcId") == row["VpcId"]]
    routes = [
        route for table in (own or main)[:1] for route in table.get("Routes", ()) if route.get("State") != "blackhole"
    ]
    public = [route for route in routes if route.get("GatewayId", "").startswith("igw-")]
    private = [route for route in routes if route not in public and route.get("DestinationCidrBlock") == "0.0.0.0/0"]
    known = bool(own or main)  # the tables of a shared VPC may be hidden
    return Subnet(
        id=row["SubnetId"],
        vpc=row["VpcId"],
        zone=row["AvailabilityZone"],
        default=bool(row.get("DefaultForAz")),
        gives_public_ip=gives,
        routed=bool(public) if known else gives,
        private_route=bool(private) or not known,
        zone_id=row.get("AvailabilityZoneId", ""),
    )


def named_subnets(node: NodeTemplate) -> list[str]:
    settings = node.settings
    on_interfaces = [entry["SubnetId"] for entry in settings.get("NetworkInterfaces") or () if entry.get("SubnetId")]
    single = [settings["SubnetId"]] if settings.get("SubnetId") else []
    return on_interfaces[:1] or list(settings.get("SubnetIds") or ()) or single


def needs_public_ip(provider: ProviderConfig, key: str) -> bool:
    return not provider.use_internal_ips or (key == HEAD_KEY and provider.use_external_head_ip)


def choose_vpc(
    node_templates: Mapping[str, NodeTemplate],
    subnets: Sequence[Subnet],
    of_groups: Sequence[str],
    provider: ProviderConfig,
) -> str | Problem:
    """Choose the VPC of types that name no subnet: that of the file's subnets, else its groups, else the default."""
    vpcs = {subnet.id: subnet.vpc for subnet in subnets}
    named = [vpcs[name] for node in node_templates.values() for name in named_subnets(node) if name in vpcs]
    if chosen := [*named, *of_groups, *(subnet.vpc for subnet in subnets if subnet.default)]:
        return chosen[0]
    public = needs_public_ip(provider, HEAD_KEY)
    usable = sorted({subnet.vpc for subnet in subnets if subnet.routed or subnet.gives_public_ip or not public})
    if len(usable) == 1:
        return usable[0]
    others = f"several others could serve ({', '.join(usable)})" if usable else "no other has a usable subnet"
    fix = f"Set SubnetIds in node_config, or run: aws ec2 create-default-vpc --region {provider.region}"
    return Problem("error", "no_vpc", "provider.region", f"{provider.region} has no default VPC, and {others}", fix)


def choose_subnets(
    node: NodeTemplate, key: str, subnets: Sequence[Subnet], vpc: str, provider: ProviderConfig
) -> SubnetChoice:
    by_id = {subnet.id: subnet for subnet in subnets}
    named = named_subnets(node)
    if unknown := [name for name in named if name not in by_id]:
        message = f"{provider.region} has no available IPv4 subnet {', '.join(unknown)}"
        return _refused(node, "no_such_subnet", message, "Check the id, the region and the account.")
    placement, zone_names = node.settings.get("Placement", {}), {one.zone_id: one.zone for one in subnets}
    zone_id = placement.get("AvailabilityZoneId")
    pinned = placement.get("AvailabilityZone") or (zone_id and zone_names.get(zone_id, zone_id))
    # An interface is tied to its one subnet, whatever zones the file prefers.
    zones = (pinned,) if pinned else () if named and node.settings.get("NetworkInterfaces") else provider.zones
    pool = [by_id[name] for name in named] or _of_vpc(subnets, vpc, provider.region, zones)
    if zones:
        pool = sorted((subnet for subnet in pool if subnet.zone in zones), key=lambda subnet: zones.index(subnet.zone))
    if not pool:
        where = ", ".join(zones) or provider.region
        message = f"none of {'its subnets' if named else f'the subnets of {vpc}'} is in {where}"
        return _refused(node, "no_subnet", message, "Change provider.availability_zone, or SubnetIds.")
    if not needs_public_ip(provider, key):
        choice = _private_subnets(node, pool, bool(named))
        return _without_addresses(node, choice, bool(named)) if provider.connect == "ssm" else choice
    return _public_subnets(node, key, pool, bool(named))


def _of_vpc(subnets: Sequence[Subnet], vpc: str, region: str, zones: Collection[str]) -> list[Subnet]:
    """List a VPC's subnets, best first. Local and Wavelength zones cost more, so they are used only by name."""
    ordinary = re.compile(re.escape(region) + "[a-z]")
    inside = [one for one in subnets if one.vpc == vpc and (one.zone in zones or ordinary.fullmatch(one.zone))]
    return sorted(inside, key=lambda subnet: (not subnet.default, subnet.zone, subnet.id))


def _private_subnets(node: NodeTemplate, pool: Sequence[Subnet], named: bool) -> SubnetChoice:
    """Choose among subnets for nodes that are not asked a public address. The file's own list is kept as it is."""
    asked = (node.settings.get("NetworkInterfaces") or [{}])[0].get("AssociatePublicIpAddress")
    closed = [
        one
        for one in pool
        if not one.private_route and not (one.routed and (one.gives_public_ip if asked is None else asked))
    ]
    if not closed or (not named and len(closed) < len(pool)):
        return SubnetChoice(tuple(one for one in pool if one not in closed))
    return SubnetChoice(tuple(pool), problems=(_no_way_out(node, closed),))


def _without_addresses(node: NodeTemplate, choice: SubnetChoice, named: bool) -> SubnetChoice:
    """Prefer subnets that give no public address unasked, and warn if the nodes will get one all the same."""
    if choice.problems or "AssociatePublicIpAddress" in (node.settings.get("NetworkInterfaces") or [{}])[0]:
        return choice
    giving = [one.id for one in choice.subnets if one.gives_public_ip]
    if not giving or (not named and len(giving) < len(choice.subnets)):
        return SubnetChoice(tuple(one for one in choice.subnets if not one.gives_public_ip))
    message = f"its nodes get a public address from {some_ids(giving)}, though Session Manager needs none"
    fix = "Name private subnets in SubnetIds, or accept the address with provider.use_internal_ips: false."
    return SubnetChoice(choice.subnets, problems=(node.problem("warning", "public_ip", "node_config", message, fix),))


def _no_way_out(node: NodeTemplate, closed: Sequence[Subnet]) -> Problem:
    message = f"there is no route out of {some_ids([one.id for one in closed])} for a node with no public address"
    fix = "Name subnets with a NAT gateway in SubnetIds, unless endpoints or a proxy reach EC2 and a package index."
    return node.problem("warning", "no_route_out", "node_config.SubnetIds", message, fix)


def _public_subnets(node: NodeTemplate, key: str, pool: Sequence[Subnet], named: bool) -> SubnetChoice:
    public = [subnet for subnet in pool if subnet.routed] or [subnet for subnet in pool if subnet.gives_public_ip]
    interfaces = node.settings.get("NetworkInterfaces") or [{}]
    fix = "Use a public subnet, or set provider.use_internal_ips: true if this machine can reach private addresses."
    if named and key != HEAD_KEY:  # the head reaches workers by their private addresses
        public = list(pool)
    elif not public and not interfaces[0].get("AssociatePublicIpAddress"):
        return _refused(node, "private_subnet", "none of its subnets is public, so it could not be reached", fix)
    chosen = tuple(public or pool)
    problems = []
    if key == HEAD_KEY and (len(interfaces) > 1 or interfaces[0].get("AssociatePublicIpAddress") is False):
        message = "with these NetworkInterfaces, EC2 gives the head no public address"
        fix = "Give the head one interface with a public address, or set provider.use_internal_ips: true."
        problems.append(node.problem("warning", "no_public_ip", "node_config.NetworkInterfaces", message, fix))
    elif key == HEAD_KEY and not chosen[0].routed:
        message = f"{chosen[0].id} has no route to an internet gateway, so SSH to the head may time out"
        problems.append(node.problem("warning", "private_subnet", "node_config", message, fix))
    elif closed := [one for one in chosen if not (one.routed or one.private_route)]:
        problems.append(_no_way_out(node, closed))
    ask = tuple(subnet.id for subnet in chosen if subnet.routed and not subnet.gives_public_ip)
    return SubnetChoice(chosen, ask, tuple(problems))


def _refused(node: NodeTemplate, code: str, message: str, fix: str) -> SubnetChoice:
    key = next((f".{key}" for key in ("NetworkInterfaces", "SubnetIds") if key in node.node_type.node_config), "")
    return SubnetChoice(problems=(node.problem("error", code, f"node_config{key}", message, fix),))
