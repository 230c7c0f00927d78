"""The commands that work on a running cluster's nodes, and its files."""

import json
import signal
import sys
import tarfile

import pytest

from tests.e2e.daily import FETCH, QUICK, Project, Terminal
from tests.e2e.harness import MUSTER, wait_for


@pytest.fixture(scope="module")
def project(make_module_cloud):
    project = Project(
        make_module_cloud(**QUICK),
        file_mounts={"~/app": "./app"},
        rsync_exclude=["*.secret"],
        cluster_synced_files=["~/made"],
        file_mounts_sync_continuously=True,
        head_setup_commands=["mkdir ~/made && echo by the head >~/made/note"],
        worker_setup_commands=["cp ~/made/note ~/seen"],
    )
    project.write("app/é ü.txt", "one")
    project.write("app/a.secret", "kept back")
    started = project.run("exec", "--start", "echo $MUSTER_NODE_ROLE")
    assert started.stdout == "head\n"
    return project


@pytest.fixture
def terminal(project):
    terminal = Terminal(project.cloud)
    yield terminal
    terminal.close()


def test_the_heads_files_reach_workers_at_first_and_from_then_on(project):
    assert project.on(project.worker, "cat seen; ls app") == "by the head\né ü.txt"
    project.on(project.head, "echo later >made/more; echo later >app/more")
    project.until(project.worker, "test -e made/more -a -e app/more && echo yes")


def test_rsync_up_and_down(project):
    project.write("app/é ü.txt", "second")
    assert "1 file" in project.run("rsync-up").said
    assert project.on_all("cat app/*.txt") == ["second"] * 2
    project.write("data/a", "a")
    project.run("rsync-up", "data/", "/opt/some data", "--all-nodes")
    assert project.on_all("cat '/opt/some data/a'") == ["a"] * 2
    project.run("rsync-down", "~/made/n*", "back/")
    assert (project.cloud.cwd / "back/note").read_text() == "by the head\n"


def test_rsync_up_refuses_a_broken_exclude(project, monkeypatch):
    monkeypatch.setitem(project.file, "rsync_exclude", {"*.secret": None})
    assert project.run("rsync-up", check=False).returncode == 2
    assert project.on(project.head, "ls app/*.secret") == ""


def test_exec(project):
    done = project.run("exec", "cat; echo err >&2; exit 7", input="in", check=False)
    assert (done.returncode, done.stdout, done.stderr) == (7, "in", "err\n")
    head_ip = project.cloud.instances("head")[0]["private_ip"]
    told = project.run("exec", "--node", project.worker, "echo $MUSTER_NODE_ID $MUSTER_NODE_ROLE $MUSTER_HEAD_IP")
    assert told.stdout == f"{project.worker} worker {head_ip}\n"
    both = project.run("exec", "--all-nodes", "echo $MUSTER_NODE_ROLE; test $MUSTER_NODE_ROLE = head", check=False)
    assert (both.returncode, sorted(line.split()[-1] for line in both.stdout.splitlines())) == (1, ["head", "worker"])


def test_submit(project):
    project.write("job.py", "import sys; print(sys.argv[1:]); sys.exit(3)")
    done = project.run("submit", "job.py", "--", "a b", "$HOME", check=False)
    assert (done.returncode, done.stdout) == (3, "['a b', '$HOME']\n")


def test_a_forwarded_port_and_ctrl_c(project):
    server = project.spawn("exec", "-p", "9001:8001", "python3 -m http.server -b 127.0.0.1 -d made 8001")
    wait_for(lambda: "Serving" in server.stdout)
    assert "by the head" in project.cloud.run([sys.executable, "-c", FETCH, "http://127.0.0.1:9001/note"]).stdout
    server.send_signal(signal.SIGINT)
    assert server.wait().returncode == 130
    assert project.on(project.head, "pgrep -f 'http[.]server'") == ""


def test_attach_is_a_real_terminal(project, terminal):
    terminal.type(f"{MUSTER} attach cluster.yaml; echo left with $?")
    terminal.expect("ubuntu@")
    terminal.resize(90, 25)
    terminal.type("until [ $(tput cols) = 90 ]; do sleep 0.1; done; sh -c 'stty size; exec sleep 600'")
    terminal.expect("25 90")
    terminal.keys("C-c")
    terminal.expect("^C")
    terminal.type("exit 5")
    terminal.expect("left with 5")


@pytest.mark.parametrize(("program", "prefix"), [("tmux", "C-b"), ("screen", "C-a")])
def test_a_detached_job_can_be_joined(project, terminal, program, prefix):
    started = project.run("exec", f"--{program}", "echo result $((6 * 7))")
    log = started.said.split("output: ")[1].split()[0]
    project.until(project.head, f"grep 'exit code 0' {log}")
    terminal.type(f"{MUSTER} attach cluster.yaml --{program}; echo left with $?")
    terminal.expect("result 42")
    terminal.keys(prefix, "d")
    terminal.expect("left with 0")
    project.on(project.head, "tmux kill-server; screen -X quit")


def test_monitor_reconnects(project):
    monitor = project.spawn("monitor")
    wait_for(lambda: "has joined" in monitor.stdout)
    project.on(project.head, "kill $(pgrep -u ubuntu ^sshd); echo while away >>.muster/monitor/monitor.log")
    wait_for(lambda: "while away" in monitor.stdout)
    monitor.send_signal(signal.SIGINT)
    assert monitor.wait().stdout.count("has joined") == 1


def test_ssh_config_serves_openssh(project):
    project.write("ssh.conf", project.run("ssh-config").stdout)
    for host, node in (("daily", project.head), (f"daily-{project.worker}", project.worker)):
        said = project.cloud.run(["ssh", "-F", "ssh.conf", "-o", "BatchMode=yes", host, "hostname"]).stdout
        assert said.strip() == project.on(node, "hostname")


def test_a_dump_holds_every_node_and_no_secret(project):
    secrets = json.loads(project.on(project.head, "cat .muster/monitor/secrets.json"))
    project.on(project.head, f"echo {secrets['token']} >>.muster/agent/setup.log")
    project.run("cluster-dump", "-o", "dump.tar.gz")
    with tarfile.open(project.cloud.cwd / "dump.tar.gz") as archive:
        files = {entry.name: archive.extractfile(entry).read() for entry in archive if entry.isfile()}
    assert all(any(node in name and "setup.log" in name for name in files) for node in project.ids())
    for secret in (secrets["token"], secrets["uplink"], secrets["head_key_private"].splitlines()[2]):
        assert not any(secret.encode() in data for data in files.values())


def test_stop_ends_the_cluster_with_the_laptop_gone(project):
    project.file["provider"]["cache_stopped_nodes"] = False
    project.up()
    job = project.spawn("exec", "--stop", "touch began; until [ -e gate ]; do sleep 0.1; done")
    project.until(project.head, "ls began")
    job.kill()
    project.on(project.head, "touch gate")
    wait_for(lambda: not project.cloud.instances(), 120, "the cluster to end")
