"""Keeps a model's packed weights on disk and maps them, so that a second start is quick and workers share them."""

import fcntl
import hashlib
import logging
import mmap
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path

import torch

from shared.errors import brief
from worker.engine.protocol import Report
from worker.engine.quantized.blocks import LazyMatrix
from worker.engine.quantized.layout import VERSION, Packed, pack, pack_in_pieces, pack_rows, packed_shape

logger = logging.getLogger(__name__)

_ALIGNMENT = 4096


class Store:
    """A file is named for all that decides its bytes, so it needs no index, and a stale one is never opened."""

    def __init__(self, cache_dir: Path, shards: list[Path], variant: str, panel: int, report: Report) -> None:
        """`variant` tells apart the ways in which these shards are packed."""
        self._shards, self._panel, self._report = [shard.resolve() for shard in shards], panel, report
        self._folder = cache_dir / "weights" / _digest(self._shards, variant, panel)
        # Memory that the system counts as free, since it could read it again.
        self.mapped_bytes = 0

    def packed(self, matrices: list[LazyMatrix], device: torch.device) -> list[Packed]:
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
        stats = [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, self._shards)]
        file = self._folder / f"{_digest(stats, [(one.format, one.shape) for one in matrices])}.v{VERSION}"
        shapes = [packed_shape(matrix.format, matrix.shape, self._panel) for matrix in matrices]
        *starts, size = accumulate((_aligned(panels * width) for panels, width in shapes), initial=0)

        def map_file() -> list[torch.Tensor]:
            whole = _map(file)
            parts = zip(starts, shapes, strict=True)
            return [whole[start : start + panels * width].view(panels, width) for start, (panels, width) in parts]

        with self._locked():
            if file.exists() and file.stat().st_size == size and self._agrees(data := map_file(), matrices):
                return data
            self._remove_stale()
            self._write(file, matrices, starts, size)
            return map_file()

    def _agrees(self, data: list[torch.Tensor], matrices: list[LazyMatrix]) -> bool:
        """Packs the first rows of each again, in case the source was replaced by a file of the same size and date."""
        return all(
            torch.equal(own[:1], pack_rows(matrix, slice(0, min(self._panel, matrix.shape[0])), self._panel))
            for own, matrix in zip(data, matrices, strict=True)
        )

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Workers often start together. One packs, and the others wait for its file."""
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / "lock").open("a") as lock:
            self._report("waiting for the packed weights")
            fcntl.flock(lock, fcntl.LOCK_EX)
            with suppress(FileExistsError):
                (self._folder / "source").symlink_to(self._shards[0])
            yield

    def _write(self, file: Path, matrices: list[LazyMatrix], starts: list[int], size: int) -> None:
        if (free := shutil.disk_usage(self._folder).free) < 1.1 * size:
            raise OSError(f"they take {size // 2**20} MiB, and {self._folder} has {free // 2**20} MiB free")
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

    def _remove_stale(self) -> None:
        """Those of an earlier copy of this model, and of models that are gone. A worker that has one keeps it."""
        for file in self._folder.glob("*.v*"):
            file.unlink()
        for folder in self._folder.parent.iterdir():
            if (source := folder / "source").is_symlink() and not source.exists():
                shutil.rmtree(folder, ignore_errors=True)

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


def _digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]
