"""Copies a running fleet's data out of Redis, without writing there."""

from collections import Counter
from collections.abc import Callable

from api.batches.store import OPEN, Batches
from cli.backup.archive import Piece
from cli.backup.contents import DEFINITIONS_VERSION, Kind, batch_id_of
from cli.backup.values import find_keys, flat, read_expiry, read_value
from shared.api_keys import current_of, read_stored
from shared.redis.link import Link
from shared.redis.names import API_KEYS, DEFINITIONS, batch_keys

# They name a batch worker of the fleet that is being copied.
_LEASE = (b"lease", b"leased_until")


class Saving:
    def __init__(self, link: Link, write: Callable[[Piece], None]) -> None:
        self._link, self._write = link, write
        self._counts = Counter[Kind]()

    async def run(self) -> Counter[Kind]:
        """Gives how much was saved. Pieces come in the order in which they are to be restored."""
        # Batches are listed first, so that the key and the file of each are there when the rest is.
        batches = dict.fromkeys(map(batch_id_of, (await find_keys(self._link))[Kind.BATCH]))
        found = await find_keys(self._link)
        await self._keys()
        await self._definitions()
        for key in found[Kind.CARD]:
            await self._card(key)
        for kind in (Kind.MODELS, Kind.USAGE, Kind.SPENT, Kind.CHANGES):
            for key in found[kind]:
                self._counts[kind] += await self._copy(key)
        for key in found[Kind.FILE]:
            if batch_id_of(key) not in batches:
                await self._file(key)
        for batch_id in batches:
            await self._batch(batch_id)
        for key in found[Kind.INDEX]:
            await self._copy(key)
        return self._counts

    async def _keys(self) -> None:
        stored = await read_stored(self._link)
        if stored.texts:
            self._write(Piece(API_KEYS, "hash", flat(stored.texts.items())))
        self._counts[Kind.KEYS] = sum(not current_of(entries).is_revoked for entries in stored.by_id().values())

    async def _definitions(self) -> None:
        fields = await self._link.call("HGETALL", DEFINITIONS)
        fields.pop(DEFINITIONS_VERSION, None)
        if fields:
            self._write(Piece(DEFINITIONS, "hash", flat(fields.items())))
        self._counts[Kind.DEFINITIONS] = len(fields)

    async def _card(self, key: str) -> None:
        if (fields := await self._link.call("HGETALL", key)) and b"removed" not in fields:
            self._write(Piece(key, "hash", flat(fields.items()), await read_expiry(self._link, key), unit=key))

    async def _file(self, key: str) -> None:
        """Its description is read last. If that is gone, the file was deleted meanwhile, and is not restored."""
        await self._copy(f"{key}:parts", unit=key)
        self._counts[Kind.FILE] += await self._copy(key, unit=key)

    async def _batch(self, batch_id: str) -> None:
        """Results are only ever added. So a running batch is copied as it was at one instant, by its counts."""
        key, finished_key, *results = batch_keys(batch_id)
        fields, finished = await Batches(self._link).snapshot(batch_id)
        if not fields:
            return
        expires_ms = await read_expiry(self._link, key)
        for parts, outcome in zip(results, (b"completed", b"failed"), strict=True):
            if fields.get(b"status", b"").decode() in OPEN:
                async for piece in read_value(self._link, parts, key, longest=int(fields.get(outcome, 0))):
                    self._write(piece)
            else:
                await self._file(parts.removesuffix(":parts"))
        if finished:
            self._write(Piece(finished_key, "string", [finished], expires_ms, unit=key))
        kept = flat(pair for pair in fields.items() if pair[0] not in _LEASE)
        self._write(Piece(key, "hash", kept, expires_ms, unit=key))
        self._counts[Kind.BATCH] += 1

    async def _copy(self, key: str, unit: str = "") -> bool:
        """Whether it was there."""
        was_there = False
        async for piece in read_value(self._link, key, unit):
            self._write(piece)
            was_there = True
        return was_there
