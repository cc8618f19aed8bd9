"""Files in Redis: a description of each, and a list of its parts."""

import re
import secrets
import time
from collections.abc import AsyncIterable, AsyncIterator
from typing import Literal

import msgspec

from api.batches.index import MAX_PAGE, Index
from shared.errors import Code, RequestError
from shared.redis.link import Link
from shared.redis.names import file_keys

PART_BYTES = 64 * 1024
_PARTS_AT_A_TIME = 32
_UPLOAD_SECONDS = 600


class File(msgspec.Struct):
    id: str
    bytes: int
    filename: str
    purpose: str
    created_at: int
    expires_at: int
    object: Literal["file"] = "file"
    status: Literal["processed"] = "processed"


class _Stored(msgspec.Struct):
    file: File
    owner: str
    v: int = 1


class Files:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.index = Index(link, "files", usual_page=MAX_PAGE)

    async def add(self, owner: str, filename: str, parts: AsyncIterable[bytes], ttl: int) -> File:
        """It can be seen only once it is whole. What a broken upload leaves lapses."""
        file_id, size = f"file-{secrets.token_hex(12)}", 0
        key = file_keys(file_id)[1]
        async with self._link.replicated(key):  # A file that a failover has left a gap in must not be published.
            async for part in parts:
                await self._link.call("RPUSH", key, part)
                await self._link.call("EXPIRE", key, _UPLOAD_SECONDS)
                size += len(part)
        now = int(time.time())
        return await self.publish(owner, File(file_id, size, filename, "batch", now, now + ttl))

    async def publish(self, owner: str, file: File) -> File:
        """For a file whose parts are in place."""
        (description, parts), stored = file_keys(file.id), msgspec.json.encode(_Stored(file, owner))
        async with self._link.replicated(description, self.index.key(owner)):
            await self._link.call("EXPIREAT", parts, file.expires_at)
            await self._link.call("SET", description, stored, "EXAT", file.expires_at)
            await self.index.add(owner, file.id, file.expires_at)
        return file

    async def find(self, owner: str, file_id: str) -> File | None:
        is_an_id = re.fullmatch(r"file-[0-9a-f]{24}(-output|-errors)?", file_id)
        text = is_an_id and await self._link.call("GET", file_keys(file_id)[0])
        return stored.file if text and (stored := msgspec.json.decode(text, type=_Stored)).owner == owner else None

    async def get(self, owner: str, file_id: str) -> File:
        if not (file := await self.find(owner, file_id)):
            raise RequestError(Code.NOT_FOUND, f"There is no file {file_id[:100]!r}. It may have expired.", "file_id")
        return file

    async def bytes_of(self, owner: str) -> int:
        files = [await self.find(owner, file_id) for file_id in await self.index.ids(owner)]
        return sum(file.bytes for file in files if file)

    async def delete(self, owner: str, file_id: str) -> None:
        keys = file_keys((await self.get(owner, file_id)).id)
        async with self._link.replicated(*keys):
            await self._link.call("UNLINK", *keys)

    async def content(self, file: File) -> AsyncIterator[bytes]:
        start = size = 0
        while parts := await self._link.call("LRANGE", file_keys(file.id)[1], start, start + _PARTS_AT_A_TIME - 1):
            content = b"".join(parts)
            start, size = start + len(parts), size + len(content)
            yield content
        if size != file.bytes:
            raise RequestError(Code.NOT_FOUND, f"The file {file.id} was deleted, or has expired.")
