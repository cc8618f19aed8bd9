"""API keys as Redis holds them: by their hash, never themselves.

A key that has been rotated has an entry for each of its secrets. They differ only in `secret_expires_at`.
"""

import hashlib
import re
import secrets
import time
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from shared.errors import Code, RequestError, brief
from shared.redis.link import Link
from shared.redis.names import API_KEYS
from shared.redis.scripts import Script, read_lua

LOWEST_PRIORITY, HIGHEST_PRIORITY = -9, 9
SECRET_PREFIX = "sk-baton-"
# Shown for a key that Redis does not have.
GIVEN_KEY_NAME = "from --api-keys"
_SECRET = re.compile(rf"{SECRET_PREFIX}\w+")
# A key of --api-keys that is shorter than this could be part of any word.
_SHORTEST_SOUGHT = 12
# A script may write to a full Redis, where an API key must still be revocable.
_WRITE = Script(read_lua("shared", "api_keys"))


class ApiKey(msgspec.Struct, frozen=True):
    """What its holder may do. None is no limit."""

    # The start of its first secret's hash. Jobs, files and usage are filed under it.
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
    tokens_per_day: int | None = None
    tokens_per_month: int | None = None
    expires_at: int | None = None
    # Set in the entry of a secret that has been replaced.
    secret_expires_at: int | None = None

    @property
    def budgets(self) -> tuple[int | None, int | None]:
        return self.tokens_per_day, self.tokens_per_month

    @property
    def has_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= time.time()

    @property
    def has_old_secret(self) -> bool:
        """Its secret has been replaced, and the overlap is over."""
        return self.secret_expires_at is not None and self.secret_expires_at <= time.time()

    @property
    def is_stored(self) -> bool:
        """Not so `ANYONE` and the keys of --api-keys."""
        return bool(self.created)

    @property
    def is_limited(self) -> bool:
        return bool(self.requests_per_minute or self.tokens_per_minute or self.concurrency or any(self.budgets))

    @property
    def is_metered(self) -> bool:
        """It has a limit on tokens."""
        return bool(self.tokens_per_minute or any(self.budgets))

    @property
    def runs_fleet(self) -> bool:
        """An admin key that is kept to some models may only drain their workers."""
        return self.is_admin and self.models is None

    def worker_id(self, worker: str) -> str:
        """As this key is shown it. An id starts with the name of the worker's host, which is for admins to know."""
        return worker if self.is_admin else worker.rpartition("-")[2]

    def without_limits(self) -> "ApiKey":
        limits = ("requests_per_minute", "tokens_per_minute", "concurrency", "tokens_per_day", "tokens_per_month")
        return msgspec.structs.replace(self, **dict.fromkeys(limits))


# Every caller of a gateway that checks no keys.
ANYONE = ApiKey("", "anyone", is_admin=True)
# One key's, by the hashes of its secrets.
Entries = dict[str, ApiKey]


def hashed(secret: str) -> str:
    """A key is long and random, so a fast hash is as good as a slow one."""
    return hashlib.sha256(secret.encode()).hexdigest()


def id_of(secret: str) -> str:
    return hashed(secret)[:16]


def new_secret() -> str:
    return SECRET_PREFIX + secrets.token_hex(24)


def redacted(text: str, given: Iterable[str] = ()) -> str:
    """A key that was pasted into the wrong place is still a secret. `given` are the keys of --api-keys."""
    for secret in given:
        if text == secret or len(secret) >= _SHORTEST_SOUGHT:
            text = text.replace(secret, "...")
    return _SECRET.sub(f"{SECRET_PREFIX}...", text) if SECRET_PREFIX in text else text


def new_key(**fields: object) -> tuple[str, ApiKey]:
    secret = new_secret()
    return secret, msgspec.convert({"id": id_of(secret), "created": int(time.time()), **fields}, ApiKey)


def current_of(entries: Entries) -> ApiKey:
    """The entry of the newest secret."""
    return min(entries.values(), key=lambda key: key.secret_expires_at is not None)


