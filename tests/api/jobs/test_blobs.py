"""Blobs between a reader and a worker, on a real Redis."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from api.jobs.follow import Reader
from shared.blobs import Blob
from shared.chunks import Chunk, Delta, Head, decode_chunk
from shared.jobs import Job, decode_job
from shared.queue.job_queue import PART_BYTES, Claimant, Claimed, Commit, JobQueue, Retention, Room
from shared.redis.link import Link
from shared.redis.subscriber import Subscriber
from shared.settings import GatewaySettings

INPUT, FIRST, SECOND = (random.Random(seed).randbytes(2 * PART_BYTES + seed) for seed in range(3))


class EchoJob(Job, frozen=True, kw_only=True):
    kind = "echo"
    file: Blob


@pytest.fixture
async def open_job(stack):
    link = Link((server := stack.redis()).url)
    job, subscriber = EchoJob(model="m", dialect="test", created=0, seed=0, file=Blob.of(INPUT)), Subscriber(link)
    reader = Reader(JobQueue(link, "m"), subscriber, GatewaySettings(job_ttl=0.5), "id", job, Retention(60_000))
    await reader.open()
    yield SimpleNamespace(reader=reader, queue=reader.queue, redis=server.client)
    await reader.close()
    assert not server.client.keys("*blobs*")
    await subscriber.close()
    await link.close()


async def claim(queue, tasks=("echo",)):
    claimant = Claimant("w", "f", tasks=tasks)
    await queue.heartbeat("w", 60, {"state": "ready"} | claimant.fields, {}, Room())
    found, _ = await queue.claim(claimant, "lease", Room())
    return found[0] if found else None


async def work(queue, output, *, done):
    """Claim the job, check that all its blobs are there, and add one."""
    while not isinstance(found := await claim(queue), Claimed):  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    job, log = decode_job(found.request), [decode_chunk(text) for text in found.log]
    assert await queue.load_blobs(found.job_id, job.blobs + [blob for chunk in log for blob in chunk.blobs])
    assert job.file.data == INPUT
    deltas = [Delta(0, blobs=[Blob.of(output)])]
    head = (log[-1].head if log else Head()).after(deltas)
    await queue.commit(
        Claimant("w", "f"), [Commit(found.job_id, "lease", Chunk(*head, choices=deltas, done=done))], Room()
    )
    return [blob.data for chunk in log for blob in chunk.blobs]


async def read(reader):
    return [blob.data for chunk in await reader.read() for blob in chunk.blobs]


async def test_blobs_in_and_out_are_restored_when_redis_loses_everything(open_job):
    await work(open_job.queue, FIRST, done=False)
    assert await read(open_job.reader) == [FIRST]
    open_job.redis.flushall()
    assert await work(open_job.queue, SECOND, done=True) == [FIRST]
    assert await read(open_job.reader) == [SECOND]


async def test_a_damaged_blob_is_never_delivered_and_its_chunk_is_made_again(open_job):
    open_job.reader.transcript._unread_bytes = 2**30  # It reads nothing for now, as behind a slow client.
    await work(open_job.queue, FIRST, done=True)
    assert open_job.redis.hset(open_job.queue.keys.blobs("id"), f"{Blob.of(FIRST).sha256}:1", "damage") == 0
    open_job.reader.transcript.take_unread()
    assert await work(open_job.queue, FIRST, done=True) == []
    assert await read(open_job.reader) == [FIRST]


async def test_a_kind_of_job_is_left_for_a_worker_that_serves_it(open_job):
    assert await claim(open_job.queue, tasks=("generate", "echoes")) is None
    assert isinstance(await claim(open_job.queue), Claimed)


def test_a_chunks_checksum_covers_its_blobs():
    assert Head().after([Delta(0, blobs=[Blob.of(b"a")])]) != Head().after([Delta(0, blobs=[Blob.of(b"b")])])


def test_a_jobs_blobs_are_found_wherever_they_lie():
    class NestedJob(Job, frozen=True, kw_only=True):
        kind = "nested"
        named: dict[str, list[Blob]]

    blob = Blob.of(b"a")
    assert NestedJob(model="m", dialect="test", created=0, seed=0, named={"a": [blob]}).blobs == [blob]
