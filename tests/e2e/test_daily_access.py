"""Ways to the head: private addresses, proxies, keys, other machines. One cluster, whose file changes."""

import copy
import sys

import pytest

from tests.e2e.daily import QUICK, Project, Terminal
from tests.e2e.harness import MUSTER, wait_for

# Stands in for a bastion or Session Manager: `proxy.py ADDRESS PORT NAME`.
PROXY = """\
import os, socket, sys, threading
print(sys.argv[3], file=open("dialled", "a"), flush=True)
link = socket.create_connection((sys.argv[1], int(sys.argv[2])))
def send():
    while data := os.read(0, 65536): link.sendall(data)
    os._exit(0)
threading.Thread(target=send, daemon=True).start()
while data := link.recv(65536): sys.stdout.buffer.write(data); sys.stdout.buffer.flush()
"""


@pytest.fixture(scope="module")
def cluster(make_module_cloud):
    project = Project(make_module_cloud(**QUICK, vpn=1), auth={"ssh_user": "ubuntu", "ssh_private_key": "./key"})
    project.file["provider"] |= {"use_internal_ips": True, "use_external_head_ip": True}
    project.cloud.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "key"])
    project.up()
    return project


@pytest.fixture
def project(cluster, tmp_path):
    """As from another machine, which has only the file and the key."""
    project = Project(cluster.cloud, copy.deepcopy(cluster.file))
    project.env = {"MUSTER_HOME": cluster.cloud.home / tmp_path.name}
    return project


def test_a_second_machine_needs_only_the_key(project):
    before = project.ids()
    project.file["worker_setup_commands"] = ["touch from-afar"]
    project.up()
    assert (project.ids(), project.run("exec", "--node", project.worker, "ls").stdout) == (before, "from-afar\n")


def test_which_addresses_are_used(project):
    head, worker = project.cloud.instances("head")[0], project.cloud.instances("worker")[0]
    assert project.run("get-head-ip").stdout.strip() == head["public_ip"]
    assert project.run("get-worker-ips").stdout.strip() == worker["private_ip"]
    project.file["provider"]["use_external_head_ip"] = False
    assert project.run("exec", "echo $SSH_CONNECTION").stdout.split()[2] == head["private_ip"]


@pytest.mark.parametrize("by_id", [False, True])
def test_a_proxy_command(project, by_id):
    head = project.cloud.instances("head")[0]
    project.write("proxy.py", PROXY)
    dialled = project.write("dialled", "")
    project.file["provider"]["use_external_head_ip"] = False
    proxy = f"{sys.executable} proxy.py {head['public_ip']} %p %h"
    project.file["auth"] |= {"ssh_proxy_command": proxy, "ssh_proxy_use_node_id": by_id}
    assert project.run("exec", "--node", project.worker, "echo $MUSTER_NODE_ROLE").stdout == "worker\n"
    project.write("ssh.conf", project.run("ssh-config").stdout)
    project.cloud.run(["ssh", "-F", "ssh.conf", "-o", "BatchMode=yes", "daily", "true"])
    assert dialled.read_text().split() == [head["id"] if by_id else head["private_ip"]] * 2


def test_a_key_with_a_passphrase(project):
    project.cloud.run(["sh", "-c", "cp -p key locked && ssh-keygen -q -p -N sesame -f locked"])
    project.file["auth"]["ssh_private_key"] = "./locked"
    refused = project.run("exec", "true", check=False)
    assert refused.returncode == 255 and "passphrase" in refused.said
    with_agent = f"ssh-add -q key && {MUSTER} exec cluster.yaml whoami"
    assert project.cloud.run(["ssh-agent", "sh", "-c", with_agent]).stdout == "ubuntu\n"
    terminal = Terminal(project.cloud)
    terminal.type(f"{MUSTER} exec cluster.yaml 'echo in as $USER'")
    terminal.expect("Passphrase for")
    terminal.type("sesame")
    terminal.expect("in as ubuntu")
    assert "sesame" not in terminal.screen() and terminal.screen().count("Passphrase") == 1
    terminal.close()


def test_ssh_cidrs_follow_the_file(project):
    def open_to():
        groups = project.cloud.client("ec2").describe_security_groups()["SecurityGroups"]
        rules = [rule for group in groups if "muster" in group["GroupName"] for rule in group["IpPermissions"]]
        return {block["CidrIp"] for rule in rules for block in rule["IpRanges"]}

    source = project.run("exec", "echo $SSH_CONNECTION").stdout.split()[0]
    project.file["provider"]["ssh_cidrs"] = [f"{source}/32"]
    assert f"open SSH to {source}/32" in project.up().said
    assert open_to() == {f"{source}/32"}


def test_a_changed_host_key_is_refused(project):
    key = "/etc/ssh/ssh_host_ed25519_key"
    project.on(project.head, f"sudo sh -c 'rm {key}*; ssh-keygen -q -t ed25519 -N \"\" -f {key}'")
    for refused in (project.run("exec", "touch reached", check=False), project.up(check=False)):
        assert refused.returncode and "not the one on record" in refused.said
    assert project.on(project.head, "ls reached") == ""


def test_without_the_key_the_cloud_is_enough(project):
    project.file["auth"]["ssh_private_key"] = "./absent"
    assert project.head in project.run("status", "--json", check=False).stdout
    assert "daily" in project.cloud.muster("ls", "--region", "us-west-2", env=project.env).stdout
    project.run("down", "-y", "--terminate")
    wait_for(lambda: not project.cloud.instances())