class StoredKeys(NamedTuple):
    """All are by their hashes."""

    # Revoked ones are kept, so that their usage still has a name.
    keys: dict[str, ApiKey]
    # For each entry that does not decode, a sentence that says so. It lets nobody in.
    damaged: dict[bytes, str]
    # The entries as Redis has them.
    texts: dict[bytes, bytes]

    def by_id(self) -> dict[str, Entries]:
        grouped: dict[str, Entries] = {}
        for digest, key in self.keys.items():
            grouped.setdefault(key.id, {})[digest] = key
        return grouped

    def names(self) -> dict[str, str]:
        """By id. A rotated key has several entries under one id, and the newest gives its name."""
        return {key.id: key.name for key in (ANYONE, *map(current_of, self.by_id().values()))}


async def read_stored(link: Link) -> StoredKeys:
    return decode_stored(await link.call("HGETALL", API_KEYS))


def decode_stored(texts: dict[bytes, bytes]) -> StoredKeys:
    stored = StoredKeys({}, {}, texts)
    for digest, text in texts.items():
        try:
            stored.keys[digest.decode()] = msgspec.json.decode(text, type=ApiKey)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            name = id_of_entry(digest)
            stored.damaged[digest] = (
                f"The entry {name} of {API_KEYS} does not decode ({brief(error)}), so its key is refused. "
                f"`baton keys revoke {name}` removes it."
            )
    # An older `baton keys revoke` marks only one of a key's entries.
    revoked = {key.id for key in stored.keys.values() if key.is_revoked}
    for name, key in stored.keys.items():
        if key.id in revoked and not key.is_revoked:
            stored.keys[name] = msgspec.structs.replace(key, is_revoked=True)
    return stored


def id_of_entry(digest: bytes) -> str:
    """The id of its key, or one made up for a field that is no hash, and might be a secret."""
    return digest[:16].decode() if re.fullmatch(rb"[0-9a-f]{64}", digest) else hashlib.sha256(digest).hexdigest()[:16]


async def read_keys(link: Link) -> dict[str, ApiKey]:
    return (await read_stored(link)).keys


async def write_key(link: Link, digest: str, api_key: ApiKey) -> None:
    """For a new key. Raises RequestError if its name is taken."""
    await _write(link, {digest: (b"*", msgspec.json.encode(api_key))}, api_key if api_key.name else None)


async def swap_entries(link: Link, stored: StoredKeys, before: Entries, after: Entries) -> bool:
    """False, with nothing written, if the key is no longer as in `stored`. A name that is taken raises."""
    texts = {
        digest: (stored.texts.get(digest.encode(), b""), msgspec.json.encode(after[digest]) if digest in after else b"")
        for digest in before | after
    }
    key = current_of(after)
    return await _write(link, texts, key if key.name != current_of(before).name else None)


async def drop_old_secrets(link: Link, stored: StoredKeys) -> None:
    """An older gateway knows no overlap, and takes a secret for as long as it has an entry."""
    for key_id in {key.id for key in stored.keys.values() if key.has_old_secret}:
        entries = {digest: key for digest, key in stored.keys.items() if key.id == key_id}
        if kept := {digest: key for digest, key in entries.items() if not key.has_old_secret}:
            await swap_entries(link, stored, entries, kept)


async def _write(link: Link, texts: dict[str, tuple[bytes, bytes]], named: ApiKey | None) -> bool:
    call = {"digests": list(texts), "id": named and named.id, "name": named and named.name}
    async with link.replicated(API_KEYS):
        outcome: bytes = await _WRITE.run(link, [API_KEYS], call, *(text for pair in texts.values() for text in pair))
    if named and outcome == b"taken":
        message = f"There is already a key called {named.name}; revoke it, or choose another name."
        raise RequestError(Code.INVALID_REQUEST, message, "name")
    return outcome == b"written"


async def remove_entry(link: Link, digest: bytes) -> None:
    async with link.replicated(API_KEYS):
        await link.call("HDEL", API_KEYS, digest)
