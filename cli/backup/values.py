"""Reads and writes Redis's values a piece at a time, in plain commands that any version and topology takes."""

import math
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from itertools import chain, count

from redis.crc import key_slot

from cli.backup.archive import Piece, ValueType
from cli.backup.contents import Kind, kind_of
from shared.errors import FatalError
from shared.redis.link import Link
from shared.redis.scripts import Script, read_lua

_PIECE_BYTES, _PIECE_ITEMS = 2**20, 1000
# A script, since its key is what takes it to one node of a Cluster.
_SCAN = Script(
    "return redis.call('SCAN', cjson.decode(ARGV[1]).cursor, 'MATCH', 'baton:*', 'COUNT', 1000)", flags="no-writes"
)
_MERGE = Script(read_lua("cli.backup", "merge"), flags="")
_ADD = Script(read_lua("cli.backup", "add"), flags="")


async def find_keys(link: Link) -> dict[Kind, list[str]]:
    """The names of those that a backup carries."""
    found: dict[Kind, set[str]] = {kind: set() for kind in Kind}
    for probe in await key_on_each_node(link):
        cursor = b""
        while cursor != b"0":
            cursor, keys = await _SCAN.run(link, [probe], {"cursor": cursor.decode() or "0"})
            for key in (one.decode(errors="replace") for one in keys):
                if kind := kind_of(key):
                    found[kind].add(key)
    return {kind: sorted(keys) for kind, keys in found.items()}


async def key_on_each_node(link: Link) -> list[str]:
    """Names of keys that never exist."""
    await link.connect()
    probes = (f"baton:{{probe-{number}}}:none" for number in count())
    if not link.is_cluster:
        return [next(probes)]
    ranges = await link.call("CLUSTER SLOTS")
    if sum(last - first + 1 for first, last in ranges) < 16384:
        raise FatalError("Some of the Cluster's slots have no node, so part of the data is out of reach.")
    by_node = {nodes["primary"]: range(first, last + 1) for (first, last), nodes in ranges.items()}
    return [next(probe for probe in probes if key_slot(probe.encode()) in slots) for slots in by_node.values()]


async def read_value(link: Link, key: str, unit: str = "", longest: float = math.inf) -> AsyncIterator[Piece]:
    """Nothing if the key is gone. Of a list, only the first `longest` items."""
    value_type, expires_ms = (await link.call("TYPE", key)).decode(), await read_expiry(link, key)
    if value_type != "none":
        async for items in _read_items(link, key, value_type, longest):
            if items:
                yield Piece(key, value_type, items, expires_ms, unit)


async def read_expiry(link: Link, key: str) -> int | None:
    """0 for a key that is gone, so that a copy of it lapses."""
    expires_ms: int = await link.call("PEXPIRETIME", key)
    return None if expires_ms == -1 else max(expires_ms, 0)


async def merge(link: Link, piece: Piece, *, replaces: bool = False, are_counts: bool = False) -> int:
    """Gives the number of a hash's fields that were new."""
    call = {"type": piece.value_type, "replaces": replaces, "are_counts": are_counts}
    expires_ms = None if piece.expires_ms is None else str(piece.expires_ms)
    num_new: int = await _MERGE.run(link, [piece.key], call | {"expires_ms": expires_ms}, *piece.items)
    return num_new


async def add(link: Link, amounts: Mapping[str, Mapping[str, int]], expires_ms: int | None = None) -> None:
    """To the fields of several hashes in one slot. The expiry is the first one's."""
    texts = [{field: str(amount) for field, amount in own.items()} for own in amounts.values()]
    await _ADD.run(link, list(amounts), {"amounts": texts, "expires_ms": expires_ms and str(expires_ms)})


async def read_counts(link: Link, key: str) -> dict[str, int]:
    return _counts(await link.call("HGETALL", key))


def counts_of(pieces: Iterable[Piece]) -> dict[str, int]:
    return _counts({field: amount for piece in pieces for field, amount in fields_of(piece).items()})


def has_expired(piece: Piece) -> bool:
    return piece.expires_ms is not None and piece.expires_ms <= time.time() * 1000


def flat(pairs: Iterable[tuple[bytes, bytes]]) -> list[bytes]:
    return list(chain.from_iterable(pairs))


def fields_of(piece: Piece) -> dict[bytes, bytes]:
    return dict(zip(piece.items[::2], piece.items[1::2], strict=True))


def _counts(fields: Mapping[bytes, bytes]) -> dict[str, int]:
    return {field.decode(errors="replace"): int(amount) for field, amount in fields.items() if amount.isdigit()}


async def _read_items(link: Link, key: str, value_type: ValueType, longest: float) -> AsyncIterator[list[bytes]]:
    if value_type == "string":
        yield [] if (value := await link.call("GET", key)) is None else [value]
    elif value_type == "list":
        start, step = 0, 4
        while start < longest and (items := await link.call("LRANGE", key, start, min(start + step, longest) - 1)):
            yield items
            # An item may be a short line or a large one, so the step follows their size.
            start, step = start + len(items), min(2 * step, _PIECE_BYTES // (max(map(len, items)) + 1) + 1, 256)
    elif value_type == "stream":
        after = b"-"
        while entries := await link.call("XRANGE", key, after, "+", "COUNT", _PIECE_ITEMS):
            yield [word for name, own in entries for word in (name, b"%d" % (2 * len(own)), *flat(own.items()))]
            after = b"(" + entries[-1][0]
    else:
        command, cursor = {"hash": "HSCAN", "set": "SSCAN", "zset": "ZSCAN"}[value_type], None
        while cursor != 0:
            cursor, found = await link.call(command, key, cursor or 0, "COUNT", _PIECE_ITEMS)
            if value_type == "zset":
                yield flat((member, repr(float(score)).encode()) for member, score in found)
            else:
                yield flat(found.items()) if value_type == "hash" else list(found)
