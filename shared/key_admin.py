"""Adds, edits, rotates and revokes API keys, for `baton keys` and for the admin routes."""

import asyncio
import json
import re
import time
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, NotRequired, TypeVar

import msgspec
from msgspec.structs import replace
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from typing_extensions import TypedDict

from shared import audit
from shared.api_keys import (
    HIGHEST_PRIORITY,
    LOWEST_PRIORITY,
    SECRET_PREFIX,
    ApiKey,
    Entries,
    StoredKeys,
    current_of,
    hashed,
    new_key,
    new_secret,
    read_stored,
    swap_entries,
    write_key,
)
from shared.budgets import read_spent
from shared.errors import Code, RequestError
from shared.redis.failures import FAILING_OVER
from shared.redis.link import Link, RedisUnavailableError
from shared.redis.names import MODEL_NAME, MODEL_NAME_RULE
from shared.times import parse_length, parse_moment, show_moment

T = TypeVar("T")

_FAILOVER_SECONDS = 15
_LONGEST_OVERLAP = 365 * 24 * 3600
_YEAR_10000 = 253_402_300_800
# Shown only where they are set.
_OPTIONAL = ("tokens_per_day", "tokens_per_month", "expires_at")


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[\w.@+ -]{1,64}", name):
        raise ValueError("A key's name may have up to 64 letters, digits, spaces and .@+-_ in it")
    if name.startswith(SECRET_PREFIX):
        raise ValueError("That is a secret, and a key's name is shown in lists and logs")
    return name


def _check_model(name: str) -> str:
    if not MODEL_NAME.fullmatch(name):
        raise ValueError(f"A model's name must be {MODEL_NAME_RULE}")
    return name


def _check_limit(limit: int) -> int:
    if not 0 < limit < 10**12:
        raise ValueError("A limit must be a positive number of up to 12 digits")
    return limit


def _check_moment(moment: int) -> int:
    if not 0 < moment < _YEAR_10000:
        raise ValueError("It must lie between 1970 and 9999; Unix time is in seconds")
    return moment


def _check_overlap(seconds: int) -> int:
    if not 0 <= seconds <= _LONGEST_OVERLAP:
        raise ValueError("It must be from 0 to 365 days")
    return seconds


def _from_text(parse: Callable[[str], int]) -> BeforeValidator:
    return BeforeValidator(lambda given: parse(given) if isinstance(given, str) else given, int | str)


Limit = Annotated[int, AfterValidator(_check_limit)]


class KeyFields(BaseModel):
    """What can be set on a key. null is no limit."""

    # A misspelt limit must not make a key without one.
    model_config = ConfigDict(strict=True, extra="forbid")

    name: Annotated[str, AfterValidator(_check_name)] = ""
    """What lists and usage call it. A new key needs one."""
    models: list[Annotated[str, AfterValidator(_check_model)]] | None = Field(None, max_length=1000)
    """The only models that it may use, with their aliases. Null allows all."""
    requests_per_minute: Limit | None = None
    """The most requests in a minute."""
    tokens_per_minute: Limit | None = None
    """The most tokens in a minute, of prompts and replies together."""
    concurrency: Limit | None = None
    """The most requests that may be waiting or running at once."""
    tokens_per_day: Limit | None = None
    """Its budget of tokens for a calendar day, in UTC."""
    tokens_per_month: Limit | None = None
    """Its budget of tokens for a calendar month, in UTC."""
    priority: int = Field(0, ge=LOWEST_PRIORITY, le=HIGHEST_PRIORITY)
    """Requests with a higher one always go first."""
    is_admin: bool = False
    """It may use the admin routes. If it has `models`, it may only drain their workers."""
    expires_at: Annotated[int, _from_text(parse_moment), AfterValidator(_check_moment)] | None = None
    """When it stops working: Unix time, an ISO date or time, or a length of time from now such as `30d`."""


