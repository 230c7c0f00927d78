"""What follows from an attempt that has ended on all of its nodes. Pure."""

from __future__ import annotations

from dataclasses import dataclass

from muster.autoscaler.jobs.model import Attempt, Job, Rank, StopCause
from muster.status import JobState
from muster.updater.jobs import RunCause

SPOT_RERUNS = 10  # for each job, beside its retries
TIMEOUT_CODE = 124  # as from timeout(1)


@dataclass(frozen=True)
class Outcome:
    state: JobState  # queued, if it runs again
    reason: str = ""
    exit_code: int | None = None
    lost_to_spot: bool = False


def has_succeeded(rank: Rank) -> bool:
    return rank.end is not None and rank.end.cause is RunCause.EXITED and rank.end.exit_code == 0


def judge(job: Job, attempt: Attempt) -> Outcome:
    """Return the outcome. A lost node comes before any exit code, since its peers fail when it goes."""
    failed = [(number, rank, rank.end) for number, rank in enumerate(attempt.ranks) if rank.end]
    failed = [entry for entry in failed if not has_succeeded(entry[1])]
    if not failed:
        return Outcome(JobState.SUCCEEDED, exit_code=0)
    if attempt.stop is StopCause.CANCELLED:
        return Outcome(JobState.CANCELLED, "on request, while it ran")
    if any(end.cause is RunCause.TIMED_OUT for _, _, end in failed):
        return Outcome(JobState.FAILED, f"ran past its timeout of {job.spec.timeout_s:g} s", TIMEOUT_CODE)
    failed.sort(key=lambda entry: (entry[2].cause is RunCause.STOPPED, entry[2].time or 0.0))
    spot = [rank for _, rank, end in failed if rank.reclaimed or (rank.spot and end.cause is RunCause.LOST)]
    lost = [rank for _, rank, end in failed if end.cause is RunCause.LOST]
    number, _, first = failed[0]
    if spot and job.spot_reruns < SPOT_RERUNS:
        return Outcome(JobState.QUEUED, f"lost the spot node {spot[0].node_id}", lost_to_spot=True)
    state = JobState.QUEUED if job.retries_used < job.spec.retries else JobState.FAILED
    if spot:
        return Outcome(state, f"lost the spot node {spot[0].node_id}, after {SPOT_RERUNS} reruns for such losses")
    if lost or first.exit_code is None:
        where = (lost or attempt.ranks[number:])[0].node_id if job.spec.nodes else "the head"
        return Outcome(state, f"was cut short on {where}, which restarted, went away or killed the job's supervisor")
    on_rank = f" on rank {number}" if attempt.ranks[1:] else ""
    return Outcome(state, f"exited with code {first.exit_code}{on_rank}", first.exit_code)
