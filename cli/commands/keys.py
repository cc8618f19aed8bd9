"""`baton keys add|list|edit|rotate|revoke`"""

import argparse
import json
import math
import sys
import time
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from cli.connection import with_link
from cli.flags import flag_of
from cli.spelling import suggestion
from cli.tables import new_console, table
from shared import audit
from shared.api_keys import StoredKeys, hashed, id_of_entry, read_stored, remove_entry
from shared.errors import FatalError, RequestError, first_problem
from shared.key_admin import KeyAdmin, KeyFields, NoSuchKeyError, Rotation, ShownKey, find_id, show_keys
from shared.queue.fleet import model_names
from shared.redis.link import Link
from shared.redis.names import OPEN_GATEWAYS
from shared.settings import RedisSettings
from shared.times import show_moment

M = TypeVar("M", bound=BaseModel)

_COLUMNS = ("id", "name", "models", "requests/min", "tokens/min", "concurrency", "priority", "", "spent", "expires")
_SUMMARIES = {
    "add": "Make a key, and print it once.",
    "list": "Show the keys.",
    "edit": "Change what a key may do. `none` lifts a limit.",
    "rotate": "Give a key a new secret, and print it once.",
    "revoke": "End a key, within seconds.",
}
_LIMITS = {
    ("--requests-per-minute", "--rpm"): None,
    ("--tokens-per-minute", "--tpm"): "Of prompts and replies together.",
    ("--concurrency",): "Requests that may be waiting or running at once.",
    ("--tokens-per-day",): "A budget, which starts again at midnight UTC.",
    ("--tokens-per-month",): "A budget, which starts again on the first of the month, in UTC.",
}
_FLAGS = {"name": "The name", "expires_at": "--expires"}


def add_arguments(keys: argparse.ArgumentParser) -> list[argparse.ArgumentParser]:
    actions = keys.add_subparsers(dest="action", metavar="|".join(_SUMMARIES), required=True)
    parsers = [actions.add_parser(name, help=text, description=text) for name, text in _SUMMARIES.items()]
    add, listing, edit, rotate, revoke = parsers
    add.add_argument("name", metavar="NAME", help="Whose it is.")
    listing.add_argument("--json", action="store_true", help="Print them as JSON.")
    for parser in (edit, rotate, revoke):
        parser.add_argument("key", metavar="KEY", help="Its name, its id or the key itself.")
    edit.add_argument("--name", default=argparse.SUPPRESS, help="A new name.")
    for parser in (add, edit):
        flag = partial(parser.add_argument, default=argparse.SUPPRESS)
        flag("--models", type=_models, help="The models that it may use, with commas between, or `all`.")
        for names, text in _LIMITS.items():
            flag(*names, type=_limit, metavar="N", help=text)
        flag("--priority", type=int, metavar="N", help="From -9 to 9; a higher one goes first. A new key has 0.")
        flag("--expires", dest="expires_at", type=_expiry, metavar="WHEN", help="As 30d, 2030-01-31 (UTC) or `never`.")
        flag("--admin", dest="is_admin", action=argparse.BooleanOptionalAction, help="It may use the admin routes.")
    rotate.add_argument(
        "--overlap",
        default=argparse.SUPPRESS,
        metavar="TIME",
        help="How long the old secret still works, as 15m or 7d. 0 ends it now. [1h]",
    )
    return parsers


def run(settings: RedisSettings, arguments: argparse.Namespace) -> None:
    action = {"add": _add, "list": _list, "edit": _edit, "rotate": _rotate, "revoke": _revoke}[arguments.action]
    try:
        with_link(settings.redis_url, partial(action, arguments=arguments))
    except RequestError as error:
        raise FatalError(error.failure.message) from None


async def _add(link: Link, arguments: argparse.Namespace) -> None:
    key = await _admin(link).add(_given(KeyFields, arguments))
    print(key["secret"])
    print(
        f"That is the key of {key['name']}, whose id is {key['id']}. It is not stored, so copy it now.", file=sys.stderr
    )
    await _warn_of_unknown(link, key["models"])
    if unguarded := await link.call("ZRANGEBYSCORE", OPEN_GATEWAYS, time.time(), "+inf"):
        places = b", ".join(unguarded).decode()
        print(
            f"Warning: the gateway at {places} runs without --auth, so it needs no key and limits none.",
            file=sys.stderr,
        )


