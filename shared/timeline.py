"""Where a job's time went, as its chunks tell it. Every time here is in milliseconds since 1970."""

import time
from dataclasses import dataclass

from shared.chunks import Acceptance, Chunk


def now_ms() -> float:
    return time.time() * 1000


@dataclass(slots=True)
class Attempt:
    """One worker's part in a job, and the wait before it."""

    worker: str
    queued_at: float
    claimed_at: float
    # How much of that wait was for the model to load.
    load_ms: float
    # The completion tokens that earlier workers made.
    tokens_before: int
    first_output_at: float | None = None
    # For a worker that was taken over from, this is its last sign of life.
    ended_at: float | None = None


class Timeline:
    """Chunks are stamped by Redis's clock. Their times are moved to this process's, so no duration mixes the two.
    A worker from before these stamps is timed by when its chunks arrive."""

    def __init__(self) -> None:
        self.queued_at = now_ms()
        # When this process last put the job in Redis. None for a job that was there already.
        self.stored_at: float | None = self.queued_at
        self.attempts: list[Attempt] = []
        self.first_output_at: float | None = None
        # Of the chunks that have output, only each worker's first need be noted.
        self.awaits_output = False
        self._skew = 0.0

    def note(self, chunk: Chunk, tokens_before: int) -> None:
        if chunk.accepted:
            self._begin(chunk.accepted, tokens_before)
        if not self.attempts:
            return
        attempt = self.attempts[-1]
        made_at = max(chunk.made_at + self._skew if chunk.made_at else now_ms(), attempt.claimed_at)
        if chunk.choices and self.awaits_output:
            attempt.first_output_at, self.awaits_output = made_at, False
            self.first_output_at = self.first_output_at or made_at
        if chunk.done:
            attempt.ended_at = made_at

    @property
    def takeover_ms(self) -> float:
        """How long the reply stood still between its workers."""
        return sum(attempt.claimed_at - attempt.queued_at for attempt in self.attempts[1:])

    def _begin(self, accepted: Acceptance, tokens_before: int) -> None:
        last = self.attempts[-1] if self.attempts else None
        if accepted.claimed_at and not last:
            if self.stored_at is None:
                self.queued_at = accepted.queued_at
            else:
                self._skew = self.stored_at - accepted.queued_at
        claimed_at = accepted.claimed_at + self._skew if accepted.claimed_at else now_ms()
        queued_at = self.queued_at
        if last:
            quiet_since = accepted.queued_at + self._skew if accepted.claimed_at else claimed_at
            queued_at = last.ended_at = max(quiet_since, last.first_output_at or last.claimed_at)
        claimed_at = max(claimed_at, queued_at)
        load_ms = min(accepted.load_ms, claimed_at - queued_at)
        self.attempts.append(Attempt(accepted.worker, queued_at, claimed_at, load_ms, tokens_before))
        self.awaits_output = True
