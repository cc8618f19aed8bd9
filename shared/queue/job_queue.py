"""One model's queue, with a method for each of the scripts in lua/. Nothing else runs them."""

import hashlib
import secrets
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from shared.blobs import Blob
from shared.chunks import Chunk, Head, Tally, encode
from shared.jobs import Job
from shared.queue.contexts import RELOAD_MS, Contexts
from shared.redis.link import TIMEOUT, Link, RedisUnavailableError
from shared.redis.names import ModelKeys
from shared.redis.scripts import Script, as_dict, read_lua

# The buckets of the histograms in a model's totals.
BOUNDS_MS = (5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10000, 30000, 60000)
# This much arrives within the link's timeout, even on a slow network, so anything larger travels in parts.
PART_BYTES = 2**20
# A job's cost in the fair queue is its work in these units. The cap keeps a wide job's user from waiting for ever.
_TOKENS_PER_COST, _HIGHEST_COST = 64, 256
# How long a day's usage is kept, and how many end users it names for one API key.
USAGE_DAYS, MOST_END_USERS = 400, 1000
_IDS_AT_A_TIME = 200

Card = dict[str, str]
# The first three are a job's own. docs/architecture.md has them all.
State = Literal[
    "waiting", "running", "ended", "attached", "full", "mismatch", "behind", "conflict", "restored", "removed"
]
NextStep = Literal["wait", "again", "suspect"]


def _script(*names: str, flags: str = "allow-oom") -> Script:
    constants = f"local PART_BYTES, BOUNDS_MS = {PART_BYTES}, {{{', '.join(map(str, BOUNDS_MS))}}}"
    constants += f"\nlocal USAGE_DAYS, MOST_END_USERS, RELOAD_MS = {USAGE_DAYS}, {MOST_END_USERS}, {RELOAD_MS}"
    parts = (read_lua("shared.queue", f"lua/{name}") for name in ("prelude", *names))
    return Script("\n".join([constants, *parts]), flags)


_SUBMIT = _script("following", "submit", flags="")
_SYNC = _script("following", "sync")
_RESTORE = _script("counting", "following", "restore")
_READ = _script("following", "read", flags="no-writes")
_CANCEL = _script("cancel")
_CLAIM = _script("working", "claim")
_REQUEST = _script("request")
_COMMIT = _script("counting", "working", "commit")
_HEARTBEAT = _script("working", "heartbeat")
_SWEEP = _script("working", "sweep")
_PASS = _script("pass")
_NEW_BLOB = _script("blob", flags="")
_BLOB = _script("blob")
_CARD = _script("card")
_CONTEXTS = _script("contexts")
_DRAIN = _script("drain")
_SURVEY = _script("survey", flags="no-writes")
_TRAFFIC = _script("traffic", flags="no-writes")
_USAGE = _script("usage", flags="no-writes")
_OVERVIEW = _script("overview", flags="no-writes")
_PRESENT = _script("present", flags="no-writes")
_METER = _script("counting", "meter")
_BILL = _script("bill")


@dataclass(frozen=True)
class Retention:
    """How long Redis keeps a job: `ttl_ms` after its last renewal, and `keep_ms` after its end, if at all."""

    ttl_ms: int
    keep_ms: int | None = None
    # Of the request's body. The same request can attach to a job that has one.
    digest: str | None = None


class Progress(NamedTuple):
    state: State
    # The job as it was stored, if that was asked for.
    request: bytes = b""
    chunks: Sequence[bytes] = ()


@dataclass(frozen=True)
class Claimant:
    """What a worker can run."""

    worker: str
    fingerprint: str
    adapters: Sequence[str] = ()
    tasks: Sequence[str] = ()
    context_length: int = 0

    @cached_property
    def fields(self) -> dict[str, str | int]:
        """As they stand in its key."""
        names = {"adapters": " ".join(self.adapters), "tasks": " ".join(self.tasks)}
        return {"fingerprint": self.fingerprint, "context_length": self.context_length, **names}

    @cached_property
    def likeness(self) -> str:
        """Equal for workers that can run the same jobs."""
        return hashlib.sha256(encode(self.fields)).hexdigest()[:16]


