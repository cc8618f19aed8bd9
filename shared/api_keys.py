"""API keys as Redis holds them: by their hash, never themselves."""

import hashlib
import re
import secrets
import time
from typing import NamedTuple

import msgspec

from shared.errors import brief
from shared.redis.link import Link
from shared.redis.names import API_KEYS
from shared.redis.scripts import Script

LOWEST_PRIORITY, HIGHEST_PRIORITY = -9, 9
# A script may write to a full Redis, where an API key must still be revocable.
_WRITE = Script("return redis.call('HSET', KEYS[1], cjson.decode(ARGV[1]).digest, ARGV[2])")


class ApiKey(msgspec.Struct, frozen=True):
    """What its holder may do. None is no limit."""

    # The start of its hash. Jobs, files and usage are filed under it.
    id: str
    name: str = ""
    models: list[str] | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    concurrency: int | None = None
    priority: int = 0
    is_admin: bool = False
    created: int = 0
    is_revoked: bool = False
    v: int = 1

    @property
    def is_limited(self) -> bool:
        return bool(self.requests_per_minute or self.tokens_per_minute or self.concurrency)

    @property
    def runs_fleet(self) -> bool:
        """An admin key that is kept to some models may only drain their workers."""
        return self.is_admin and self.models is None

    def worker_id(self, worker: str) -> str:
        """As this key is shown it. An id starts with the name of the worker's host, which is for admins to know."""
        return worker if self.is_admin else worker.rpartition("-")[2]

    def without_limits(self) -> "ApiKey":
        return msgspec.structs.replace(self, requests_per_minute=None, tokens_per_minute=None, concurrency=None)


# Every caller of a gateway that checks no keys.
ANYONE = ApiKey("", "anyone", is_admin=True)


def hashed(secret: str) -> str:
    """A key is long and random, so a fast hash is as good as a slow one."""
    return hashlib.sha256(secret.encode()).hexdigest()


def id_of(secret: str) -> str:
    return hashed(secret)[:16]


def new_key(**fields: object) -> tuple[str, ApiKey]:
    secret = f"sk-baton-{secrets.token_hex(24)}"
    return secret, msgspec.convert({"id": id_of(secret), "created": int(time.time()), **fields}, ApiKey)


class StoredKeys(NamedTuple):
    """Both are by their hashes."""

    # Revoked ones are kept, so that their usage still has a name.
    keys: dict[str, ApiKey]
    # For each entry that does not decode, a sentence that says so. It lets nobody in.
    damaged: dict[bytes, str]


async def read_stored(link: Link) -> StoredKeys:
    stored = StoredKeys({}, {})
    for digest, text in (await link.call("HGETALL", API_KEYS)).items():
        try:
            stored.keys[digest.decode()] = msgspec.json.decode(text, type=ApiKey)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            name = id_of_entry(digest)
            stored.damaged[digest] = (
                f"The entry {name} of {API_KEYS} does not decode ({brief(error)}), so its key is refused. "
                f"`baton keys revoke {name}` removes it."
            )
    return stored


def id_of_entry(digest: bytes) -> str:
    """The id of its key, or one made up for a field that is no hash, and might be a secret."""
    return digest[:16].decode() if re.fullmatch(rb"[0-9a-f]{64}", digest) else hashlib.sha256(digest).hexdigest()[:16]


async def read_keys(link: Link) -> dict[str, ApiKey]:
    return (await read_stored(link)).keys


async def write_key(link: Link, digest: str, api_key: ApiKey) -> None:
    async with link.replicated(API_KEYS):
        await _WRITE.run(link, [API_KEYS], {"digest": digest}, msgspec.json.encode(api_key))


async def remove_entry(link: Link, digest: bytes) -> None:
    async with link.replicated(API_KEYS):
        await link.call("HDEL", API_KEYS, digest)
