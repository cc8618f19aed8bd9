"""The scripts and the real reader, driven through seeded interleavings of unlike workers and faults."""

import asyncio
import random
from collections import Counter
from dataclasses import dataclass

import pytest

from api.jobs.follow import Reader
from shared.chunks import Acceptance, Chunk, Delta, Head, decode_chunk
from shared.jobs import GenerateJob, decode_job
from shared.queue.job_queue import Claimant, Commit, JobQueue, Retention, Room, Usage
from shared.redis.link import Link
from shared.settings import GatewaySettings

PREFIX = "baton:{m}:"
LENGTH, CAPACITY = 12, 3
RETENTION = Retention(60000)
# Fingerprint, adapters and context. A model with the fingerprint F counts from F, so a reply that mixes two shows.
KINDS = {"a": ("100", (), 20), "b": ("100", (), 20), "c": ("200", ("lora",), 20), "d": ("100", (), 10)}


@dataclass
class Held:
    lease: str
    head: Head
    made: int
    is_accepted: bool = False
    unconfirmed: Chunk | None = None


class NoPubSub:
    async def subscribe(self, *_):
        return False

    def unsubscribe(self, *_):
        pass


class SteppedReader(Reader):
    """It syncs only when the test says."""

    async def _keep(self):
        pass

    async def _restore(self):
        self.seen["behind"] += 1
        return await super()._restore()


