"""The compiled kernels as Python sees them. The structures mirror those in csrc/, field for field."""

import ctypes
import mmap
from collections.abc import Sequence
from contextlib import suppress
from ctypes import Structure, c_float, c_int64, c_void_p
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from worker.engine.batching.batch import Batch
from worker.engine.cpu.build import build
from worker.engine.options import EngineOptions
from worker.engine.protocol import UnsupportedError
from worker.engine.sampling.drawing import DRAW, Draw
from worker.engine.sampling.penalties import ADJUSTMENT, Adjustment

PAGE_SIZE = 16
_HUGE_PAGE = 2 * 2**20


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class CMatrix(Structure):
    _fields_ = _fields(c_void_p, "weights scales bias") + _fields(c_int64, "outputs depth")


class CBatch(Structure):
    _fields_ = _fields(c_void_p, "positions slots span_starts page_table") + _fields(
        c_int64, "num_tokens num_spans table_width max_window"
    )

    @classmethod
    def of(cls, batch: Batch) -> "CBatch":
        arrays = (batch.positions, batch.slots, batch.span_starts, batch.page_table)
        return cls(*(array.ctypes.data for array in arrays), len(batch.ids), *batch.page_table.shape, batch.max_window)


class CAttention(Structure):
    _fields_ = (
        _fields(c_void_p, "pages")
        + _fields(c_int64, "heads kv_heads dim window")
        + _fields(c_void_p, "sinks")
        + _fields(c_float, "scale softcap")
    )


class CRope(Structure):
    _fields_ = _fields(c_void_p, "frequencies") + _fields(c_int64, "pairs interleaved") + _fields(c_float, "scale")


class CLayer(Structure):
    _fields_ = (
        _fields(CMatrix, "qkv out gate_up down")
        + _fields(c_void_p, "attention_norm query_norm key_norm post_attention_norm mlp_norm post_mlp_norm")
        + _fields(CAttention, "attention")
        + _fields(c_int64, "rope")
    )


class CDecoder(Structure):
    _fields_ = (
        _fields(c_void_p, "layers ropes final_norm")
        + _fields(CMatrix, "embedding head")
        + _fields(c_int64, "num_layers num_ropes hidden gelu")
        + _fields(c_float, "epsilon embedding_scale")
        + _fields(c_int64, "layers_done")
    )


class Kernels:
    def __init__(self, dtype: torch.dtype, options: EngineOptions) -> None:
        if dtype not in (torch.float32, torch.bfloat16):
            raise UnsupportedError("the CPU kernels take float32 and bfloat16 only")
        try:
            self._library = ctypes.CDLL(str(build(options, bfloat16=dtype == torch.bfloat16)))
        except OSError as error:
            raise UnsupportedError(f"the compiled kernels do not load ({error})") from error
        self.dtype = dtype
        self.lanes = c_int64.in_dll(self._library, "lanes").value
        self.operand = {2: torch.bfloat16, 4: torch.float32}[c_int64.in_dll(self._library, "operand_bytes").value]
        self.threads = torch.get_num_threads()

    def run(self, name: str, *arguments: Structure | torch.Tensor | int) -> None:
        """Call a function of kernels.cpp, without the GIL. Structures and tensors go by address."""
        function = getattr(self._library, name)
        function.restype = ctypes.c_bool
        if not function(*map(_as_argument, arguments)):
            raise MemoryError("the kernels could not get their working memory")

    def adjust(
        self, logits: torch.Tensor, adjustments: Sequence[Adjustment], counts: torch.Tensor, masks: NDArray[np.int32]
    ) -> None:
        table, sizes = np.fromiter(adjustments, ADJUSTMENT), (len(adjustments), logits.stride(0), logits.shape[1])
        self.run("run_adjustments", logits, *sizes, table.ctypes.data, counts, masks.ctypes.data, self.threads)

    def draw(self, logits: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
        rows, vocabulary = logits.shape
        table = np.array(draws, DRAW)
        tokens = torch.empty(rows, dtype=torch.int64)
        self.run("run_draws", logits, rows, logits.stride(0), vocabulary, table.ctypes.data, tokens, self.threads)
        return tokens


def _as_argument(value: Structure | torch.Tensor | int) -> Any:
    if isinstance(value, Structure):
        return ctypes.byref(value)
    return c_int64(value if isinstance(value, int) else value.data_ptr())


def reserve(num_bytes: int, *, small_start: int = 0) -> torch.Tensor:
    """Zeroed bytes that take memory only once written: after `small_start`, in huge pages where there are any."""
    region = mmap.mmap(-1, num_bytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory = torch.frombuffer(region, dtype=torch.uint8)
    start = -(memory.data_ptr() + small_start) % _HUGE_PAGE
    with suppress(AttributeError, OSError, ValueError):
        region.madvise(mmap.MADV_NOHUGEPAGE)
        region.madvise(mmap.MADV_HUGEPAGE, start + small_start)
    return memory[start : start + num_bytes]
