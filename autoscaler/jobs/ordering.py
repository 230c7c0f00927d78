"""Which queued jobs may have nodes now, and why the others wait. Pure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from muster.autoscaler.jobs.model import Job
from muster.schemas.config import ClusterConfig

MOST_HEAD_JOBS = 32  # running at once


@dataclass
class JobSchedule:
    """Every queued job is in exactly one of these."""

    starting: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by job: its workers, or none for the head
    short: list[Job] = field(default_factory=list)  # within the limits, so nodes are to be bought or freed for them
    waiting: dict[str, str] = field(default_factory=dict)  # by job: why


def schedule_jobs(jobs: Sequence[Job], config: ClusterConfig, free: Mapping[str, Sequence[str]]) -> JobSchedule:
    """Go through the jobs in order. None overtakes an earlier one that waits for the same thing.

    `free` has the ids of the workers that could be taken now, by type.
    """
    schedule = JobSchedule()
    taken: Counter[str] = Counter()  # by type; the head counts under no name
    for job in jobs:
        taken[job.spec.node_type] += (job.spec.nodes or 1) if job.attempt else 0
    left = {name: list(ids) for name, ids in free.items()}
    first_over: dict[str | None, str] = {}  # the first job that a type's limit, or else the cluster's, holds back
    for job in (job for job in jobs if not job.attempt):
        name, count = job.spec.node_type, job.spec.nodes
        if job.spec.after:
            schedule.waiting[job.id] = f"waiting for job {job.spec.after}"
        elif why := _over_limit(job, config, taken, first_over):
            schedule.waiting[job.id] = why
        else:
            taken[name] += count or 1
            ids = left.get(name, [])
            if len(ids) >= count:
                schedule.starting[job.id], left[name] = tuple(ids[:count]), ids[count:]
            else:
                schedule.short.append(job)
                left[name] = []
    return schedule


def _over_limit(job: Job, config: ClusterConfig, taken: Counter[str], first_over: dict[str | None, str]) -> str:
    name, count = job.spec.node_type, job.spec.nodes
    if not count:
        return f"the head is running {MOST_HEAD_JOBS} jobs, which is its limit" if taken[""] >= MOST_HEAD_JOBS else ""
    if earlier := first_over.get(name) or first_over.get(None):
        return f"waiting behind job {earlier}"
    most = sum(each.max_workers for each in config.worker_types if each.name == name)
    if taken[name] + count > most:
        first_over[name] = job.id
        return f"needs {count} of {name}; earlier jobs have {taken[name]}, and its max_workers is {most}"
    total = sum(max(each.min_workers, taken[each.name] + count * (each.name == name)) for each in config.worker_types)
    if total > config.max_workers:
        first_over[None] = job.id
        return f"needs {count} of {name}; earlier jobs leave no room under the cluster's max_workers"
    return ""
