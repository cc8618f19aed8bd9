"""The jobs that this worker holds."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from shared.chunks import Acceptance, Chunk, Delta, Head, merge
from shared.errors import Failure
from worker.tasks.base import Generation


@dataclass(eq=False)
class Claim:
    """One job under one lease, with what it has made since its last chunk."""

    job_id: str
    lease: str
    head: Head = field(default_factory=Head)
    num_choices: int = 1
    # Its choices for each prompt.
    n: int = 1
    is_background: bool = False
    # One that only tokenises uses nothing of the model.
    is_counted: bool = True
    generation: Generation | None = None
    accepted: Acceptance | None = None
    deltas: list[Delta] = field(default_factory=list)
    error: Failure | None = None
    is_done: bool = False
    # Sent, but Redis has not confirmed it. It is sent again unchanged, since it may have been stored.
    unconfirmed: Chunk | None = None
    # Set once a token of it has been committed, or it is no longer ours.
    settled: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def num_slots(self) -> int:
        return self.generation.num_unfinished if self.generation else self.num_choices

    @property
    def has_news(self) -> bool:
        return bool(self.unconfirmed or self.accepted or self.deltas or self.is_done)

    def next_chunk(self) -> Chunk:
        if self.unconfirmed is None:
            choices = merge(self.deltas)
            self.head = self.head.after(choices)
            self.unconfirmed = Chunk(*self.head, self.accepted, choices, self.error, self.is_done)
            self.accepted, self.deltas = None, []
        return self.unconfirmed


class Holdings:
    def __init__(self) -> None:
        self._claims: dict[str, Claim] = {}
        self.served = 0
        self.on_drop: Callable[[Generation], None] = lambda _: None
        # Set when it may be worth claiming: a slot has come free, or a job has arrived.
        self.wake = asyncio.Event()
        # A beat gives back the jobs that it does not list, so it must not overlap a claim.
        self.lock = asyncio.Lock()

    def __iter__(self) -> Iterator[Claim]:
        return iter(list(self._claims.values()))

    def __len__(self) -> int:
        return len(self._claims)

    def __contains__(self, claim: Claim) -> bool:
        return self._claims.get(claim.job_id) is claim

    def add(self, claim: Claim) -> None:
        if voided := self._claims.get(claim.job_id):
            self.drop(voided)
        self._claims[claim.job_id] = claim

    def drop(self, claim: Claim) -> None:
        if claim in self:
            del self._claims[claim.job_id]
            if claim.generation:
                self.on_drop(claim.generation)
            claim.settled.set()
            self.wake.set()