async def _list(link: Link, arguments: argparse.Namespace) -> None:
    stored = await read_stored(link)
    for problem in stored.damaged.values():
        print(f"Warning: {problem}", file=sys.stderr)
    keys = await show_keys(link, stored)
    if arguments.json:
        print(json.dumps(keys, indent=2, ensure_ascii=False))
    else:
        new_console().print(
            table(_COLUMNS, map(_row, keys)) if keys else "No keys yet. Make one with `baton keys add NAME`."
        )


async def _edit(link: Link, arguments: argparse.Namespace) -> None:
    if not (fields := _given(KeyFields, arguments)).model_fields_set:
        raise FatalError("Say what to change, as in `baton keys edit ada --rpm 60`.")
    key = await _admin(link).edit(_id_of(await read_stored(link), arguments.key), fields)
    new_console().print(table(_COLUMNS, [_row(key)]))
    await _warn_of_unknown(link, key["models"] if "models" in fields.model_fields_set else None)


async def _warn_of_unknown(link: Link, models: list[str] | None) -> None:
    """A key may be made before its models, so this is no error."""
    known = await model_names(link)
    for name in (name for name in models or () if known and name not in known):
        print(f"Warning: there is no model called {name} yet.{suggestion(name, known)}", file=sys.stderr)


async def _rotate(link: Link, arguments: argparse.Namespace) -> None:
    rotation = _given(Rotation, arguments)
    key = await _admin(link).rotate(_id_of(await read_stored(link), arguments.key), rotation)
    old = f"works until {show_moment(key['overlap_ends_at'])}" if "overlap_ends_at" in key else "no longer works"
    print(key["secret"])
    print(
        f"That is the new key of {key['name']}. It is not stored, so copy it now. The old one {old}.", file=sys.stderr
    )
    if (key.get("expires_at") or math.inf) <= time.time():
        print("Warning: the key has expired, so neither works until `baton keys edit --expires`.", file=sys.stderr)


async def _revoke(link: Link, arguments: argparse.Namespace) -> None:
    stored = await read_stored(link)
    entry = next((one for one in stored.damaged if _names_entry(arguments.key, one)), None)
    if entry is not None:
        await remove_entry(link, entry)
        await audit.record(link, audit.operator(), "key.remove", id_of_entry(entry), "damaged", is_quiet=True)
        print(f"Removed the damaged entry {id_of_entry(entry)}.")
    # The damaged entry may have been only the first of a key's secrets, which has the key's id.
    if entry is None or find_id(stored, arguments.key):
        print(f"Revoked the key of {(await _admin(link).revoke(_id_of(stored, arguments.key)))['name']}.")


def _admin(link: Link) -> KeyAdmin:
    return KeyAdmin(link, audit.operator(), is_quiet=True)


def _names_entry(given: str, entry: bytes) -> bool:
    return given == id_of_entry(entry) or hashed(given).encode() == entry


def _id_of(stored: StoredKeys, given: str) -> str:
    by_secret = stored.keys.get(hashed(given))
    if not (key_id := by_secret.id if by_secret else find_id(stored, given)):
        raise NoSuchKeyError
    return key_id


def _given(schema: type[M], arguments: argparse.Namespace) -> M:
    try:
        return schema(**{name: value for name, value in vars(arguments).items() if name in schema.model_fields})
    except ValidationError as error:
        (name, *_), problem = first_problem(error)
        raise FatalError(f"{_FLAGS.get(str(name), flag_of(str(name)))} will not do: {problem}.") from None


def _models(text: str) -> list[str] | None:
    return None if text == "all" else [name for part in text.split(",") if (name := part.strip())]


def _limit(text: str) -> int | None:
    try:
        return None if text == "none" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"it must be a whole number or `none`, not {text!r}") from None


def _expiry(text: str) -> str | None:
    return None if text in ("never", "none") else text


def _row(key: ShownKey) -> list[Any]:
    limits = (limit or "-" for limit in (key["requests_per_minute"], key["tokens_per_minute"], key["concurrency"]))
    budgets = (("day", "today", key.get("tokens_per_day")), ("month", "this month", key.get("tokens_per_month")))
    spent = [f"{key['spent'][unit]} of {budget} {when}" for unit, when, budget in budgets if budget]
    ends = []
    if expires_at := key.get("expires_at"):
        ends.append(show_moment(expires_at) if expires_at > time.time() else f"expired {show_moment(expires_at)}")
    if overlap_ends_at := key.get("overlap_ends_at"):
        ends.append(f"old secret {show_moment(overlap_ends_at)}")
    return [
        key["id"],
        key["name"],
        "all" if key["models"] is None else ",".join(key["models"]),
        *limits,
        key["priority"],
        "admin" if key["is_admin"] else "",
        ", ".join(spent) or "-",
        ", ".join(ends) or "-",
    ]