class World:
    """A reply is LENGTH ids in a row. Workers cut them into chunks at random, so two chains differ."""

    def __init__(self, link, redis, seed):
        self.link, self.redis, self.random = link, redis, random.Random(seed)
        self.queue, self.settings = JobQueue(link, "m"), GatewaySettings()
        self.workers = {name: {} for name in KINDS}
        self.readers, self.results = {}, []
        self.snapshot, self.offers = {}, {}
        self.seen = Counter()
        self.doorbells = redis.pubsub()  # So that jobs are offered.
        self.doorbells.psubscribe(f"{PREFIX}doorbell:*")

    async def close(self):
        self.doorbells.close()
        await self.link.close()

    def name(self):
        return f"{self.random.getrandbits(48):x}"

    def maybe(self, chance):
        return self.random.random() < chance

    def claimant(self, worker):
        fingerprint, adapters, context_length = KINDS[worker[0]]
        return Claimant(worker, fingerprint, adapters, context_length=context_length)

    def room(self, worker):
        return Room(load := len(self.workers[worker]), CAPACITY - load, CAPACITY - load)

    async def submit(self, **fields):
        job = self.name()
        request = GenerateJob(
            model="m", dialect="test", created=0, seed=0, **{"api_key_id": "k", "user": job[0]} | fields
        )
        queue = JobQueue(self.link, request.model)
        reader = self.readers[job] = SteppedReader(queue, NoPubSub(), self.settings, job, request, RETENTION)
        reader.seen = self.seen
        for _ in range(self.random.choice([1, 2])):
            await reader.open()
        return job

    async def read(self, job):
        reader = self.readers[job]
        before = reader.id
        await reader._sync()
        self.seen["conflict"] += reader.id != before
        if reader.transcript.has_ended:
            self.seen["ended"] += 1
            self.results.append((reader.job, reader.transcript.unread))
            await self.cancel(job)

    async def cancel(self, job):
        await self.readers.pop(job).close()

    async def heartbeat(self, worker):
        held, key = self.workers[worker], f"{PREFIX}worker:{worker}"
        status = {"state": "ready", "subscribed": 1} | self.claimant(worker).fields
        leases = {job: one.lease for job, one in held.items()}
        for job in (await self.queue.heartbeat(worker, 60, status, leases, self.room(worker))).lost:
            del held[job]
        self.redis.hset(key, "steady_since", 0)

    async def sweep(self, worker):
        self.redis.set(f"{PREFIX}watcher:1", worker)
        await self.queue.sweep(worker, 60, 1, is_thorough=self.maybe(0.5), trusts_doorbells=False)

    def offers_to(self, worker):
        """Among them are entries that are long gone, as a worker that lags would have."""
        self.doorbells.ping()
        while (message := self.doorbells.get_message(timeout=5))["type"] != "pong":
            self.offers.setdefault(message["channel"], []).append(message["data"])
        return self.offers.get(f"{PREFIX}doorbell:{worker}", [])[-8:]

    async def claim(self, worker, *, reply_is_lost=False, alone=False, is_rung=False):
        claimant, lease = self.claimant(worker), self.name()
        entries = self.offers_to(worker) if is_rung else ()
        found, step = await self.queue.claim(claimant, lease, self.room(worker), entries=entries, alone=alone)
        self.seen["several"] += len(found) > 1
        for job, request, log, _ in () if reply_is_lost else found:
            request, chunks = decode_job(request), [decode_chunk(text) for text in log]
            assert [chunk.seq for chunk in chunks] == list(range(1, len(chunks) + 1))
            assert request.adapter in (None, *claimant.adapters)
            if (needed := request.max_tokens or 0) > claimant.context_length:
                self.seen["passed on"] += 1
                await self.queue.pass_on(job, lease, needed)
            else:
                self.workers[worker][job] = Held(lease, chunks[-1].head if chunks else Head(), len(ids_of(chunks)))
        if step == "suspect":
            self.seen[step] += 1
            await self.claim(worker, alone=True)

    async def commit(self, worker, *, reply_is_lost=False):
        held, claimant = self.workers[worker], self.claimant(worker)
        for one in held.values():
            if not one.unconfirmed:
                positions = range(one.made, min(one.made + self.random.randint(1, 3), LENGTH))
                deltas = [Delta(0, [int(claimant.fingerprint) + position for position in positions])]
                accepted = None if one.is_accepted else Acceptance(worker, claimant.fingerprint, 1)
                one.made, one.head, one.is_accepted = positions.stop, one.head.after(deltas), True
                one.unconfirmed = Chunk(*one.head, accepted, deltas, done=one.made == LENGTH)
        if not held:
            return
        fenced = {
            job: self.redis.xrange(f"{PREFIX}log:{job}")
            for job, one in held.items()
            if self.redis.hget(f"{PREFIX}job:{job}", "lease") != one.lease
        }
        commits = [Commit(job, one.lease, one.unconfirmed) for job, one in held.items()]
        forget, _ = await self.queue.commit(claimant, commits, self.room(worker))
        self.seen["fenced"] += len(fenced)
        for job, log in fenced.items():
            assert self.redis.xrange(f"{PREFIX}log:{job}") == log, "a void lease writes nothing"
            assert job in forget
        if not reply_is_lost:
            for one in held.values():
                one.unconfirmed = None
            for job in forget:
                del held[job]

    async def fail_over(self, worker):
        """Redis loses what readers have just read, and a worker goes on from before that."""
        self.fault(worker, "snapshot")
        await self.commit(worker)
        for job in list(self.readers):
            await self.read(job)
        self.fault(worker, "roll back")
        for step in (self.commit, self.heartbeat, self.claim, self.commit):
            await step(worker)

    def fault(self, worker, kind):
        if kind in ("kill", "pause"):
            self.redis.delete(f"{PREFIX}worker:{worker}")
            if kind == "kill":
                del self.workers[worker]
                self.workers[worker[0] + self.name()] = {}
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
        if roll < 0.08:
            await self.submit(**self.random.choice([{}, {}, {"adapter": "lora"}, {"max_tokens": 15}]))
        elif roll < 0.13:
            self.fault(worker, self.random.choice(["kill", "empty", *["pause", "snapshot", "roll back"] * 2]))
        elif roll < 0.15:
            await self.fail_over(worker)
        elif roll < 0.19:
            await self.sweep(worker)
        elif roll < 0.32:
            await self.heartbeat(worker)
        elif roll < 0.47:
            await self.claim(worker, reply_is_lost=self.maybe(0.15), is_rung=self.maybe(0.5))
        elif roll < 0.72:
            await self.commit(worker, reply_is_lost=self.maybe(0.15))
        elif self.readers:
            job = self.random.choice(sorted(self.readers))
            await (self.cancel(job) if self.maybe(0.02) else self.read(job))

    async def settle(self):
        """With the faults over, time passes: what nobody renews expires, and everything else finishes."""
        for key in self.redis.keys(f"{PREFIX}*:*"):
            if key.rpartition(":")[2] not in {reader.id for reader in self.readers.values()} | self.workers.keys():
                self.redis.delete(key)
        for _ in range(100):
            for worker in self.workers:
                for step in (self.heartbeat, self.sweep, self.claim, self.commit):
                    await step(worker)
            for job in list(self.readers):
                await self.read(job)
            if not self.readers and not self.redis.xlen(f"{PREFIX}jobs"):
                return
        pytest.fail("some job never ended")


def ids_of(chunks):
    return [token for chunk in chunks for delta in chunk.choices for token in delta.ids]


