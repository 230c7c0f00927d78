"""`job submit`: checks a job, sends its workdir, and asks the monitor to queue it."""

from __future__ import annotations

import contextlib
import dataclasses
import getpass
import os
from collections.abc import Mapping, Sequence

from muster.autoscaler.jobs.checks import check_job, fit_to_cluster
from muster.autoscaler.jobs.model import JobSpec
from muster.autoscaler.requests import SubmitJobRequest
from muster.cluster.client import ClusterClient
from muster.cluster.head import head_files
from muster.cluster.head.requests import ask_monitor, new_request_name
from muster.cluster.jobs import unanswered
from muster.cluster.jobs.head import ANSWER_DEADLINE_S, look_up, on_head, require_monitor
from muster.cluster.jobs.snapshot import send_snapshot, take_snapshot
from muster.cluster.results import count
from muster.concurrency import in_background, outcome
from muster.errors import UsageError
from muster.events import Note
from muster.serde import fingerprint
from muster.status import JobStatus
from muster.updater.jobs import JobRunner
from muster.updater.transport.base import Transport


@dataclasses.dataclass(frozen=True)
class JobOptions:
    """The flags of `job submit`. None means that a flag was not given."""

    name: str
    workdir: str | os.PathLike[str] | None
    env: Mapping[str, str]
    secrets: Sequence[str]
    nodes: int | None
    node_type: str | None
    retries: int
    timeout_s: float | None
    after: str | None
    down: bool


def submit(client: ClusterClient, command: str, options: JobOptions) -> JobStatus:
    """Queue a job, and return once the head has stored it."""
    job, secrets = _to_spec(command, options), _read_secrets(options.secrets)
    check_job(job, secrets)
    folder, workdir = client.store.folder, None if options.workdir is None else os.fspath(options.workdir)
    taking = None if workdir is None else in_background(take_snapshot, workdir, folder / "workdirs", client.report)
    name = ""

    def send(transport: Transport) -> JobStatus:
        nonlocal name
        view = head_files.read_all(transport)
        require_monitor(view)
        spec = dataclasses.replace(fit_to_cluster(job, view.spec.config) if view.spec else job, owner=_user())
        if job.after:
            look_up(transport, view, job.after)
        if taking:
            snapshot = outcome(taking)
            spec = dataclasses.replace(spec, snapshot=snapshot.digest)
            if sent := send_snapshot(JobRunner(transport), snapshot):
                client.report(Note(f"Sent {count(sent, 'file')} of the workdir."))
        if not name:
            fresh = new_request_name(view)
            name = pending.enter_context(unanswered.request_name(folder / "submits", fingerprint(repr(spec)), fresh))
            if name != fresh:
                client.report(Note("The same submit got no answer earlier. If it arrived, this is that job."))
        answer = ask_monitor(transport, view, SubmitJobRequest(spec, secrets), ANSWER_DEADLINE_S, name)
        return look_up(transport, head_files.read_progress(transport, jobs=True), answer["id"])

    with contextlib.ExitStack() as pending:
        return on_head(client, send)


def _to_spec(command: str, options: JobOptions) -> JobSpec:
    for flag, value in (("--type", options.node_type), ("--after", options.after)):
        if value == "":  # an unset shell variable must not start a job in the wrong place or too early
            raise UsageError(f"{flag} is empty.", "Give it a value, or leave it out.")
    if options.nodes is not None and options.nodes < 1:
        raise UsageError(f"--nodes is {options.nodes}.", "Give 1 or more, or leave it out to run on the head.")
    return JobSpec(
        command,
        options.name,
        env={name: str(value) for name, value in options.env.items()},
        secrets=tuple(options.secrets),
        nodes=options.nodes or 0,
        node_type=options.node_type or "",
        retries=options.retries,
        timeout_s=options.timeout_s,
        after=str(options.after or ""),
        down=options.down,
    )


def _read_secrets(names: Sequence[str]) -> Mapping[str, str]:
    for name in names:
        if "=" in name:
            hint = "Export the variable, and give only its name, so that the value stays out of your shell's history."
            raise UsageError(f"--secret {name.partition('=')[0]} has a value after it.", hint)
        if not os.environ.get(name):
            message = f"The secret {name} is not set in this environment, or is empty."
            raise UsageError(message, f"Run `export {name}=...` first.", code="missing_secret")
    return {name: os.environ[name] for name in names}


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return ""
