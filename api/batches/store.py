"""Batches in Redis."""

import json
import logging
import re
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from api.batches.index import Index
from shared.api_keys import ApiKey
from shared.chunks import Tally
from shared.errors import Code, RequestError
from shared.redis.link import Link, ScriptError
from shared.redis.names import OPEN_BATCHES, batch_keys
from shared.redis.scripts import Script, as_dict, read_lua

logger = logging.getLogger(__name__)

WINDOW_SECONDS = 24 * 3600
RUNNING = ("validating", "in_progress")
OPEN = (*RUNNING, "cancelling")
_STAGES = ("in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled")
_COUNTED = ("prompt_tokens", "cached_tokens", "completion_tokens", "reasoning_tokens")
_CHANGE = Script(read_lua("api.batches", "batch"))
_SNAPSHOT = Script("return {redis.call('HGETALL', KEYS[1]), redis.call('GET', KEYS[2]) or ''}", flags="no-writes")


@dataclass(frozen=True)
class Batch:
    id: str
    fields: dict[str, str]

    @property
    def status(self) -> str:
        return self.fields["status"]

    @property
    def api_key(self) -> ApiKey:
        """As it was when the batch was made."""
        return msgspec.json.decode(self.fields["key"], type=ApiKey)

    def number(self, name: str) -> int:
        return int(self.fields.get(name, 0))

    def file_id(self, kind: str) -> str:
        return f"file-{self.id.removeprefix('batch_')}-{kind}"

    def shown(self) -> dict[str, Any]:
        fields = self.fields
        return {
            "id": self.id,
            "object": "batch",
            "completion_window": "24h",
            **{
                name: fields.get(name)
                for name in ("status", "endpoint", "input_file_id", "output_file_id", "error_file_id")
            },
            **{f"{stage}_at": self.number(f"{stage}_at") or None for stage in ("created", "expires", *_STAGES)},
            "request_counts": {name: self.number(name) for name in ("total", "completed", "failed")},
            "errors": {"object": "list", "data": json.loads(fields["errors"])} if "errors" in fields else None,
            "metadata": json.loads(fields["metadata"]),
            # A batch that an older version ran has no counts.
            "usage": self._usage() if "prompt_tokens" in fields or not self.number("completed") else None,
        }

    def _usage(self) -> dict[str, Any]:
        read, cached, made, reasoning = map(self.number, _COUNTED)
        return {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": cached},
            "output_tokens": made,
            "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": read + made,
        }