class Room(NamedTuple):
    # The sequences that a worker holds.
    load: int = 0
    # How many more live jobs it can take, if background ones give way; and how many more of any kind, if none does.
    live: int = 1
    idle: int = 1


class Wait(NamedTuple):
    """The wait that a claim ended, in milliseconds by Redis's clock."""

    # When the job was queued, or last had a token.
    queued_at: int
    claimed_at: int
    # No worker was ready when it was queued.
    is_cold: bool


class Claimed(NamedTuple):
    job_id: str
    # For a large request only its size, which `fetch_request` takes.
    request: bytes | int
    log: list[bytes]
    wait: Wait


class Usage(NamedTuple):
    """What one chunk adds to the totals."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    # The most tokens that any one choice gained.
    steps: int = 0
    # Of a worker's first chunk: how long the job waited for it.
    wait_ms: int = -1
    # False for none, since cjson has no nil.
    units: dict[str, int] | Literal[False] = False


class Commit(NamedTuple):
    job_id: str
    lease: str
    chunk: Chunk
    usage: Usage = Usage()


class HeartbeatReply(NamedTuple):
    # Jobs that the worker listed, and that are no longer its own.
    lost: list[str]
    should_claim: bool
    is_asked_to_drain: bool
    # Another ready worker could continue its replies.
    has_successor: bool
    # Redis lacks its card, or has one that is out of date.
    needs_card: bool
    # Which of the model's two watchers it is, or 0.
    watcher: int
    num_ready: int
    # The longest that a ready worker has.
    served_context: int
    # Its model has been removed.
    is_removed: bool


class Sweep(NamedTuple):
    is_watcher: bool
    has_running_jobs: bool
    should_claim: bool


class Survey(NamedTuple):
    has_own_card: bool
    num_unfinished: int
    longest_wait_ms: int
    totals: dict[str, str]
    # Each one's id, the number of jobs that it holds, and the fields of its key.
    workers: list[tuple[str, int, dict[str, str]]]


class Traffic(NamedTuple):
    waiting: int
    running: int
    # Those among them that are lines of batches.
    batch_waiting: int
    batch_running: int


class UsageSnapshot(NamedTuple):
    """Counts by their fields, which are `KEY:requests` and the like."""

    totals: dict[str, int]
    # Oldest first.
    days: list[str]
    # The same counts on the days that may still change.
    recent: dict[str, dict[str, int]]


class Bill(NamedTuple):
    """Tokens that an API key is to be charged, once however often it is shown this."""

    api_key_id: str
    id: str
    tokens: int


class Standing(NamedTuple):
    """Whose a job is and how it stands. A field that does not apply is empty."""

    api_key_id: str
    worker: str
    # `completed`, or an error's code.
    ended: str
    batch_id: str
    # When it was last queued, in seconds.
    queued_at: int | None
    request: bytes

    @property
    def is_waiting(self) -> bool:
        return not (self.worker or self.ended)


class JobQueue:
    def __init__(self, link: Link, model: str) -> None:
        self.model, self.keys, self.link = model, ModelKeys(model), link
        self.contexts = Contexts()

    # For a gateway.

    async def submit(
        self, job_id: str, job: Job, retention: Retention, max_queue: int, *, only_attaches: bool = False
    ) -> Progress:
        await self._store_blobs(_NEW_BLOB, job_id, job.blobs, retention.ttl_ms)
        call = _record(job, retention, self.contexts) | {"max_queue": max_queue, "only_attaches": only_attaches}
        return await self._follow(_SUBMIT, job_id, call, encode(job))

    async def sync(self, job_id: str, head: Head, retention: Retention) -> Progress:
        return await self._follow(_SYNC, job_id, head._asdict() | vars(retention))

    async def restore(
        self,
        job_id: str,
        job: Job,
        retention: Retention,
        head: Head,
        chunks: Sequence[bytes],
        *,
        blobs: Iterable[Blob] = (),
        fingerprint: str | None = None,
        is_counted: bool = False,
    ) -> Progress:
        """`blobs` are the chunks'. `is_counted` says that their usage was not lost with them."""
        await self._store_blobs(_BLOB, job_id, [*job.blobs, *blobs], retention.ttl_ms)
        call = _record(job, retention, self.contexts) | head._asdict()
        call |= {"fingerprint": fingerprint, "counted": 1 if is_counted else None}
        return await self._follow(_RESTORE, job_id, call, encode(job), *chunks)

    async def read_request(self, job_id: str, head: Head, digest: str | None = None) -> Progress:
        return await self._follow(_READ, job_id, head._asdict() | {"digest": digest, "wants_request": True})

    async def read_log(self, job_id: str, head: Head) -> Progress:
        """One page of the chunks after `head`."""
        return await self._follow(_READ, job_id, head._asdict())

    async def sync_contexts(self) -> None:
        """A worker's heartbeats do the same."""
        await self._run_and_learn(_CONTEXTS, {"contexts": self.contexts.lapses_at})

    async def has(self, job_id: str) -> bool:
        return bool(await self.link.call("EXISTS", self.keys.job(job_id)))

    async def present(self, job_ids: Sequence[str]) -> list[str]:
        """Those of them that it has."""
        pages = (job_ids[start : start + _IDS_AT_A_TIME] for start in range(0, len(job_ids), _IDS_AT_A_TIME))
        return [job_id.decode() for page in pages for job_id in await self._run(_PRESENT, {"jobs": page})]

    async def unfinished_ids(self) -> AsyncIterator[list[str]]:
        """A page at a time, in the order in which they were last queued."""
        after = b"-"
        while entries := await self.link.call("XRANGE", self.keys.jobs, after, "+", "COUNT", _IDS_AT_A_TIME):
            yield [fields[b"job"].decode() for _, fields in entries if b"job" in fields]
            after = b"(" + entries[-1][0]

    async def standing(self, job_id: str, largest_request: int = 0) -> Standing | None:
        """None if the job is gone. Its request comes too if that has at most `largest_request` bytes."""
        if not (found := await self._run(_OVERVIEW, {"job": job_id, "largest_request": largest_request})):
            return None
        api_key_id, worker, ended, batch_id, entry = (field.decode() for field in found[:-1])
        queued_at = int(entry.partition("-")[0]) // 1000 if entry else None
        return Standing(api_key_id, worker, ended, batch_id, queued_at, found[-1])

    async def meter(self, job_id: str, tally: Tally) -> None:
        """Makes up for an older worker, whose commits add nothing to what the job's API key owes."""
        if tally.has_older_worker:
            await self._run(_METER, {"job": job_id, "tokens": tally.total_tokens})

    async def bills(self, api_key_id: str | None = None) -> list[Bill]:
        """All that this API key owes, or any. Each bill is given again until it is dropped."""
        found = await self._run(_BILL, {"key": api_key_id, "bill": secrets.token_hex(8)})
        return [Bill(key_id.decode(), bill_id.decode(), int(tokens)) for key_id, bill_id, tokens in found]

    async def drop_bills(self, bills: Iterable[Bill]) -> None:
        await self.link.call("HDEL", self.keys.owed, *(f"{bill.api_key_id}:{bill.id}" for bill in bills))

    async def discard(self, job_id: str) -> None:
        """Leave nothing of a job. If it still has a reader, that will restore it."""
        await self._run(_CANCEL, {"job": job_id})

    async def fail(self, job_id: str, code: str, message: str) -> None:
        """End a job with an error for whoever reads it, now or later."""
        await self._run(_CANCEL, {"job": job_id, "code": code, "message": message})

    # For a worker.

    async def wait_for_entries(self, after: bytes = b"$") -> list[tuple[bytes, bool]]:
        """Blocks on the stream for a while without taking from it. Gives each new entry's id, and whether the script
        that wrote it offers jobs to workers."""
        found = await self.link.call("XREAD", "BLOCK", int(TIMEOUT * 500), "STREAMS", self.keys.jobs, after)
        return [(entry, b"offered" in fields) for entry, fields in found[0][1]] if found else []

    async def claim(
        self, claimant: Claimant, lease: str, room: Room, *, entries: Sequence[str] = (), alone: bool = False
    ) -> tuple[list[Claimed], NextStep]:
        """`entries` narrows the search to those that it was offered. `alone` says that it is running nothing else,
        and asks only for a job that is suspected of killing workers."""
        call = {"worker": claimant.worker, "likeness": claimant.likeness, "lease": lease, "alone": alone}
        call |= claimant.fields | room._asdict() | {"entries": entries or None}
        step, found = await self._run_and_learn(_CLAIM, call)  # A job may have brought lost contexts back.
        claimed = [Claimed(job_id.decode(), request, log, Wait(*wait)) for job_id, request, log, wait in found]
        return claimed, step.decode()

    async def pass_on(self, job_id: str, lease: str, min_context: int) -> None:
        await self._run(_PASS, {"job": job_id, "lease": lease, "min_context": min_context})

    async def fetch_request(self, job_id: str, size: int) -> bytes | None:
        """None if the job is gone."""
        parts = [await self._run(_REQUEST, {"job": job_id, "part": part}) for part in _parts(size)]
        return b"".join(parts) if all(parts) else None

    async def commit(self, claimant: Claimant, commits: Sequence[Commit], room: Room) -> tuple[set[str], bool]:
        """Gives the jobs that are no longer this worker's, and whether it should claim."""
        described = []
        for job_id, lease, chunk, usage in commits:
            await self._store_blobs(_BLOB, job_id, chunk.blobs)
            described.append((job_id, lease, *chunk.head, bool(chunk.choices), chunk.outcome or "", *usage))
        call = {"worker": claimant.worker, "fingerprint": claimant.fingerprint, "chunks": described} | room._asdict()
        forget, should_claim = await self._run(_COMMIT, call, *(encode(one.chunk) for one in commits))
        return {job_id.decode() for job_id in forget}, bool(should_claim)

    async def heartbeat(
        self,
        worker: str,
        ttl: float,
        status: Mapping[str, str | int],
        leases: Mapping[str, str],
        room: Room,
        *,
        served: int = 0,
        card: Card | None = None,
        is_leaving: bool = False,
    ) -> HeartbeatReply:
        """`leases` are those of the jobs that it is running, by their ids. Any other of its jobs is queued again."""
        call = {"worker": worker, "ttl_ms": int(ttl * 1000), "status": status, "leases": leases, "served": served}
        call |= room._asdict() | {"card": card, "leaving": is_leaving, "contexts": self.contexts.lapses_at}
        lost, *rest = await self._run_and_learn(_HEARTBEAT, call)
        return HeartbeatReply([job_id.decode() for job_id in lost], *rest)

    async def sweep(self, worker: str, ttl: float, watcher: int, *, is_thorough: bool, trusts_doorbells: bool) -> Sweep:
        call = {"worker": worker, "ttl_ms": int(ttl * 1000), "watcher": watcher, "is_thorough": is_thorough}
        return Sweep(*map(bool, await self._run(_SWEEP, call | {"trusts_doorbells": trusts_doorbells})))

    # For anyone.

    async def load_blobs(self, job_id: str, blobs: Iterable[Blob]) -> bool:
        """Fetches their bytes. False if Redis no longer has them whole."""
        key = self.keys.blobs(job_id)
        for blob in blobs:
            parts = [await self.link.call("HGET", key, f"{blob.sha256}:{part}") for part in _parts(blob.size)]
            blob.data = b"".join(filter(None, parts))
            if Blob.of(blob.data).sha256 != blob.sha256:
                return False
        return True

    async def read_card(self) -> Card:
        return as_dict(await self.link.call("HGETALL", self.keys.card))

    async def write_card(self, card: Card, *, if_lost: bool = False) -> None:
        await self._run(_CARD, {"fields": card, "if_lost": if_lost})

    async def is_removed(self) -> bool:
        return bool(await self.link.call("HEXISTS", self.keys.card, "removed"))

    async def forget_removal(self) -> bool:
        """A removed model leaves a card that keeps its name from being served. Says whether there was one."""
        return await self.is_removed() and bool(await self.link.call("DEL", self.keys.card))

    async def take_name(self, card: Card, owners: Sequence[str]) -> str | None:
        """Write an alias's card if its name is free or belongs to one of `owners`. Otherwise gives its owner."""
        owner = await self._run(_CARD, {"fields": card, "name": self.model, "owners": " ".join(owners)})
        return owner.decode() if owner else None

    async def drain(self, worker: str) -> None:
        await self._run(_DRAIN, {"worker": worker})

    async def survey(self) -> Survey:
        has_card, unfinished, longest_wait, totals, found = await self._run(_SURVEY, {})
        workers = [(name.decode(), running, as_dict(fields)) for name, running, fields in found]
        return Survey(bool(has_card), unfinished, longest_wait, as_dict(totals), workers)

    async def traffic(self) -> Traffic:
        return Traffic(*await self._run(_TRAFFIC, {}))

    async def usage(self) -> UsageSnapshot:
        def counts(amounts: Iterable[bytes]) -> dict[str, int]:
            return {field: int(amount) for field, amount in zip(fields, amounts, strict=True) if field != "v"}

        totals, listed, recent = await self._run(_USAGE, {})
        fields, days = [field.decode() for field in totals[::2]], [day.decode() for day in listed]
        return UsageSnapshot(counts(totals[1::2]), days, dict(zip(days[-2:], map(counts, recent), strict=True)))

    async def _store_blobs(self, script: Script, job_id: str, blobs: Iterable[Blob], ttl_ms: int | None = None) -> None:
        for blob in blobs:
            for part in _parts(blob.size):
                call = {"job": job_id, "field": f"{blob.sha256}:{part}", "ttl_ms": ttl_ms}
                await self._run(script, call, blob.data[part * PART_BYTES : (part + 1) * PART_BYTES])

    async def _follow(self, script: Script, job_id: str, call: dict[str, Any], *texts: bytes) -> Progress:
        state, *rest = await self._run(script, call | {"job": job_id}, *texts)
        return Progress(state.decode(), *rest)

    async def _run_and_learn(self, script: Script, call: Mapping[str, object]) -> Any:
        """For a script whose reply ends with the contexts, or with an empty list. Gives the rest."""
        try:
            *rest, contexts = await self._run(script, call)
        except RedisUnavailableError:
            self.contexts.note_outage()
            raise
        if contexts:
            self.contexts.learn(contexts[0], as_dict(contexts[1]))
        return rest

    async def _run(self, script: Script, call: Mapping[str, object], *texts: bytes) -> Any:
        await self.link.connect()
        if not self.link.is_cluster:
            return await script.run(self.link, [self.keys.jobs], {**call, "publish": "PUBLISH"}, *texts)
        # While a slot moves its keys are on two nodes, and a script would stop halfway or see only some of them.
        # A Cluster refuses a command in that state if it names several keys and one is missing, so one always is.
        return await script.run(self.link, self.keys.fence, {**call, "publish": "SPUBLISH"}, *texts)


def _parts(size: int) -> range:
    return range(-(-size // PART_BYTES))


def _record(job: Job, retention: Retention, contexts: Contexts) -> dict[str, Any]:
    """What `create` in following.lua takes."""
    conversation, previous_turn = job.affinity()
    return vars(retention) | {
        "format": job.stored_format,
        "task": job.task if job.stored_format > 1 else None,
        "adapter": job.adapter,
        "key": job.api_key_id,
        "user": job.user,
        "end_user": job.end_user or None,
        "sheds": None if job.makes_blobs else 1,
        "metered": 0 if job.is_metered else None,
        "cost": min(max(job.work // _TOKENS_PER_COST, 1), _HIGHEST_COST),
        "priority": job.priority,
        "is_background": job.is_background,
        "uses_engine": job.uses_engine,
        "conversation": conversation,
        "previous_turn": previous_turn,
        "contexts": contexts.lapses_at,
    }
