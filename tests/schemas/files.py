"""Writes cluster files into the current folder and checks them."""

from pathlib import Path

from muster.schemas.loading import Overrides, check

ROOT = Path(__file__).parents[2]
EXAMPLES = sorted((ROOT / "example-configs").glob("*.yaml"))
AWS = "provider: {type: aws, region: us-west-2}\n"
LOCAL = "provider: {type: local, head_ip: a, worker_ips: [b, c]}\n"
EMBEDDED = "provider: {type: embedded}\n"


def write(content):
    path = Path("cluster.yaml")
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def checked(content, launching=False, **overrides):
    return check(write(content), Overrides(**overrides), launching=launching)


def config(content, **overrides):
    result = checked(content, **overrides)
    assert result.config, result.problems
    return result.config


def provider(keys):
    return f"provider: {{type: aws, region: us-west-2, {keys}}}\n"


def typed(worker="", ec2="", head=""):
    """A head on line 4 and a worker type `w` on line 5, each with more keys in flow style."""
    return (
        f"{AWS}head_node_type: h\navailable_node_types:\n"
        f"  h: {{node_config: {{InstanceType: m5.large}}, {head}}}\n"
        f"  w: {{node_config: {{InstanceType: m5.large, {ec2}}}, {worker}}}\n"
    )


def runs(steps):
    return [step.run for step in steps]