@pytest.mark.parametrize(("program", "seeds"), [("redis-server", range(6)), ("valkey-server", range(6, 12))])
def test_through_any_interleaving_each_reader_gets_each_token_once_and_nothing_is_left(stack, program, seeds):
    server, seen = stack.redis(program=program), Counter()

    async def play(seed):
        server.client.flushall()
        world = World(Link(server.url), server.client, seed)
        for _ in range(200):
            await world.act()
            world.check()
        await world.settle()
        await world.close()
        assert not server.client.keys(f"{PREFIX}[jl]o[bg]:*") + server.client.keys(f"{PREFIX}waiting")
        for job, chunks in world.results:
            ids, error = ids_of(chunks), chunks[-1].error
            first = 200 if job.adapter or ids[:1] == [200] else 100
            assert ids == list(range(first, first + (len(ids) if error else LENGTH)))
            assert error is None or error.code == "job_killed_workers"
        seen.update(world.seen)

    for seed in seeds:
        asyncio.run(play(seed))
    assert all(seen[situation] for situation in ("behind", "conflict", "fenced", "ended", "several", "passed on")), seen


@pytest.fixture
async def world(stack):
    world = World(Link((server := stack.redis()).url), server.client, 0)
    yield world
    await world.close()


@pytest.fixture
async def running(world):
    """A job that worker a holds."""
    job = await world.submit()
    await world.heartbeat("a")
    await world.claim("a")
    return job


async def test_a_job_in_a_newer_format_is_left_for_a_newer_worker(world):
    world.redis.hset(f"{PREFIX}job:{await world.submit()}", "v", 3)
    await world.heartbeat("a")
    await world.claim("a")
    assert (world.workers["a"], world.redis.zcard(f"{PREFIX}waiting")) == ({}, 1)


async def test_a_claim_that_arrives_after_its_worker_has_failed_takes_nothing(world):
    await world.submit()
    await world.heartbeat("a")
    world.redis.hset(f"{PREFIX}worker:a", "state", "failed")
    await world.claim("a")
    assert (world.workers["a"], world.redis.zcard(f"{PREFIX}waiting")) == ({}, 1)


async def test_a_commit_that_is_repeated_is_counted_and_published_once(world, running):
    chunk = Chunk(*Head().after([Delta(0, [0])]), choices=[Delta(0, [0])])
    commit = Commit(running, world.workers["a"][running].lease, chunk, Usage(5, 1, 0, 1))
    for _ in range(2):
        assert (await world.queue.commit(world.claimant("a"), [commit], Room()))[0] == set()
    assert world.redis.hmget(f"{PREFIX}usage", "k:prompt_tokens", "k:completion_tokens") == ["5", "1"]
    assert world.redis.info("commandstats")["cmdstat_publish"]["calls"] == 1


async def test_a_job_that_makes_a_token_between_deaths_is_never_suspected(world, running):
    for dead, heir in ("ab", "bd"):
        world.redis.delete(f"{PREFIX}worker:{dead}")
        for step in (world.heartbeat, world.sweep, world.claim):
            await step(heir)
        assert world.redis.hget(f"{PREFIX}job:{running}", "strikes") == "1"
        await world.commit(heir)
    assert (world.redis.hget(f"{PREFIX}job:{running}", "strikes"), world.seen["suspect"]) == ("0", 0)


async def test_a_log_that_is_as_long_as_the_readers_but_another_is_a_conflict(world, running):
    await world.commit("a")
    other = Head().after([Delta(0, [7])])
    assert (await world.queue.sync(running, other, RETENTION)).state == "conflict"


async def test_a_worker_finds_the_job_that_it_can_run_behind_hundreds_that_it_cannot_and_reads_those_once(world):
    for _ in range(600):
        await world.submit(adapter="lora", user="one")
    job = await world.submit(user="one")
    await world.heartbeat("a")
    for _ in range(3):
        await world.claim("a")
    assert list(world.workers["a"]) == [job]
    world.redis.config_resetstat()
    await world.claim("a")
    assert "cmdstat_xrange" not in world.redis.info("commandstats")
    assert world.redis.zcard(f"{PREFIX}waiting") == 600, "nothing is given up for want of a worker"


async def test_the_commands_for_a_job_and_for_a_heartbeat_do_not_grow_with_the_fleet(world):
    async def commands_with(count):
        world.workers = {f"a{number:03}": {} for number in range(count)}
        for worker in world.workers:
            await world.heartbeat(worker)
        world.redis.config_resetstat()
        world.random.seed(0)
        job = await world.submit()
        assert world.redis.hget(f"{PREFIX}job:{job}", "offered") == "a000"
        for step in (world.claim, world.commit, world.heartbeat):
            await step("a000")
        counts = {name: stats["calls"] for name, stats in world.redis.info("commandstats").items()}
        world.redis.flushall()
        return counts

    await commands_with(2)  # It loads the scripts.
    few, many = await commands_with(3), await commands_with(200)
    assert few == many
    assert many["cmdstat_publish"] == 2  # One doorbell, and one chunk.


