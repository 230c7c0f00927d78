"""The jobs that `ray job submit` has made, which Ray's dashboard keeps in the key-value store."""

from __future__ import annotations

import json

from muster.engines.ray.gcs import Gcs
from muster.status import JobState, JobStatus

LONGEST_TEXT = 200

_KEY = b"_ray_internal_job_info_"
_NAMESPACE = b"job"
_STATES = {
    "PENDING": JobState.QUEUED,
    "RUNNING": JobState.RUNNING,
    "SUCCEEDED": JobState.SUCCEEDED,
    "FAILED": JobState.FAILED,
    "STOPPED": JobState.CANCELLED,
}


class Submissions:
    def __init__(self, gcs: Gcs) -> None:
        self._gcs = gcs
        self._finished: dict[bytes, JobStatus] = {}  # which are not read again

    def read(self) -> list[JobStatus]:
        known = self._finished
        jobs = {
            key: known.get(key) or _parse(key, self._gcs.get(key, _NAMESPACE))
            for key in self._gcs.keys(_KEY, _NAMESPACE)
        }
        self._finished = {key: job for key, job in jobs.items() if job and job.state.is_final}
        return [job for job in jobs.values() if job]


def _parse(key: bytes, stored: bytes) -> JobStatus | None:
    """Return a job, or None if what is stored is not one: any driver can write these keys."""
    job_id = key.removeprefix(_KEY).decode(errors="replace")
    try:
        info = json.loads(stored)
        state, submitted = _STATES[info["status"]], float(info.get("start_time") or 0) / 1000
        code = info.get("driver_exit_code")
        return JobStatus(
            job_id,
            "",
            state,
            str(info.get("message") or "").partition("\n")[0][:LONGEST_TEXT] if state is JobState.FAILED else "",
            None if code is None else int(code),
            attempts=1,
            command=str(info.get("entrypoint") or "")[:LONGEST_TEXT],
            submitted=submitted,
            started=None if state is JobState.QUEUED else submitted,
            ended=float(info["end_time"]) / 1000 if info.get("end_time") else None,
            kind="ray",
            hint="It is one of Ray's own: use `ray job logs` or `ray job stop`.",
        )
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
