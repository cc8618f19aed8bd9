"""What an admin sees of a job: whose it is and how it stands, and nothing that it says."""

from typing import NamedTuple

import msgspec

from shared.errors import Code
from shared.queue.job_queue import JobQueue

# Past this size a request is not fetched for its date. Its age then counts from when it was last queued.
_LARGEST_READ = 64 * 1024


class _Dated(msgspec.Struct):
    created: int


class Overview(NamedTuple):
    id: str
    model: str
    api_key_id: str
    status: str
    worker: str | None
    batch_id: str | None
    created: int | None


async def read_overview(queue: JobQueue, job_id: str, of_key: str | None = None) -> Overview | None:
    """None if the job is gone, or is not of the API key whose id is `of_key`."""
    if of_key is not None and not ((job := await queue.standing(job_id)) and job.api_key_id == of_key):
        return None  # Without fetching another key's request.
    if not (job := await queue.standing(job_id, _LARGEST_READ)):
        return None
    created = msgspec.json.decode(job.request, type=_Dated).created if job.request else job.queued_at
    if job.ended:
        status = job.ended if job.ended in ("completed", Code.CANCELLED) else "failed"
    else:
        status = "running" if job.worker else "queued"
    return Overview(job_id, queue.model, job.api_key_id, status, job.worker or None, job.batch_id or None, created)