async def test_users_share_the_queue_by_their_work_and_not_by_their_requests(world):
    wide = [await world.submit(user="wide", n=8, max_tokens=64) for _ in range(3)]
    for _ in range(20):
        await world.submit(user="narrow", max_tokens=64)
    entries = world.redis.zrange(f"{PREFIX}waiting", 0, -1)
    places = [entries.index(world.redis.hget(f"{PREFIX}job:{job}", "entry")) for job in wide]
    assert [round(place / 9) for place in places] == [0, 1, 2]


async def test_a_worker_that_fills_up_has_another_take_all_that_it_was_offered(world):
    await world.heartbeat("a")
    jobs = [await world.submit() for _ in range(2 * CAPACITY)]
    await world.heartbeat("b")
    await world.claim("a", is_rung=True)
    assert world.offers_to("b") == ["*"]
    await world.claim("b")
    assert {*world.workers["a"], *world.workers["b"]} == set(jobs)


async def test_a_job_that_is_passed_on_before_it_has_begun_keeps_its_place(world):
    await world.heartbeat("d")
    long = await world.submit(max_tokens=15, priority=-9)
    await world.claim("d")
    world.redis.zrem(f"{PREFIX}ready", "d")
    urgent = await world.submit(priority=9)
    await world.heartbeat("a")
    assert await world.queue.claim(world.claimant("a"), "lease", Room(3, 0, 0)) == ([], "wait")
    found, _ = await world.queue.claim(world.claimant("a"), "lease", Room(0, 3, 3))
    assert [one.job_id for one in found] == [urgent, long]


async def test_whichever_script_first_reports_a_free_slot_has_the_worker_search(world):
    claimant, full = world.claimant("a"), Room(3, 0, 0)
    status = {"state": "ready", "subscribed": 1} | claimant.fields
    await world.queue.heartbeat("a", 60, status, {}, full)
    urgent, _ = await world.submit(priority=9), await world.submit(priority=-9)
    assert (await world.queue.heartbeat("a", 60, status, {}, Room())).should_claim
    await world.queue.heartbeat("a", 60, status, {}, full)
    [found], _ = await world.queue.claim(
        claimant, "lease", Room(), entries=world.redis.zrange(f"{PREFIX}waiting", 1, 1)
    )
    assert found.job_id == urgent


async def test_a_watcher_whose_own_doorbell_is_on_another_server_suspects_nobody(world, running):
    async def is_suspected():
        world.redis.set(f"{PREFIX}watcher:1", "b")
        await world.queue.sweep("b", 60, 1, is_thorough=True, trusts_doorbells=True)
        return world.redis.hexists(f"{PREFIX}worker:a", "missing_since")

    await world.heartbeat("b")
    assert not await is_suspected()
    world.doorbells.subscribe(f"{PREFIX}doorbell:b")
    world.offers_to("b")
    assert await is_suspected()
    await world.heartbeat("a")
    assert not world.redis.hexists(f"{PREFIX}worker:a", "missing_since")


async def test_a_watcher_that_has_missed_its_own_heartbeats_takes_no_expired_key_for_a_death(world, running):
    await world.heartbeat("b")
    world.redis.delete(f"{PREFIX}worker:a")
    world.redis.hincrby(f"{PREFIX}worker:b", "beat_at", -50_000)  # Its own key has outlived the outage, but only just.
    await world.sweep("b")
    assert world.redis.hget(f"{PREFIX}job:{running}", "owner") == "a"
    await world.heartbeat("b")
    await world.sweep("b")
    assert world.redis.hget(f"{PREFIX}job:{running}", "owner") is None


async def test_a_job_whose_gateway_may_not_publish_is_left_for_the_watcher_to_offer(world):
    await world.heartbeat("a")
    world.redis.acl_setuser(
        "mute", enabled=True, passwords=["+word"], keys=["*"], commands=["+@all"], reset_channels=True
    )
    link = Link(f"redis://mute:word@127.0.0.1:{world.redis.config_get('port')['port']}")
    await JobQueue(link, "m").submit("id", GenerateJob(model="m", dialect="test", created=0, seed=0), RETENTION, 9)
    await link.close()
    assert [is_offered for _, is_offered in await world.queue.wait_for_entries(b"0")] == [False]
