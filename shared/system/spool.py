"""Bytes that are written once and read later, and that may be too many to keep in memory."""

import os
import tempfile
import weakref
from contextlib import suppress

_IN_MEMORY = 256 * 1024


class Spool:
    """All but its newest bytes are in a temporary file. Where no file can be written, they stay in memory."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._on_disk = 0
        self._tail = bytearray()

    def __len__(self) -> int:
        return self._on_disk + len(self._tail)

    def append(self, data: bytes) -> None:
        self._tail += data
        if len(self._tail) > _IN_MEMORY:
            with suppress(OSError):
                written = os.pwrite(self._open(), self._tail, self._on_disk)
                self._on_disk += written
                del self._tail[:written]

    def read(self, start: int = 0, end: int | None = None) -> bytes:
        end, on_disk = len(self) if end is None else end, self._on_disk
        older = os.pread(self._open(), min(end, on_disk) - start, start) if start < on_disk else b""
        return older + self._tail[max(start - on_disk, 0) : max(end - on_disk, 0)]

    def _open(self) -> int:
        if self._descriptor is None:
            with tempfile.TemporaryFile() as file:
                self._descriptor = os.dup(file.fileno())
            weakref.finalize(self, os.close, self._descriptor)
        return self._descriptor
