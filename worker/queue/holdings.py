"""The jobs that this worker holds."""

import asyncio
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from shared.chunks import Acceptance, Chunk, Delta, Head, Tally, merge
from shared.errors import Failure
from shared.queue.job_queue import Room, Usage, Wait
from worker.tasks.base import AnyTask

_MOST_OFFERS = 256


@dataclass(eq=False)
class Claim:
    """One job under one lease, with what it has made since its last chunk."""

    job_id: str
    lease: str
    wait: Wait
    head: Head = field(default_factory=Head)
    # None until its request has been read.
    task: AnyTask | None = None
    accepted: Acceptance | None = None
    deltas: list[Delta] = field(default_factory=list)
    error: Failure | None = None
    is_done: bool = False
    # Sent, but Redis has not confirmed it. It is sent again unchanged, since it may have been stored.
    unconfirmed: Chunk | None = None
    # Set once a token of it has been committed, or it is no longer ours.
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    # By this process's monotonic clock.
    claimed_at: float = field(default_factory=time.monotonic, init=False)
    _fingerprint: str | None = field(default=None, init=False)
    _has_output: bool = field(default=False, init=False)

    @property
    def num_slots(self) -> int:
        if self.is_done or not self.task:
            return int(not self.is_done)
        if not self.task.job.uses_engine:
            return 0
        return self.task.num_unfinished if self.task.choices else self.task.cost

    @property
    def is_background(self) -> bool:
        return bool(self.task and self.task.job.is_background)

    @property
    def has_news(self) -> bool:
        return bool(self.unconfirmed or self.accepted or self.deltas or self.is_done)

    def next_chunk(self) -> Chunk:
        if self.unconfirmed is None:
            choices = merge(self.deltas)
            self.head = self.head.after(choices)
            self._fingerprint = self.accepted.fingerprint if self.accepted else self._fingerprint
            made_by = self._fingerprint if choices else None
            ended_at = int(time.time()) if self.is_done else None
            self.unconfirmed = Chunk(*self.head, self.accepted, choices, self.error, self.is_done, made_by, ended_at)
            if self.is_done or (choices and not self._has_output):
                self.unconfirmed.made_at = self.wait.claimed_at + round((time.monotonic() - self.claimed_at) * 1000)
                self._has_output = True
            self.accepted, self.deltas = None, []
        return self.unconfirmed

    def usage_of(self, chunk: Chunk) -> Usage:
        if not (self.task and self.task.job.uses_engine):
            return Usage()
        tally = Tally(self.task.job.choices_per_prompt)
        tally.count(chunk)
        steps = max((len(delta.ids) for delta in chunk.choices), default=0)
        wait_ms = self.wait.claimed_at - self.wait.queued_at if chunk.accepted else -1
        return Usage(
            tally.prompt_tokens, tally.completion_tokens, tally.cached_tokens, steps, wait_ms, tally.units or False
        )


class Holdings:
    def __init__(self) -> None:
        self.capacity = 0
        # Whether the engine is out of memory for sequences.
        self.is_starved: Callable[[], bool] = lambda: False
        self._claims: dict[str, Claim] = {}
        self.served = 0
        self.on_drop: Callable[[AnyTask], None] = lambda _: None
        # Set when it is worth claiming: either the entries that were offered, or (None) whatever is waiting.
        self.has_prospects = asyncio.Event()
        self._offered: list[str] | None = None
        # Set when the next heartbeat should not wait for its time.
        self.has_changed = asyncio.Event()
        # A heartbeat gives back the jobs that it does not list, so it must not overlap a claim.
        self.lock = asyncio.Lock()

    def __iter__(self) -> Iterator[Claim]:
        return iter(list(self._claims.values()))

    def __len__(self) -> int:
        return len(self._claims)

    def __contains__(self, claim: Claim) -> bool:
        return self._claims.get(claim.job_id) is claim

    @property
    def num_free(self) -> int:
        """Slots that nothing holds. Below zero, jobs are sharing them."""
        free = self.capacity - sum(claim.num_slots for claim in self._claims.values())
        return min(free, -1) if self.is_starved() else free

    @property
    def room(self) -> Room:
        """A live job needs only one slot to start, however wide it is: the runner shares the slots among jobs."""
        load = num_live = num_background = 0
        for claim in self._claims.values():
            if slots := claim.num_slots:
                load += slots
                num_background += claim.is_background
                num_live += not claim.is_background
        if self.is_starved():
            return Room(load, min(num_background, self.capacity - num_live), 0)
        return Room(load, self.capacity - num_live, self.capacity - load)

    def wake(self, entry: str | None = None) -> None:
        if entry and self._offered is not None and len(self._offered) < _MOST_OFFERS:
            self._offered.append(entry)
        else:
            self._offered = None
        self.has_prospects.set()

    def take_offers(self) -> list[str]:
        """Empty if the whole queue is to be searched."""
        offered, self._offered = self._offered, []
        self.has_prospects.clear()
        return offered or []

    def add(self, claim: Claim) -> None:
        if voided := self._claims.get(claim.job_id):
            self.drop(voided)
        self._claims[claim.job_id] = claim

    def drop(self, claim: Claim) -> None:
        if claim in self:
            del self._claims[claim.job_id]
            if claim.task:
                self.on_drop(claim.task)
            claim.settled.set()
            if not claim.is_done:  # A finished job's slots were given up in its last commit.
                self.wake()

    def give_back(self, claim: Claim) -> None:
        """The next heartbeat puts it in the queue again."""
        self.drop(claim)
        self.has_changed.set()