class Batches:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.index = Index(link, "batches", usual_page=20)
        self._damaged: set[bytes] = set()

    async def add(self, api_key: ApiKey, file_id: str, endpoint: str, metadata: object, ttl: int) -> Batch:
        batch_id, now = f"batch_{secrets.token_hex(12)}", int(time.time())
        fields = {"v": 1, "status": "validating", "key": msgspec.json.encode(api_key).decode()}
        fields |= {"endpoint": endpoint, "input_file_id": file_id, "metadata": json.dumps(metadata), "file_ttl": ttl}
        fields |= {"created_at": now, "expires_at": now + WINDOW_SECONDS}
        key, expires_at = batch_keys(batch_id)[0], now + WINDOW_SECONDS + ttl
        async with self._link.replicated(key, OPEN_BATCHES, self.index.key(api_key.id)):
            # Listed as open first: a batch that exists is then sure to be run, and a bare name is dropped in time.
            await self._link.call("ZADD", OPEN_BATCHES, now, batch_id)
            await self._link.call("HSET", key, *(word for pair in fields.items() for word in pair))
            await self._link.call("EXPIREAT", key, expires_at)
            await self.index.add(api_key.id, batch_id, expires_at)
        return Batch(batch_id, {name: str(value) for name, value in fields.items()})

    async def read(self, batch_id: str) -> Batch | None:
        fields = as_dict(await self._link.call("HGETALL", batch_keys(batch_id)[0]))
        return Batch(batch_id, fields) if fields else None

    async def snapshot(self, batch_id: str) -> tuple[dict[bytes, bytes], bytes]:
        """Its fields and the bitmap of its finished lines, at one instant."""
        fields, finished = await _SNAPSHOT.run(self._link, batch_keys(batch_id)[:2], {})
        return dict(zip(fields[::2], fields[1::2], strict=True)), finished

    async def lease(self, batch_id: str, lease: str, seconds: float) -> Batch | None:
        """Take or renew the right to run it. None if another run has that."""
        return await self._change(batch_id, {"lease": lease, "lease_ms": int(seconds * 1000)})

    async def record(self, batch_id: str, line: int, result: bytes, tally: Tally | None) -> Batch | None:
        """Only a line's first result is kept. One without a tally has failed."""
        usage = {name: str(getattr(tally, name)) for name in _COUNTED} if tally else {}
        async with self._link.replicated(*batch_keys(batch_id)):
            return await self._change(batch_id, {"line": line, "has_failed": not tally, "usage": usage}, result)

    async def move(self, batch_id: str, origins: tuple[str, ...], status: str, **fields: object) -> Batch | None:
        changes = {"status": status, f"{status}_at": str(int(time.time()))} | fields
        async with self._link.replicated(*batch_keys(batch_id)):
            return await self._change(batch_id, {"from": origins, "set": changes})

    async def cancel(self, batch: Batch) -> Batch:
        """One that has already ended stays as it is."""
        return await self.move(batch.id, RUNNING, "cancelling") or batch

    async def find(self, owner: str | None, batch_id: str) -> Batch | None:
        """With None for `owner`, whoever's it is."""
        batch = await self.read(batch_id) if re.fullmatch(r"batch_[0-9a-f]{24}", batch_id) else None
        return batch if batch and owner in (None, batch.api_key.id) else None

    async def get(self, owner: str | None, batch_id: str) -> Batch:
        if not (batch := await self.find(owner, batch_id)):
            raise RequestError(Code.NOT_FOUND, f"There is no batch {batch_id[:100]!r}. It may have expired.")
        return batch

    async def newest(self, owners: Sequence[str], count: int, *, only_theirs: bool) -> list[Batch]:
        """The unfinished batches, and then the finished ones of `owners`. Each group has its newest first."""
        listed = [one.decode(errors="replace") for one in await self._link.call("ZREVRANGE", OPEN_BATCHES, 0, -1)]
        ages: dict[str, float] = {}
        for owner in owners:
            ages |= await self.index.ages(owner)
        found: dict[str, Batch] = {}
        for ids, may_have_ended in (
            ([batch_id for batch_id in listed if batch_id in ages or not only_theirs], False),
            (sorted(ages, key=ages.__getitem__, reverse=True), True),
        ):
            for batch_id in ids:
                if len(found) == count:
                    break
                with suppress(ScriptError, KeyError, ValueError):  # A damaged one is reported by the batch worker.
                    if (batch := await self.find(None, batch_id)) and (batch.status in OPEN or may_have_ended):
                        found.setdefault(batch_id, batch)
        return list(found.values())

    async def unattended(self) -> list[str]:
        """The open batches that no batch worker is running, oldest first."""
        found, (seconds, micros) = [], await self._link.call("TIME")
        now_ms = seconds * 1000 + micros / 1000
        for member in await self._link.call("ZRANGE", OPEN_BATCHES, 0, -1):
            try:
                batch = await self.read(member.decode())
                if batch and batch.status in OPEN:
                    found += [] if float(batch.fields.get("leased_until", 0)) > now_ms else [batch.id]
                elif batch or float(await self._link.call("ZSCORE", OPEN_BATCHES, member) or 0) < time.time() - 60:
                    await self._link.call("ZREM", OPEN_BATCHES, member)
            except (ScriptError, KeyError, ValueError) as error:  # It must not keep the others from running.
                if member not in self._damaged:
                    self._damaged.add(member)
                    name = member.decode(errors="replace")
                    logger.error("Batch %s is damaged in Redis, so it is passed over: %r", name, error)
        return found

    async def reading(self, owner: str, file_id: str) -> Batch | None:
        """A batch that has yet to run this file. One that is being cancelled does not count: in a full Redis it
        cannot end, and deleting files is the way to make room."""
        for member in await self._link.call("ZRANGE", OPEN_BATCHES, 0, -1):
            batch = await self.find(owner, member.decode())
            if batch and batch.status in RUNNING and batch.fields["input_file_id"] == file_id:
                return batch
        return None

    async def finished_lines(self, batch_id: str) -> set[int]:
        bits = await self._link.call("GET", batch_keys(batch_id)[1]) or b""
        return {8 * place + bit for place, byte in enumerate(bits) for bit in range(8) if byte & 0x80 >> bit}

    async def _change(self, batch_id: str, call: dict[str, object], *texts: bytes) -> Batch | None:
        fields = await _CHANGE.run(self._link, batch_keys(batch_id), call, *texts)
        return Batch(batch_id, as_dict(fields)) if fields else None
