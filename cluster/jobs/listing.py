"""`job ls`: reads the head's queue, and the records of finished jobs."""

from __future__ import annotations

from muster import serde
from muster.autoscaler.jobs.model import RECORDS_DIR, JobRecord, Queue
from muster.cluster.client import ClusterClient
from muster.cluster.head import head_files
from muster.cluster.jobs.head import MONITOR_IS_DOWN, START_THE_MONITOR, look_up
from muster.cluster.results import JobList
from muster.events import Note
from muster.status import JobStatus
from muster.updater.transport.base import Transport


def list_jobs(client: ClusterClient, *, everything: bool) -> JobList:
    with client.reach() as head:
        view = head_files.read_progress(head.transport, jobs=True)
        queue = view.queue or Queue()
        if view.live_status is None:
            client.report(Note(f"{MONITOR_IS_DOWN} {START_THE_MONITOR}", warning=True))
        if not everything:
            return JobList(queue.listing(), queue.older)
        finished = {record.status.id: record for record in (*queue.recent, *_all_records(head.transport))}
        queue.recent, queue.jobs = list(finished.values()), [job for job in queue.jobs if job.id not in finished]
        return JobList(queue.listing(), queue.older)


def get_job(client: ClusterClient, wanted: str) -> JobStatus:
    with client.reach() as head:
        return look_up(head.transport, head_files.read_progress(head.transport, jobs=True), wanted)


def _all_records(transport: Transport) -> list[JobRecord]:
    lines = transport.run(f"find {RECORDS_DIR} -name '[0-9]*.json' -exec grep -h '' {{}} +", timeout=None).stdout
    return [record for line in lines.splitlines() if (record := serde.try_loads(JobRecord, line))]