class Rotation(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    overlap: Annotated[int, _from_text(parse_length), AfterValidator(_check_overlap)] = 3600
    """How long the old secret still works: seconds, or a length of time such as `12h`."""


class ShownKey(TypedDict):
    id: str
    """It stays the same when the key is renamed or rotated."""
    name: str
    """What lists and usage call it."""
    models: list[str] | None
    """The only models that it may use. Null allows all."""
    requests_per_minute: int | None
    """Null is no limit."""
    tokens_per_minute: int | None
    """Null is no limit."""
    concurrency: int | None
    """The most requests at once. Null is no limit."""
    priority: int
    """Requests with a higher one always go first."""
    is_admin: bool
    """It may use the admin routes."""
    created: int
    """When it was made, in Unix time."""
    is_revoked: bool
    """It no longer works."""
    v: int
    """The version of its stored form."""
    tokens_per_day: NotRequired[int]
    """Its budget for a day."""
    tokens_per_month: NotRequired[int]
    """Its budget for a month."""
    expires_at: NotRequired[int]
    """When it stops working, in Unix time."""
    spent: NotRequired[dict[str, int]]
    """For a key with a budget: its tokens of this `day` and this `month`."""
    overlap_ends_at: NotRequired[int]
    """When the last of its old secrets stops working."""
    secret: NotRequired[str]
    """Only in the answer to the call that made it."""


class NoSuchKeyError(RequestError):
    def __init__(self) -> None:
        # What was asked for is not repeated, as it may be a secret.
        super().__init__(Code.NOT_FOUND, "There is no such key; `baton keys list` shows those there are.")


def find_id(stored: StoredKeys, id_or_name: str) -> str | None:
    """A revoked key is found only by its id, since its name is free for another."""
    keys = stored.keys.values()
    if any(key.id == id_or_name for key in keys):
        return id_or_name
    return next((key.id for key in keys if key.name == id_or_name and not key.is_revoked), None)


async def show_key(link: Link, entries: Entries) -> ShownKey:
    key = current_of(entries)
    shown: Any = {
        name: value
        for name, value in msgspec.structs.asdict(key).items()
        if name != "secret_expires_at" and (value is not None or name not in _OPTIONAL)
    }
    if any(key.budgets):
        shown["spent"] = await read_spent(link, key.id)
    if (overlap_ends_at := max(one.secret_expires_at or 0 for one in entries.values())) > time.time():
        shown["overlap_ends_at"] = overlap_ends_at
    described: ShownKey = shown
    return described


async def show_keys(link: Link, stored: StoredKeys) -> list[ShownKey]:
    """Those that are not revoked, by name."""
    shown = [await show_key(link, entries) for entries in stored.by_id().values() if not current_of(entries).is_revoked]
    return sorted(shown, key=lambda key: key["name"])


class KeyAdmin:
    """Each change is recorded as made by `who`. A bad one raises RequestError."""

    def __init__(self, link: Link, who: str, *, is_quiet: bool = False) -> None:
        self._link, self._who, self._is_quiet = link, who, is_quiet

    async def add(self, fields: KeyFields) -> ShownKey:
        if not fields.name:
            raise RequestError(Code.INVALID_REQUEST, "name: A key needs a name.", "name")
        _refuse_if_past(fields.expires_at)
        secret, key = new_key(**fields.model_dump())

        async def write() -> None:
            if hashed(secret) not in (await read_stored(self._link)).keys:
                await write_key(self._link, hashed(secret), key)

        await _through_failover(write)
        await self._record("key.add", key, fields.model_dump(exclude_defaults=True, exclude={"name"}))
        return await show_key(self._link, {hashed(secret): key}) | {"secret": secret}

    async def edit(self, key_id: str, fields: KeyFields, *, is_whole: bool = False) -> ShownKey:
        """Changes the fields that were given. With `is_whole`, the others but for the name are reset."""
        changes = fields.model_dump(exclude_unset=not is_whole, exclude=None if fields.name else {"name"})

        def edited(entries: Entries) -> Entries:
            if fields.expires_at != _unless_revoked(entries).expires_at:
                _refuse_if_past(fields.expires_at)
            return {digest: replace(key, **changes) for digest, key in entries.items()}

        before, after = await self._change(key_id, edited)
        old = current_of(before)
        await self._record("key.edit", old, {name: new for name, new in changes.items() if new != getattr(old, name)})
        return await show_key(self._link, after)

    async def rotate(self, key_id: str, rotation: Rotation) -> ShownKey:
        """No earlier secret outlasts the overlap, so an overlap of 0 ends them all."""
        secret, ends_at = new_secret(), int(time.time()) + rotation.overlap

        def rotated(entries: Entries) -> Entries:
            key = _unless_revoked(entries)
            if hashed(secret) in entries:  # The write did survive a failover.
                return entries
            old = {
                digest: replace(one, secret_expires_at=min(one.secret_expires_at or ends_at, ends_at))
                for digest, one in entries.items()
            }
            kept = {digest: one for digest, one in old.items() if not one.has_old_secret}
            return kept | {hashed(secret): replace(key, secret_expires_at=None)}

        _, after = await self._change(key_id, rotated)
        await self._record("key.rotate", current_of(after), rotation.model_dump())
        return await show_key(self._link, after) | {"secret": secret}

    async def revoke(self, key_id: str) -> ShownKey:
        _, after = await self._change(
            key_id, lambda entries: {digest: replace(key, is_revoked=True) for digest, key in entries.items()}
        )
        await self._record("key.revoke", current_of(after), {})
        return await show_key(self._link, after)

    async def _change(self, key_id: str, change: Callable[[Entries], Entries]) -> tuple[Entries, Entries]:
        """Gives the entries before and after. If someone else changes the key meanwhile, it starts from theirs."""

        async def write() -> tuple[Entries, Entries]:
            while True:
                stored = await read_stored(self._link)
                if not (before := stored.by_id().get(key_id)):
                    raise NoSuchKeyError
                if await swap_entries(self._link, stored, before, after := change(before)):
                    return before, after

        return await _through_failover(write)

    async def _record(self, action: str, key: ApiKey, details: dict[str, Any]) -> None:
        # The models go last, since a long list of them is cut short.
        text = json.dumps(dict(sorted(details.items(), key=lambda item: item[0] == "models"))) if details else ""
        await audit.record(self._link, self._who, action, f"{key.name} ({key.id})", text, is_quiet=self._is_quiet)


def _unless_revoked(entries: Entries) -> ApiKey:
    if (key := current_of(entries)).is_revoked:
        raise RequestError(Code.NOT_FOUND, f"The key of {key.name} has been revoked, and cannot be changed.")
    return key


def _refuse_if_past(moment: int | None) -> None:
    if moment and moment <= time.time():
        message = f"The expiry, {show_moment(moment)}, has passed. Give a later one, such as 30d, or revoke the key."
        raise RequestError(Code.INVALID_REQUEST, message, "expires_at")


async def _through_failover(write: Callable[[], Awaitable[T]]) -> T:
    """A write that a failover may have lost is made again, on the new master."""
    deadline = time.monotonic() + _FAILOVER_SECONDS
    while True:
        try:
            return await write()
        except RedisUnavailableError as error:
            if error.reason != FAILING_OVER or time.monotonic() > deadline:
                raise
        await asyncio.sleep(0.1)
