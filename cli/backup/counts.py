"""Merges a backup's usage and spending into Redis's, so that each sum still agrees with its parts.

The larger count holds only for the smallest parts: one end user on one day, and what a sum has beyond its parts.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

import msgspec

from cli.backup.archive import Piece
from cli.backup.contents import tag_of
from cli.backup.values import add, counts_of, merge, read_counts
from shared.queue.job_queue import JobQueue
from shared.redis.link import Link
from shared.redis.names import ModelKeys
from shared.usage import COUNTS


class Counts:
    def __init__(self, link: Link) -> None:
        self._link = link
        # The backup's totals, less its days, by model.
        self._undated = defaultdict[str, Counter[str]](Counter)
        # The tokens that usage has gained, by the API key's id and the day or month.
        self._gained = Counter[tuple[str, str]]()

    async def usage(self, pieces: list[Piece]) -> None:
        """All the pieces of one hash: a model's totals, or one of its days."""
        key, saved = pieces[0].key, counts_of(pieces)
        model, day = tag_of(key), key.rpartition(":")[2]
        if key == (totals := ModelKeys(model).usage):
            self._undated[model].update(saved)
            return
        self._undated[model].subtract(_sums(saved))
        gains = _gains(saved, await read_counts(self._link, key))
        await add(self._link, {key: gains, totals: _sums(gains)}, pieces[0].expires_ms)
        for field, amount in _sums(gains).items():
            if field.endswith("_tokens"):
                for period in (day, day[:7]):
                    self._gained[field.partition(":")[0], period] += amount

    async def spent(self, piece: Piece) -> None:
        """It comes after usage. A month's count has no days of its own, so it gains what usage gained."""
        saved, held = int(piece.items[0]), int(await self._link.call("GET", piece.key) or 0)
        gained = self._gained[tag_of(piece.key), piece.key.rpartition(":")[2]]
        count = max(saved, held + min(saved, gained))
        await merge(self._link, msgspec.structs.replace(piece, items=[b"%d" % count]), are_counts=True)

    async def finish(self) -> None:
        """Raises each total by what the backup has beyond its days, as far as Redis has less."""
        for model, saved in self._undated.items():
            queue = JobQueue(self._link, model)
            totals, days, recent = await queue.usage()
            held = Counter(totals)
            for day in days:
                held.subtract(recent.get(day) or await read_counts(self._link, queue.keys.usage_on(day)))
            gains = {field: max(saved[field] - max(held[field], 0), 0) for field in _sums(saved)}
            await add(self._link, {queue.keys.usage: gains})
            if "v" in saved:
                await self._link.call("HSETNX", queue.keys.usage, "v", saved["v"])


def _sums(counts: Mapping[str, int]) -> dict[str, int]:
    """The fields `KEY:COUNT`, of which each `KEY:COUNT:USER` is a part."""
    return {field: amount for field, amount in counts.items() if field.partition(":")[2] in COUNTS}


def _by_sum(counts: Iterable[tuple[str, int]]) -> Counter[str]:
    """What the end users have of each sum."""
    named = Counter[str]()
    for field, amount in counts:
        if len(words := field.split(":", 2)) == 3:
            named[":".join(words[:2])] += amount
    return named


def _gains(saved: Mapping[str, int], held: Mapping[str, int]) -> dict[str, int]:
    """What to add to one day."""
    gains = {field: max(amount - held.get(field, 0), 0) for field, amount in saved.items()}
    saved_named, held_named, gained_named = (_by_sum(counts.items()) for counts in (saved, held, gains))
    for field, amount in _sums(saved).items():
        held_unnamed = max(held.get(field, 0) - held_named[field], 0)
        gains[field] = gained_named[field] + max(amount - saved_named[field] - held_unnamed, 0)
    return {field: amount for field, amount in gains.items() if amount or field not in held}
