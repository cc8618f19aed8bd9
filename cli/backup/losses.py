"""Whether Redis has lost what an earlier backup holds. Only what Baton never deletes can prove that."""

from pathlib import Path

from cli.backup.archive import DamagedError, Piece, reading
from cli.backup.contents import Kind, is_known, kind_of
from cli.backup.values import counts_of, fields_of, has_expired
from shared import audit
from shared.api_keys import decode_stored, read_stored
from shared.redis.link import Link

_WORDS = {Kind.KEYS: "keys", Kind.USAGE: "usage", Kind.BATCH: "batches", Kind.CHANGES: "recorded changes"}


async def losses_since(link: Link, path: Path) -> list[str]:
    """The kinds of data that the backup at `path` has and Redis lacks. None if it is damaged."""
    lost = set[Kind]()
    try:
        with reading(path, is_known) as archive:
            for piece in archive.pieces():
                if (kind := kind_of(piece.key)) in _WORDS.keys() - lost and await _is_lost(link, piece):
                    lost.add(kind)
    except DamagedError:
        return []
    return [word for kind, word in _WORDS.items() if kind in lost]


async def _is_lost(link: Link, piece: Piece) -> bool:
    if has_expired(piece):
        return False
    match kind_of(piece.key), piece.value_type:
        case Kind.KEYS, _:  # A revoked key stays, and a rotated one keeps its id.
            return bool(decode_stored(fields_of(piece)).by_id().keys() - (await read_stored(link)).by_id().keys())
        case Kind.USAGE, "hash" if saved := counts_of([piece]):
            held = await link.call("HMGET", piece.key, *saved)
            return any(int(now or 0) < before for now, before in zip(held, saved.values(), strict=True))
        case Kind.BATCH, _:
            return not await link.call("EXISTS", piece.key)
        case Kind.CHANGES, _:  # They stand for definitions, which may have been removed on purpose.
            is_trimmed = await link.call("XLEN", piece.key) >= audit.KEPT
            return not (is_trimmed or await link.call("XRANGE", piece.key, piece.items[0], piece.items[0]))
    return False
