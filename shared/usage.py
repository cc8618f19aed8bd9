"""Reports of who used what, for `baton usage` and `/v1/admin/usage`. The counting is in queue/lua/counting.lua."""

import asyncio
import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from typing import Any, NamedTuple

from shared.api_keys import GIVEN_KEY_NAME, read_stored, redacted
from shared.chunks import UNITS
from shared.errors import Code, RequestError
from shared.queue.fleet import model_names
from shared.queue.job_queue import JobQueue
from shared.redis.link import Link
from shared.spreadsheet import as_csv

_ALWAYS_SHOWN = ("requests", "prompt_tokens", "completion_tokens")
COUNTS = (*_ALWAYS_SHOWN, *UNITS)
GROUPS = ("month", "day", "key", "model", "user")
LONGEST_END_USER = 128
_DIGEST_LENGTH = 8
_LONGEST_READ = 65536
# Controls, line breaks, and the marks that would turn a terminal's line around.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")

Row = dict[str, str | int | None]


def named_user(body: Mapping[str, Any], headers: Mapping[str, str]) -> object:
    """As Open WebUI, OpenAI's clients or Anthropic's name the person behind a shared key."""
    metadata = body.get("metadata")
    anthropics = metadata.get("user_id") if isinstance(metadata, dict) else None
    return headers.get("x-openwebui-user-id") or body.get("user") or body.get("safety_identifier") or anthropics


def end_user_of(body: Mapping[str, Any], headers: Mapping[str, str], given_keys: Iterable[str] = ()) -> str:
    """The name that a request's usage is counted under, or none. It holds no API key, of Redis's or `given_keys`."""
    named = named_user(body, headers)
    if type(named) is not str:
        return _bounded(str(named), given_keys) if type(named) is int else ""
    if not named.isascii() and named == headers.get("x-openwebui-user-id"):
        with suppress(UnicodeError):  # A header is read as Latin-1, but sent as UTF-8.
            named = named.encode("latin-1").decode()
    return _bounded(named, given_keys)


def _bounded(name: str, given_keys: Iterable[str] = ()) -> str:
    """One that has to be changed ends in a digest, so that two people do not become one."""
    shown = redacted(name[:_LONGEST_READ], given_keys)
    if shown == name and len(name) <= LONGEST_END_USER and not _UNPRINTABLE.search(name):
        return name
    digest = hashlib.sha256(name[:_LONGEST_READ].encode(errors="replace")).hexdigest()[:_DIGEST_LENGTH]
    start = _UNPRINTABLE.sub("\ufffd", shown[: LONGEST_END_USER - _DIGEST_LENGTH - 1])
    return f"{start}~{digest}"


@dataclass(frozen=True)
class Query:
    by: tuple[str, ...] = ("key", "model")
    # Days in UTC, as YYYY-MM-DD. Both are included.
    since: str | None = None
    until: str | None = None
    # A name or an id.
    key: str | None = None
    model: str | None = None
    user: str | None = None

    @classmethod
    def parse(cls, given: Mapping[str, str | None]) -> "Query":
        """Raises RequestError, which names the parameter at fault."""
        by = given.get("by")
        groups = cls.by if by is None else tuple(dict.fromkeys(word.strip() for word in by.split(",")))
        if unknown := [group for group in groups if group not in GROUPS]:
            raise _refusal(
                "by", f"It takes some of {', '.join(GROUPS)}, with commas between, and not {unknown[0][:40]!r}"
            )
        since, until = (_day(name, given.get(name)) for name in ("since", "until"))
        if since and until and since > until:
            raise _refusal("since", f"{since} is after the last day, {until}")
        user = given.get("user")
        return cls(groups, since, until, given.get("key"), given.get("model"), user and _bounded(user))

    @property
    def labels(self) -> list[str]:
        return [label for group in self.by for label in (("key", "name") if group == "key" else (group,))]

    @property
    def has_dates(self) -> bool:
        return bool(self.since or self.until)

    @property
    def needs_users(self) -> bool:
        return "user" in self.by or self.user is not None

    @property
    def needs_days(self) -> bool:
        return self.has_dates or self.needs_users or "day" in self.by or "month" in self.by


class Report(NamedTuple):
    columns: list[str]
    rows: list[Row]

    def as_csv(self) -> bytes:
        return as_csv(self.columns, self.rows, dates=("month", "day"))


