"""`baton keys add|list|revoke`"""

import argparse
import asyncio
import re
import sys
import time
from functools import partial

import msgspec

from cli.connection import with_link
from cli.tables import new_console, table
from shared.api_keys import (
    HIGHEST_PRIORITY,
    LOWEST_PRIORITY,
    ApiKey,
    hashed,
    id_of_entry,
    new_key,
    read_stored,
    remove_entry,
    write_key,
)
from shared.errors import FatalError
from shared.redis.failures import FAILING_OVER
from shared.redis.link import Link, RedisUnavailableError
from shared.redis.names import OPEN_GATEWAYS
from shared.settings import RedisSettings

_COLUMNS = ("id", "name", "models", "requests/min", "tokens/min", "concurrency", "priority", "")
_FAILOVER_SECONDS = 15


def add_arguments(keys: argparse.ArgumentParser) -> list[argparse.ArgumentParser]:
    actions = keys.add_subparsers(dest="action", metavar="add|list|revoke", required=True)
    summaries = {
        "add": "Make a key, and print it once.",
        "list": "Show the keys.",
        "revoke": "End a key, within seconds.",
    }
    add, listing, revoke = (actions.add_parser(name, help=text, description=text) for name, text in summaries.items())
    add.add_argument("key", metavar="NAME", help="Whose it is.")
    add.add_argument("--models", help="The models that it may use, with commas between. By default, all.")
    add.add_argument("--requests-per-minute", "--rpm", type=int, metavar="N")
    add.add_argument("--tokens-per-minute", "--tpm", type=int, metavar="N", help="Of prompts and replies together.")
    add.add_argument("--concurrency", type=int, metavar="N", help="Requests that may be waiting or running at once.")
    add.add_argument("--priority", type=int, default=0, metavar="N", help="From -9 to 9; a higher one goes first. [0]")
    add.add_argument("--admin", action="store_true", help="It may drain workers.")
    listing.add_argument("--json", action="store_true", help="Print them as JSON.")
    revoke.add_argument("key", metavar="KEY", help="Its name, its id or the key itself.")
    return [add, listing, revoke]


def run(settings: RedisSettings, arguments: argparse.Namespace) -> None:
    action = {"add": _add, "list": _list, "revoke": _revoke}[arguments.action]
    with_link(settings.redis_url, partial(action, arguments=arguments))


async def _add(link: Link, arguments: argparse.Namespace) -> None:
    if not re.fullmatch(r"[\w.@+ -]{1,64}", arguments.key):
        raise FatalError("A key's name may have up to 64 letters, digits, spaces and .@+-_ in it.")
    if arguments.key in (key.name for key in await _active(link)):
        raise FatalError(f"There is already a key called {arguments.key}; revoke it, or choose another name.")
    if not LOWEST_PRIORITY <= arguments.priority <= HIGHEST_PRIORITY:
        raise FatalError(f"--priority must be from {LOWEST_PRIORITY} to {HIGHEST_PRIORITY}.")
    limits = {name: getattr(arguments, name) for name in ("requests_per_minute", "tokens_per_minute", "concurrency")}
    if any(limit is not None and not 0 < limit < 10**12 for limit in limits.values()):
        raise FatalError("A limit must be a positive number; leave it out for none.")
    models = None if arguments.models is None else [name.strip() for name in arguments.models.split(",")]
    secret, key = new_key(
        name=arguments.key, models=models, priority=arguments.priority, is_admin=arguments.admin, **limits
    )
    await _write(link, hashed(secret), key)
    print(secret)
    print(f"That is the key of {key.name}, whose id is {key.id}. It is not stored, so copy it now.", file=sys.stderr)
    if unguarded := await link.call("ZRANGEBYSCORE", OPEN_GATEWAYS, time.time(), "+inf"):
        places = b", ".join(unguarded).decode()
        print(
            f"Warning: the gateway at {places} runs without --auth, so it needs no key and limits none.",
            file=sys.stderr,
        )


async def _list(link: Link, arguments: argparse.Namespace) -> None:
    keys = await _active(link)
    if arguments.json:
        print(msgspec.json.format(msgspec.json.encode(keys)).decode())
    else:
        new_console().print(
            table(_COLUMNS, map(_row, keys)) if keys else "No keys yet. Make one with `baton keys add NAME`."
        )


async def _revoke(link: Link, arguments: argparse.Namespace) -> None:
    keys, damaged = await read_stored(link)
    for digest, key in keys.items():
        if not key.is_revoked and (arguments.key in (key.id, key.name) or hashed(arguments.key) == digest):
            await _write(link, digest, msgspec.structs.replace(key, is_revoked=True))
            print(f"Revoked the key of {key.name}.")
            return
    for entry in damaged:
        if arguments.key == id_of_entry(entry) or hashed(arguments.key).encode() == entry:
            await remove_entry(link, entry)
            print(f"Removed the damaged entry {id_of_entry(entry)}.")
            return
    raise FatalError("There is no such key; `baton keys list` shows those there are.")


async def _write(link: Link, digest: str, key: ApiKey) -> None:
    """A write that a failover may have lost is made again, on the new master."""
    deadline = time.monotonic() + _FAILOVER_SECONDS
    while True:
        try:
            return await write_key(link, digest, key)
        except RedisUnavailableError as error:
            if error.reason != FAILING_OVER or time.monotonic() > deadline:
                raise
        await asyncio.sleep(0.1)


async def _active(link: Link) -> list[ApiKey]:
    keys, damaged = await read_stored(link)
    for problem in damaged.values():
        print(f"Warning: {problem}", file=sys.stderr)
    return sorted((key for key in keys.values() if not key.is_revoked), key=lambda key: key.name)


def _row(key: ApiKey) -> list[object]:
    limits = (limit or "-" for limit in (key.requests_per_minute, key.tokens_per_minute, key.concurrency))
    return [
        key.id,
        key.name,
        "all" if key.models is None else ",".join(key.models),
        *limits,
        key.priority,
        "admin" * key.is_admin,
    ]
