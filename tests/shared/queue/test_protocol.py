"""The scripts, driven through seeded interleavings of workers, readers and faults on a real server."""

import asyncio
import random
from collections import Counter
from dataclasses import dataclass

import pytest

from api.jobs.follow import ForkError, Transcript
from shared.chunks import Chunk, Delta, Head, decode_chunk, encode
from shared.jobs import GenerateJob
from shared.queue.job_queue import Claimant, Claimed, Commit, JobQueue, Retention, Usage
from shared.redis.link import Link

PREFIX = "baton:{m}:"
LENGTH = 12
RETENTION = Retention(60000)


@dataclass
class Held:
    lease: str
    head: Head
    made: int
    unconfirmed: Chunk | None = None


class World:
    """Job `n` consists of the ids 0 to LENGTH - 1. Workers cut them into chunks at random, so two chains differ."""

    def __init__(self, link, redis, seed):
        self.link, self.redis, self.random = link, redis, random.Random(seed)
        self.queue = JobQueue(link, "m")
        self.workers = {name: {} for name in "abc"}
        self.readers, self.results = {}, []
        self.snapshot = {}
        self.seen = Counter()

    def name(self):
        return f"{self.random.getrandbits(48):x}"

    def maybe(self, chance):
        return self.random.random() < chance

    def noted(self, progress):
        self.seen[progress.state] += 1
        return progress.state, progress.chunks

    async def sync(self, job):
        return self.noted(await self.queue.sync(job, self.readers[job].head, RETENTION))

    async def submit(self):
        job = self.name()
        self.readers[job] = Transcript()
        for _ in range(self.random.choice([1, 2])):
            self.noted(await self.queue.submit(job, request_of(job), RETENTION, max_queue=1000))

    async def read(self, job):
        transcript = self.readers[job]
        status, chunks = await self.sync(job)
        if status == "behind":
            restoring = self.queue.restore(job, request_of(job), RETENTION, transcript.head, transcript.history())
            status, chunks = self.noted(await restoring)
        if status == "restored":
            status, chunks = await self.sync(job)
        try:
            for chunk in chunks:
                assert transcript.add(decode_chunk(chunk), chunk), "the log has no gaps"
        except ForkError:
            pytest.fail("the log was said to agree with the reader")
        if status == "conflict":
            self.readers[self.name()] = transcript
        elif transcript.has_ended:
            self.results.append(transcript.unread)
        else:
            return
        await self.cancel(job)

    async def cancel(self, job):
        await self.queue.discard(job)
        del self.readers[job]

    async def heartbeat(self, worker):
        held = self.workers[worker]
        if self.redis.exists(f"{PREFIX}worker:{worker}"):
            self.redis.hset(f"{PREFIX}worker:{worker}", "steady_since", 0)
        presence = {"state": "ready", "capacity": 3, "fingerprint": "f"}
        leases = {job: one.lease for job, one in held.items()}
        for job in (await self.queue.heartbeat(worker, 60, presence, leases)).lost:
            del held[job]

    async def claim(self, worker, *, reply_is_lost=False, alone=False):
        found = await self.queue.claim(Claimant(worker, "f", alone=alone), lease := self.name())
        if found == "suspect":
            self.seen[found] += 1
            await self.claim(worker, alone=True)
        elif isinstance(found, Claimed) and not reply_is_lost:
            chunks = [decode_chunk(text) for text in found.log]
            assert [chunk.seq for chunk in chunks] == list(range(1, len(chunks) + 1))
            head = chunks[-1].head if chunks else Head()
            self.workers[worker][found.job_id] = Held(lease, head, len(ids_of(chunks)))

    async def commit(self, worker, *, reply_is_lost=False):
        held = self.workers[worker]
        for one in held.values():
            if not one.unconfirmed:
                ids = list(range(one.made, min(one.made + self.random.randint(1, 3), LENGTH)))
                one.made, one.head = one.made + len(ids), one.head.after([Delta(0, ids)])
                one.unconfirmed = Chunk(*one.head, choices=[Delta(0, ids)], done=one.made == LENGTH)
        if not held:
            return
        fenced = {
            job: self.redis.xrange(f"{PREFIX}log:{job}")
            for job, one in held.items()
            if self.redis.hget(f"{PREFIX}job:{job}", "lease") != one.lease
        }
        forget = await self.queue.commit(
            worker, "f", [Commit(job, one.lease, one.unconfirmed) for job, one in held.items()]
        )
        self.seen["fenced"] += len(fenced)
        for job, log in fenced.items():
            assert self.redis.xrange(f"{PREFIX}log:{job}") == log, "a void lease writes nothing"
            assert job in forget
        if not reply_is_lost:
            for one in held.values():
                one.unconfirmed = None
            for job in forget:
                del held[job]

    def fault(self, worker):
        kind = self.random.choice(["kill", "pause", "pause", "snapshot", "snapshot", "roll back", "roll back", "empty"])
        if kind in ("kill", "pause"):
            self.redis.delete(f"{PREFIX}worker:{worker}")
            if kind == "kill":
                del self.workers[worker]
                self.workers[self.name()] = {}
        elif kind == "snapshot":
            dump = {"NEVER_DECODE": []}
            self.snapshot = {key: self.redis.execute_command("DUMP", key, **dump) for key in self.redis.keys("*")}
        else:
            self.redis.flushall()
            for key, value in self.snapshot.items() if kind == "roll back" else ():
                self.redis.restore(key, 60000 if ":job:" in key or ":log:" in key else 0, value)

    def check(self):
        """Each unfinished job has exactly one entry, which is either waiting or held by the job's owner."""
        records = {key.rpartition(":")[2]: self.redis.hgetall(key) for key in self.redis.keys(f"{PREFIX}job:*")}
        unfinished = {record["entry"]: job for job, record in records.items() if "ended" not in record}
        assert {entry: fields["job"] for entry, fields in self.redis.xrange(f"{PREFIX}jobs")} == unfinished
        pending = self.redis.xpending_range(f"{PREFIX}jobs", "workers", "-", "+", 999) if unfinished else []
        owners = dict.fromkeys(self.redis.zrange(f"{PREFIX}waiting", 0, -1))
        assert not owners.keys() & {one["message_id"] for one in pending}
        owners |= {one["message_id"]: one["consumer"] for one in pending}
        assert owners == {entry: records[job].get("owner") for entry, job in unfinished.items()}
        assert all(self.redis.pttl(key) > 0 for key in self.redis.keys(f"{PREFIX}[jl]o[bg]:*"))

    async def act(self):
        worker, roll = self.random.choice(sorted(self.workers)), self.random.random()
        if roll < 0.06:
            await self.submit()
        elif roll < 0.12:
            self.fault(worker)
        elif roll < 0.32:
            await self.heartbeat(worker)
        elif roll < 0.47:
            await self.claim(worker, reply_is_lost=self.maybe(0.15))
        elif roll < 0.72:
            await self.commit(worker, reply_is_lost=self.maybe(0.15))
        elif self.readers:
            job = self.random.choice(sorted(self.readers))
            await (self.cancel(job) if self.maybe(0.02) else self.read(job))

    async def settle(self):
        """With the faults over, time passes: what nobody renews expires, and everything else finishes."""
        for key in self.redis.keys(f"{PREFIX}*:*"):
            if key.rpartition(":")[2] not in self.readers.keys() | self.workers.keys():
                self.redis.delete(key)
        for _ in range(100):
            for worker in self.workers:
                for step in (self.heartbeat, self.claim, self.commit):
                    await step(worker)
            for job in list(self.readers):
                await self.read(job)
            if not self.readers and not self.redis.xlen(f"{PREFIX}jobs"):
                return
        pytest.fail("some job never ended")


