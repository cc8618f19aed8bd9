"""API keys as Redis holds them: by their hash, never themselves."""

import hashlib
import secrets
import time

import msgspec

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


async def read_keys(link: Link) -> dict[str, ApiKey]:
    """By their hashes. Revoked ones are kept, so that their usage still has a name."""
    stored = await link.call("HGETALL", API_KEYS)
    return {digest.decode(): msgspec.json.decode(text, type=ApiKey) for digest, text in stored.items()}


async def write_key(link: Link, digest: str, api_key: ApiKey) -> None:
    await _WRITE.run(link, [API_KEYS], {"digest": digest}, msgspec.json.encode(api_key))
