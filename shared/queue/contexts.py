"""The sorts of worker that a model has had lately, and which of them a job should wait for."""

import time
from collections.abc import Mapping

# A sort whose workers have gone is waited for this long, or the longer time while some worker is loading.
ABSENCE_MS, RELOAD_MS = 60_000, 600_000
_LOADING = "loading"


class Contexts:
    """A copy of the model's `contexts` key. It is written back to Redis, which may have lost it.
    A sort is a context length, a fingerprint and adapters, with spaces between. Times are by Redis's clock."""

    def __init__(self) -> None:
        self.lapses_at: dict[str, int] = {}
        self._now_ms, self._checked_at = 0, time.monotonic()

    @property
    def has_had_workers(self) -> bool:
        return any(sort != _LOADING for sort in self.lapses_at)

    def longest(self, adapter: str | None = None, fingerprint: str | None = None) -> int:
        """Among the workers that are ready or worth waiting for, and that have this adapter and this fingerprint."""
        since = self._now_ms - (RELOAD_MS if self.lapses_at.get(_LOADING, 0) > self._now_ms else ABSENCE_MS)
        awaited = (sort.split() for sort, until in self.lapses_at.items() if until > since and sort != _LOADING)
        lengths = (
            int(length)
            for length, theirs, *adapters in awaited
            if fingerprint in (None, theirs) and adapter in (None, *adapters)
        )
        return max(lengths, default=0)

    def learn(self, now_ms: int, found: Mapping[str, str]) -> None:
        known = self.lapses_at
        known = known | {sort: max(int(float(until)), known.get(sort, 0)) for sort, until in found.items()}
        self.lapses_at = {sort: until for sort, until in known.items() if until > now_ms - RELOAD_MS}
        self._now_ms, self._checked_at = now_ms, time.monotonic()

    def note_outage(self) -> None:
        """No worker can show that it is alive while Redis is away, so that time counts against none."""
        before, self._checked_at = self._checked_at, time.monotonic()
        lost_ms = int((self._checked_at - before) * 1000)
        self._now_ms += lost_ms
        self.lapses_at = {sort: until + lost_ms for sort, until in self.lapses_at.items()}
