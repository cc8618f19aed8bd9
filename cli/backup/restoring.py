"""Copies a backup into Redis. What is there already stays, so doing it twice, or again after a failure, is safe."""

import secrets
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from itertools import groupby

import msgspec
from pydantic import ValidationError

from api.batches.store import OPEN, Batches
from cli.backup.archive import Piece
from cli.backup.contents import DEFINITIONS_VERSION, Kind, batch_id_of, kind_of
from cli.backup.counts import Counts
from cli.backup.values import fields_of, find_keys, flat, has_expired, key_on_each_node, merge
from shared import audit
from shared.api_keys import current_of, decode_stored, read_stored
from shared.errors import FatalError, RedisCallError
from shared.key_admin import KeyAdmin
from shared.models.definitions import Definition
from shared.queue.job_queue import JobQueue
from shared.redis.link import Link
from shared.redis.names import API_KEYS, DEFINITIONS, OPEN_BATCHES, RESTORING, file_keys
from shared.system.tasks import Background

_LOCK_SECONDS = 10
# A fleet that has only been started has definitions and cards, and none of these.
_SIGNS_OF_USE = {Kind.KEYS: "keys", Kind.USAGE: "usage", Kind.FILE: "files", Kind.BATCH: "batches"}


async def signs_of_use(link: Link) -> list[str]:
    found = await find_keys(link)
    return [word for kind, word in _SIGNS_OF_USE.items() if found[kind]]


class Restoring:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.restored, self.kept, self.expired = Counter[Kind](), Counter[Kind](), Counter[Kind]()
        # Sentences for the operator.
        self.notes: list[str] = []
        self._counts = Counts(link)
        self._unfinished: dict[str, bytes] = {}

    async def run(self, pieces: Iterable[Piece]) -> None:
        async with self._alone(), self._link.replicated(*await key_on_each_node(self._link)):
            for unit, own in groupby(pieces, lambda piece: piece.unit):
                if unit:
                    await self._unit(unit, own)
                else:
                    for _, of_key in groupby(own, lambda piece: piece.key):
                        await self._value(of_key)
            await self._counts.finish()
            # Last, since a batch worker takes them up at once.
            for batch_id, created_at in self._unfinished.items():
                await self._link.call("ZADD", OPEN_BATCHES, "NX", created_at, batch_id)

    @asynccontextmanager
    async def _alone(self) -> AsyncIterator[None]:
        """Two restores at once would each add the parts of the same file."""
        if not await self._link.call("SET", RESTORING, audit.operator(), "NX", "EX", _LOCK_SECONDS):
            raise FatalError(f"Another restore is running. If it was killed, try again in {_LOCK_SECONDS} s.")
        renewing = Background()
        renewing.repeat(lambda: self._link.call("EXPIRE", RESTORING, _LOCK_SECONDS), 1)
        try:
            yield
        finally:
            await renewing.close()
            with suppress(RedisCallError):
                await self._link.call("DEL", RESTORING)

    async def _value(self, pieces: Iterable[Piece]) -> None:
        usage = []
        for piece in pieces:
            if kind_of(piece.key) == Kind.USAGE and piece.value_type == "hash":
                usage.append(piece)
            else:
                await self._piece(piece)
        if usage and not has_expired(usage[0]):
            await self._counts.usage(usage)
            self.restored[Kind.USAGE] += 1

    async def _piece(self, piece: Piece) -> None:
        kind = kind_of(piece.key)
        if kind == Kind.KEYS:
            await self._keys(piece)
        elif kind == Kind.DEFINITIONS:
            await self._definitions(piece)
        elif kind and not has_expired(piece):
            await (self._counts.spent(piece) if kind == Kind.SPENT else merge(self._link, piece))
            self.restored[kind] += 1

    async def _definitions(self, piece: Piece) -> None:
        names = fields_of(piece)
        present = await self._link.call("HKEYS", DEFINITIONS)
        for text in names.values():
            with suppress(ValidationError):  # A newer version's is copied all the same.
                definition = Definition.model_validate_json(text)
                for name in () if definition.name.encode() in present else definition.names:
                    await JobQueue(self._link, name).forget_removal()
        self.restored[Kind.DEFINITIONS] = num_new = await merge(self._link, piece)
        self.kept[Kind.DEFINITIONS] = len(names) - num_new
        await self._link.call("HSET", DEFINITIONS, DEFINITIONS_VERSION, secrets.token_hex(8))

    async def _unit(self, unit: str, pieces: Iterable[Piece]) -> None:
        """A file, a batch or a card: all of it, or none."""
        if kind_of(unit) == Kind.FILE and await self._is_of_another_run(unit):
            return
        is_there, begun = await self._link.call("EXISTS", unit), set[str]()
        for piece in pieces:
            kind = kind_of(piece.key) or Kind.PART
            fields = fields_of(piece) if kind == Kind.BATCH else {}
            if is_there:
                self.kept[kind] += 1
            elif has_expired(piece):
                self.expired[kind] += 1
                continue
            else:
                # It replaces whatever a restore that failed has left of the key.
                await merge(self._link, piece, replaces=piece.key not in begun)
                begun.add(piece.key)
                self.restored[kind] += 1
            if fields.get(b"status", b"").decode() in OPEN:
                self._unfinished[batch_id_of(unit)] = fields.get(b"created_at", b"0")

    async def _is_of_another_run(self, file_key: str) -> bool:
        """Whether it is the results of a batch that Redis has too, and that is unfinished or has no such file."""
        if not (batch := await Batches(self._link).read(batch_id_of(file_key))):
            return False
        own = filter(None, map(batch.fields.get, ("output_file_id", "error_file_id")))
        return file_key not in (file_keys(file_id)[0] for file_id in own)

    async def _keys(self, piece: Piece) -> None:
        """A key that Redis has keeps its secrets and limits. One that is revoked on either side ends up revoked."""
        saved, present = decode_stored(fields_of(piece)), (await read_stored(self._link)).by_id()
        names = {key.name for key in map(current_of, present.values()) if not key.is_revoked}
        texts: dict[bytes, bytes] = {}
        for key_id, entries in saved.by_id().items():
            key = current_of(entries)
            if key_id in present:
                is_revoked_here = current_of(present[key_id]).is_revoked
                if key.is_revoked and not is_revoked_here:
                    await KeyAdmin(self._link, audit.operator(), is_quiet=True).revoke(key_id)
                    self.notes.append(f"The key of {key.name} is revoked in the backup, and now here too.")
                elif is_revoked_here and not key.is_revoked:
                    self.notes.append(f"The key of {key.name} was revoked here, and stays revoked.")
                elif not key.is_revoked:
                    self.kept[Kind.KEYS] += 1
                continue
            name = key.name
            if name in names and not key.is_revoked:
                name = f"{name[:47]}-{key_id}"
                self.notes.append(f"Another key here is called {key.name}, so the backup's is now {name}.")
            for digest, one in entries.items():
                texts[digest.encode()] = msgspec.json.encode(msgspec.structs.replace(one, name=name))
            self.restored[Kind.KEYS] += not key.is_revoked
        if texts:
            await merge(self._link, Piece(API_KEYS, "hash", flat(texts.items())))
        if saved.damaged:
            self.notes.append(f"Entries of {API_KEYS} that do not decode were left out: {len(saved.damaged)}.")
