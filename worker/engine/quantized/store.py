"""Keeps a model's packed weights on disk and maps them, so that a second start is quick and workers share them."""

import fcntl
import hashlib
import logging
import mmap
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path

import torch

from shared.errors import brief
from worker.engine.files import digest_of
from worker.engine.protocol import Report
from worker.engine.quantized.blocks import LazyMatrix
from worker.engine.quantized.layout import VERSION, Packed, pack, pack_in_pieces, pack_rows, packed_shape

logger = logging.getLogger(__name__)

_ALIGNMENT = 4096
# Of the space that would be free without the store. The newest file alone may take more.
_SHARE_OF_DISK = 0.5
_KEPT_SECONDS = 30 * 24 * 3600


class Store:
    """A file is named for the checkpoint's content and for how it is packed, so the store needs no index."""

    def __init__(self, cache_dir: Path, shards: list[Path], variant: str, panel: int, report: Report) -> None:
        """`variant` tells apart the ways in which these shards are packed."""
        self._folder, self._panel, self._report = cache_dir / "weights", panel, report
        self._source = [*map(digest_of, shards), variant, panel]
        # Memory that the system counts as free, since it could read it again.
        self.mapped_bytes = 0

    def packed(self, matrices: list[LazyMatrix], device: torch.device) -> list[Packed]:
        if not matrices:  # Only the CPU kernels pack plain floats, so a file of those may have none.
            return []
        try:
            data = self._mapped(matrices)
        except OSError as error:
            logger.warning("The packed weights cannot be saved (%s), so this worker holds its own.", brief(error))
            return [pack(matrix, self._panel, device) for matrix in self._following(matrices)]
        self.mapped_bytes = sum(one.numel() for one in data) if device.type == "cpu" else 0
        orders = (None if matrix.order is None else matrix.order.to(device) for matrix in matrices)
        return [
            Packed(matrix.format, matrix.shape, self._panel, own.to(device), order)
            for matrix, own, order in zip(matrices, data, orders, strict=True)
        ]

    def _mapped(self, matrices: list[LazyMatrix]) -> list[torch.Tensor]:
        facts = repr((self._source, [(one.format, one.shape) for one in matrices]))
        file = self._folder / f"{hashlib.sha256(facts.encode()).hexdigest()[:24]}.v{VERSION}"
        shapes = [packed_shape(matrix.format, matrix.shape, self._panel) for matrix in matrices]
        *starts, size = accumulate((_aligned(panels * width) for panels, width in shapes), initial=0)

        def map_file() -> list[torch.Tensor]:
            whole = _map(file)
            parts = zip(starts, shapes, strict=True)
            return [whole[start : start + panels * width].view(panels, width) for start, (panels, width) in parts]

        def saved() -> list[torch.Tensor] | None:
            with suppress(FileNotFoundError):
                if file.stat().st_size == size and self._agrees(data := map_file(), matrices):
                    with suppress(OSError):  # The cache may be read-only.
                        os.utime(file)
                    return data
            return None

        # A file gets its name only when it is whole, so reading needs no lock.
        if data := saved():
            return data
        with self._locked():
            if data := saved():
                return data
            self._make_room(size)
            self._write(file, matrices, starts, size)
            return map_file()

    def _agrees(self, data: list[torch.Tensor], matrices: list[LazyMatrix]) -> bool:
        """Packs the first rows of each again, since a changed config can give the same shards another meaning."""
        return all(
            torch.equal(own[:1], pack_rows(matrix, slice(0, min(self._panel, matrix.shape[0])), self._panel))
            for own, matrix in zip(data, matrices, strict=True)
        )

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Workers often start together. One packs, and the others wait for its file."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / "lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._report("waiting while another worker packs weights")
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _write(self, file: Path, matrices: list[LazyMatrix], starts: list[int], size: int) -> None:
        partial = file.with_name(f"{file.name}.part")
        try:
            with partial.open("wb") as out:
                for matrix, start in zip(self._following(matrices), starts, strict=True):
                    out.seek(start)
                    out.writelines(panels.numpy().data for panels in pack_in_pieces(matrix, self._panel))
                out.truncate(size)
                os.fsync(out.fileno())
                with suppress(AttributeError):  # Writing leaves small pages in the cache. Read again, they can be huge.
                    os.posix_fadvise(out.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)

    def _make_room(self, size: int) -> None:
        """Deletes the least recently used files. A worker that has mapped one is not disturbed."""
        for abandoned in self._folder.glob("*.part"):
            abandoned.unlink()
        files = {file: file.stat() for file in self._folder.glob("*.v*")}
        taken = sum(stat.st_size for stat in files.values())
        if (room := shutil.disk_usage(self._folder).free + taken) < 1.1 * size:
            raise OSError(f"they take {size // 2**20} MiB, and {self._folder} has room for {room // 2**20} MiB")
        for file, stat in sorted(files.items(), key=lambda pair: pair[1].st_mtime):
            if taken + size > room * _SHARE_OF_DISK or time.time() - stat.st_mtime > _KEPT_SECONDS:
                file.unlink()
                taken -= stat.st_size

    def _following(self, matrices: list[LazyMatrix]) -> Iterator[LazyMatrix]:
        for number, matrix in enumerate(matrices):
            self._report(f"packing weights, {number * 10 // len(matrices) * 10}%")
            yield matrix


def _map(file: Path) -> torch.Tensor:
    with file.open("rb") as source:
        region = mmap.mmap(source.fileno(), 0, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # Where the file system has huge pages, decoding is a fifth faster in them.
        region.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(region, dtype=torch.uint8)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