def request_of(job):
    return GenerateJob(model="m", dialect="test", created=0, seed=0, api_key_id="k", user=job[0])


def ids_of(chunks):
    return [token for chunk in chunks for delta in chunk.choices for token in delta.ids]


@pytest.mark.parametrize(("program", "seeds"), [("redis-server", range(6)), ("valkey-server", range(6, 12))])
def test_through_any_interleaving_each_reader_gets_each_token_once_and_nothing_is_left(stack, program, seeds):
    server, seen = stack.redis(program=program), Counter()

    async def play(seed):
        server.client.flushall()
        world = World(Link(server.url), server.client, seed)
        for _ in range(300):
            await world.act()
            world.check()
        await world.settle()
        await world.link.close()
        assert not server.client.keys(f"{PREFIX}[jl]o[bg]:*") + server.client.keys(f"{PREFIX}waiting")
        for chunks in world.results:
            ids, error = ids_of(chunks), chunks[-1].error
            assert ids == list(range(len(ids) if error else LENGTH))
            assert error is None or error.code == "job_killed_workers"
        seen.update(world.seen)

    for seed in seeds:
        asyncio.run(play(seed))
    assert all(seen[situation] for situation in ("behind", "conflict", "fenced", "ended")), seen


async def test_a_job_in_a_newer_format_is_left_for_a_newer_worker(stack):
    server = stack.redis()
    world = World(Link(server.url), server.client, 0)
    await world.submit()
    [job] = world.readers
    server.client.hset(f"{PREFIX}job:{job}", "v", 3)
    await world.heartbeat("a")
    await world.claim("a")
    await world.link.close()
    assert (world.workers["a"], server.client.zcard(f"{PREFIX}waiting")) == ({}, 1)