class _Entry(NamedTuple):
    # None for what an earlier version counted, and for days that are no longer kept.
    day: str | None
    key: str
    user: str | None
    measure: str
    amount: int


async def read_usage(link: Link, query: Query) -> Report:
    names, models = (await read_stored(link)).names(), await model_names(link)
    if query.model is not None and query.model not in models:
        raise _refusal("model", f"There has never been a model called {query.model[:200]!r}")
    if query.model is not None and (base := (await JobQueue(link, query.model).read_card()).get("base")):
        raise _refusal("model", f"{query.model} is counted under its model, {base}")
    keys = None if query.key is None else {key for key, name in names.items() if query.key in (key, name)}
    if query.key is not None and not keys:
        if not re.fullmatch(r"[0-9a-f]{16}", query.key):  # One from --api-keys is known only by its id.
            raise _refusal("key", "No key has this name or id")
        keys = {query.key}
    labels = query.labels
    sums: dict[tuple[str | None, ...], Counter[str]] = defaultdict(Counter)
    for model in models if query.model is None else [query.model]:
        async for entries in _entries(link, JobQueue(link, model), query):
            for day, key, user, count, amount in entries:
                if amount > 0 and (keys is None or key in keys) and query.user in (None, user or ""):
                    of = {"month": day and day[:7], "day": day, "key": key, "model": model, "user": user}
                    of["name"] = names.get(key, GIVEN_KEY_NAME)
                    sums[tuple(of[label] for label in labels)][count] += amount
    shown = [name for name in COUNTS if name in _ALWAYS_SHOWN or any(counts[name] for counts in sums.values())]
    return Report([*labels, *shown], await asyncio.to_thread(_as_rows, sums, query, shown))


def _as_rows(sums: dict[tuple[str | None, ...], Counter[str]], query: Query, shown: list[str]) -> list[Row]:
    labels = query.labels
    order = [label for group in query.by for label in (("name", "key") if group == "key" else (group,))]
    rows: list[Row] = [
        dict(zip(labels, group, strict=True)) | {name: counts[name] for name in shown} for group, counts in sums.items()
    ]
    return sorted(rows, key=lambda row: [row[label] or "" for label in order])


async def _entries(link: Link, queue: JobQueue, query: Query) -> AsyncIterator[Iterable[_Entry]]:
    """A day at a time. What the days do not account for of the totals comes last."""
    totals, days, recent = await queue.usage()
    undated = Counter(totals)
    for day in days if totals and query.needs_days else ():
        if not (query.since or day) <= day <= (query.until or day):
            continue
        if query.needs_users:
            stored = await link.call("HGETALL", queue.keys.usage_on(day))
            counts = {field.decode(): int(amount) for field, amount in stored.items()}
        else:
            amounts = await link.call("HMGET", queue.keys.usage_on(day), *totals)
            counts = {field: int(amount or 0) for field, amount in zip(totals, amounts, strict=True)}
        undated.subtract(recent.get(day) or {field: counts.get(field, 0) for field in totals})
        yield _split(day, counts)
    if not query.has_dates:
        yield _split(None, undated)


def _split(day: str | None, counts: Mapping[str, int]) -> Iterable[_Entry]:
    """`KEY:COUNT` is all of a key's, and `KEY:COUNT:USER` one end user's part of that."""
    unnamed = Counter[tuple[str, str]]()
    for field, amount in counts.items():
        key, _, rest = field.partition(":")
        count, has_user, user = rest.partition(":")
        if count in COUNTS:
            unnamed[key, count] += -amount if has_user else amount
            if has_user:
                yield _Entry(day, key, user, count, amount)
    for (key, count), amount in unnamed.items():
        yield _Entry(day, key, None, count, amount)


def _day(parameter: str, text: str | None) -> str | None:
    if text is None:
        return None
    with suppress(ValueError):
        if re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", text):
            return date.fromisoformat(text).isoformat()
    raise _refusal(parameter, f"It takes a day as YYYY-MM-DD, and not {text[:40]!r}")


def _refusal(parameter: str, problem: str) -> RequestError:
    return RequestError(Code.INVALID_REQUEST, f"{parameter}: {problem}.", parameter)
