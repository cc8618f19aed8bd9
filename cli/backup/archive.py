"""A backup's file: gzip around a line that names the format, and then records in MessagePack, each after its length.

gzip's checksum shows damage, and the last record shows that nothing was cut off.
"""

import gzip
import os
import re
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec

from shared.errors import FatalError, brief

VERSION = 1
_FIRST_LINE = re.compile(rb"baton-backup ([0-9]{1,6})\n")
_BLOCK = 2**20
_UNREADABLE = (gzip.BadGzipFile, EOFError, zlib.error, msgspec.DecodeError, UnicodeDecodeError)

ValueType = Literal["string", "hash", "list", "set", "zset", "stream"]


class Piece(msgspec.Struct, tag="piece"):
    """All or part of one Redis key's value."""

    key: str
    value_type: ValueType
    # A hash alternates fields and values, and a zset members and scores. A stream has for each entry its id, its number
    # of words, and those words.
    items: list[bytes]
    expires_ms: int | None = None
    # For keys that make sense only together, such as a file's: the one that is written last, and so proves the rest.
    unit: str = ""


class DamagedError(FatalError):
    """The file is not a whole backup."""


class _End(msgspec.Struct, tag="end"):
    num_pieces: int
    made_at: int


_decode = msgspec.msgpack.Decoder(Piece | _End).decode


@contextmanager
def writing(path: Path, made_at: int) -> Iterator[Callable[[Piece], None]]:
    """The file appears only once it is whole and on the disk, and only its owner can read it."""
    path, num_pieces = path.expanduser().resolve(), 0

    def write(record: Piece | _End) -> None:
        nonlocal num_pieces
        content = msgspec.msgpack.encode(record)
        packed.write(len(content).to_bytes(4, "big") + content)
        num_pieces += 1

    try:
        _refuse_to_replace(path)
        descriptor, draft = tempfile.mkstemp(prefix=".baton-backup-", dir=path.parent)
        try:
            with os.fdopen(descriptor, "wb") as file:
                with gzip.GzipFile("", "wb", 1, file) as packed:
                    packed.write(b"baton-backup %d\n" % VERSION)
                    yield write
                    write(_End(num_pieces, made_at))
                file.flush()
                os.fsync(descriptor)
            Path(draft).replace(path)
        finally:
            Path(draft).unlink(missing_ok=True)
        _sync_folder(path.parent)
    except OSError as error:
        raise FatalError(f"Cannot write {path}: {error.strerror or brief(error)}.") from None


class Archive:
    """A backup that has been read to its end, and found whole."""

    def __init__(self, file: BinaryIO, name: str, is_known: Callable[[Piece], bool]) -> None:
        self._file, self._name = file, name
        if (version := _version_of(file)) is None:
            raise DamagedError(f"{name} is not a file that `baton backup` wrote, or its start is damaged.")
        try:
            with self._unpacked() as content:  # First, so that a damaged length is never believed.
                while content.read(_BLOCK):
                    pass
            if version > VERSION:
                raise FatalError(f"{name} is a backup in format {version}, which needs a newer Baton.")
            self.made_at = self._check(is_known)
        except _UNREADABLE as error:
            raise DamagedError(f"{name} is cut short or damaged ({brief(error)}). Nothing was restored.") from None

    def pieces(self) -> Iterator[Piece]:
        return (record for record in self._records() if isinstance(record, Piece))

    def _check(self, is_known: Callable[[Piece], bool]) -> int:
        last: tuple[int, Piece | _End] | None = None
        for last in enumerate(self._records()):
            if isinstance(piece := last[1], Piece) and not is_known(piece):
                raise FatalError(f"{self._name} holds {piece.key[:200]!r}, which is no part of a backup.")
        if not (last and isinstance(last[1], _End) and last[1].num_pieces == last[0]):
            raise EOFError("records are missing")
        return last[1].made_at

    def _records(self) -> Iterator[Piece | _End]:
        with self._unpacked() as content:
            content.readline()
            while length := content.read(4):
                yield _decode(content.read(int.from_bytes(length, "big")))

    def _unpacked(self) -> gzip.GzipFile:
        self._file.seek(0)
        return gzip.GzipFile(fileobj=self._file, mode="rb")


@contextmanager
def reading(path: Path, is_known: Callable[[Piece], bool]) -> Iterator[Archive]:
    """The file stays open, so what is restored is what was checked, even if a new backup takes its name."""
    path = path.expanduser()
    try:
        if path.exists() and not path.is_file():
            raise FatalError(f"{path} is not a plain file. A backup is read twice, so it cannot come from a pipe.")
        with path.open("rb") as file:
            yield Archive(file, str(path), is_known)
    except OSError as error:
        raise FatalError(f"Cannot read {path}: {error.strerror or brief(error)}.") from None


def _version_of(file: BinaryIO) -> int | None:
    try:
        with gzip.GzipFile(fileobj=file, mode="rb") as content:
            return int(first[1]) if (first := _FIRST_LINE.fullmatch(content.readline(32))) else None
    except _UNREADABLE:
        return None


def _refuse_to_replace(path: Path) -> None:
    if not path.exists():
        return
    if not path.is_file():
        raise FatalError(f"{path} is not a plain file; give the name of one.")
    with path.open("rb") as file:
        if path.stat().st_size and _version_of(file) is None:
            raise FatalError(f"{path} exists and is not a backup, so it is left as it is. Give another name.")


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