async def test_a_claim_that_arrives_after_its_worker_has_failed_takes_nothing(stack):
    server = stack.redis()
    world = World(Link(server.url), server.client, 0)
    await world.submit()
    await world.heartbeat("a")
    server.client.hset(f"{PREFIX}worker:a", "state", "failed")
    await world.claim("a")
    await world.link.close()
    assert (world.workers["a"], server.client.zcard(f"{PREFIX}waiting")) == ({}, 1)


@pytest.fixture
async def running(stack):
    """A world whose one job is held by worker a."""
    server = stack.redis()
    world = World(Link(server.url), server.client, 0)
    await world.submit()
    await world.heartbeat("a")
    await world.claim("a")
    yield world, *world.readers
    await world.link.close()


async def test_a_commit_that_is_repeated_is_counted_and_published_once(running):
    world, job = running
    chunk = Chunk(*Head().after([Delta(0, [0])]), choices=[Delta(0, [0])])
    commit = Commit(job, world.workers["a"][job].lease, chunk, Usage(5, 1, 0, 1))
    for _ in range(2):
        assert await world.queue.commit("a", "f", [commit]) == set()
    assert world.redis.hmget(f"{PREFIX}usage", "k:prompt_tokens", "k:completion_tokens") == ["5", "1"]
    assert world.redis.info("commandstats")["cmdstat_publish"]["calls"] == 1


async def test_a_job_that_makes_a_token_between_deaths_is_never_suspected(running):
    world, job = running
    for dead, heir in ("ab", "bc"):
        world.redis.delete(f"{PREFIX}worker:{dead}")
        for step in (world.heartbeat, world.heartbeat, world.claim):
            await step(heir)
        assert world.redis.hget(f"{PREFIX}job:{job}", "strikes") == "1"
        await world.commit(heir)
    assert (world.redis.hget(f"{PREFIX}job:{job}", "strikes"), world.seen["suspect"]) == ("0", 0)


async def test_a_log_that_is_as_long_as_the_readers_but_another_is_a_conflict(running):
    world, job = running
    await world.commit("a")
    chunk = Chunk(*Head().after([Delta(0, [7])]), choices=[Delta(0, [7])])
    world.readers[job].add(chunk, encode(chunk))
    assert (await world.sync(job))[0] == "conflict"
