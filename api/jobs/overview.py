"""What an admin sees of a job: whose it is and how it stands, and nothing that it says."""

from collections.abc import AsyncIterator
from typing import NamedTuple

import msgspec

from shared.errors import Code
from shared.redis.link import Link
from shared.redis.names import ModelKeys

_PAGE = 200
# Past this size a request is not fetched for its date. Its age then counts from when it was last queued.
_LARGEST_READ = 64 * 1024
# BACKGROUND, in the queue's scripts.
_BATCH_BAND = b"20"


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


async def read_overview(link: Link, model: str, job_id: str, of_key: str | None = None) -> Overview | None:
    """None if the job is gone, or is not of the API key whose id is `of_key`."""
    keys = ModelKeys(model)
    record = keys.job(job_id)
    names = ("seq", "key", "owner", "ended", "band", "user", "entry")
    seq, api_key_id, worker, ended, band, user, entry = await link.call("HMGET", record, *names)
    if seq is None or of_key not in (None, api_key_id := (api_key_id or b"").decode()):
        return None
    created = int(entry.partition(b"-")[0]) // 1000 if entry else None
    is_small = await link.call("HSTRLEN", record, "request") <= _LARGEST_READ
    if is_small and (request := await link.call("HGET", record, "request")):
        created = msgspec.json.decode(request, type=_Dated).created
    worker = worker.decode() if worker and await link.call("EXISTS", keys.worker(worker.decode())) else None
    if ended:
        status = ended.decode() if ended.decode() in ("completed", Code.CANCELLED) else "failed"
    else:
        status = "running" if worker else "queued"
    batch_id = user.decode() if user and band == _BATCH_BAND else None
    return Overview(job_id, model, api_key_id, status, worker, batch_id, created)


async def unfinished_ids(link: Link, model: str) -> AsyncIterator[list[str]]:
    """A page at a time, in the order in which they were last queued."""
    after = b"-"
    while entries := await link.call("XRANGE", ModelKeys(model).jobs, after, "+", "COUNT", _PAGE):
        yield [fields[b"job"].decode() for _, fields in entries if b"job" in fields]
        after = b"(" + entries[-1][0]
