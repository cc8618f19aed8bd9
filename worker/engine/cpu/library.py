"""The boundary between Python and the CPU kernels in csrc/.

C++ takes bare addresses, so three things are checked before it uses one: the layout of each structure, when the
library loads; the type, shape and contiguity of each array, here; and the indices inside the arrays, in kernels.cpp.
"""

import ctypes
import mmap
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import POINTER, Structure, c_char_p, c_int64, c_void_p
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from worker.engine.batching.batch import Batch
from worker.engine.cpu import structs
from worker.engine.cpu.build import build
from worker.engine.cpu.structs import CAttention, CBatch, CDecoder, CMatrix, CTokens, address, fields, ints
from worker.engine.options import EngineOptions
from worker.engine.protocol import UnsupportedError
from worker.engine.sampling.drawing import DRAW, Draw
from worker.engine.sampling.penalties import ADJUSTMENT, Adjustment

_HUGE_PAGE = 2 * 2**20


class _Field(Structure):
    _fields_ = fields(c_char_p, "name") + fields(c_int64, "offset size")


class Kernels:
    """A method for each function of kernels.cpp. They run without the GIL, and raise ValueError for a bad argument."""

    def __init__(self, dtype: torch.dtype, options: EngineOptions) -> None:
        if dtype not in (torch.float32, torch.bfloat16):
            raise UnsupportedError("the CPU kernels take float32 and bfloat16 only")
        try:
            self._library = ctypes.CDLL(str(build(options, bfloat16=dtype == torch.bfloat16)))
        except OSError as error:
            raise UnsupportedError(f"the compiled kernels do not load ({error})") from error
        _check_layout(self._library)
        self.dtype = dtype
        self.lanes = c_int64.in_dll(self._library, "lanes").value
        self.panel = 2 * self.lanes
        # A product takes this many rows at a time.
        self.max_rows = c_int64.in_dll(self._library, "max_rows").value
        # The type in which activations are multiplied.
        self.operand = {2: torch.bfloat16, 4: torch.float32}[c_int64.in_dll(self._library, "operand_bytes").value]
        self.threads = torch.get_num_threads()

        array, size, matrix, batch = c_void_p, c_int64, POINTER(CMatrix), POINTER(CBatch)
        counted, logits = (array, size), (array, size, size, size)
        self._decoder = self._bind("run_decoder", POINTER(CDecoder), batch, batch, POINTER(CTokens), array, size)
        self._linear = self._bind("run_linear", matrix, *counted, array, size)
        self._packing = self._bind("run_packing", *counted, size, array, size)
        self._embedding = self._bind("run_embedding", matrix, *counted, array)
        self._attention = self._bind("run_attention", POINTER(CAttention), batch, array, array, size)
        self._adjustments = self._bind("run_adjustments", *logits, *counted, *counted, *counted, size)
        self._draws = self._bind("run_draws", *logits, array, array, size)

    def decode(self, decoder: CDecoder, batch: Batch, adapters: NDArray[np.int32] | None) -> torch.Tensor:
        """A whole step. Gives the logits of the wanted tokens, [wanted, padded vocabulary]."""
        count, rows = len(batch.ids), len(batch.wanted)
        arrays = ints("ids", batch.ids, count), ints("adapters", adapters, count), ints("wanted", batch.wanted, rows)
        tokens = CTokens(*arrays, num_wanted=rows)
        if batch.embeddings is not None:
            given = batch.embeddings.float().contiguous()
            tokens.num_given, tokens.given_layers = len(given), max(given.shape[1], 1)
            shape = (tokens.num_given, tokens.given_layers, decoder.hidden)
            tokens.given = address("embeddings", given, torch.float32, *shape)
        whole, logits = CBatch.of(batch), torch.empty(rows, decoder.head.outputs)
        windowed = whole if batch.window_paging is None else CBatch.of(batch.paged_for(window=1))
        self._decoder(decoder, whole, windowed, tokens, logits.data_ptr(), self.threads)
        return logits

    def linear(self, matrix: CMatrix, x: torch.Tensor) -> torch.Tensor:
        """x @ matrix.T + bias, in float32."""
        leading = x.shape[:-1]
        rows, out = address("x", x, self.operand, *leading, matrix.depth), torch.empty(*leading, matrix.outputs)
        self._linear(matrix, rows, leading.numel(), out.data_ptr(), self.threads)
        return out[..., : matrix.rows]

    def pack(self, weight: torch.Tensor, packed: torch.Tensor) -> None:
        """Copy rows of bfloat16 or float32 into zeroed panels."""
        rows, depth = weight.shape
        if (row_bytes := depth * weight.dtype.itemsize) % 4:
            raise ValueError(f"the CPU kernels pack rows of whole 32-bit words, not of {row_bytes} bytes")
        source = address("weight", weight, torch.bfloat16 if weight.itemsize == 2 else torch.float32, rows, depth)
        out = address("packed", packed, torch.uint8, -(-rows // self.panel), self.panel * row_bytes)
        self._packing(source, rows, row_bytes, out, self.threads)

    def find_format(self, name: str) -> int:
        if (number := int(self._library.find_format(name.encode()))) < 0:
            raise ValueError(f"the CPU kernels have no format {name}")
        return number

    def embed(self, matrix: CMatrix, ids: torch.Tensor) -> torch.Tensor:
        """The rows of the matrix that `ids` name, in float32."""
        out = torch.empty(*ids.shape, matrix.depth)
        self._embedding(matrix, address("ids", ids, torch.int64, *ids.shape), ids.numel(), out.data_ptr())
        return out

    def attend(self, layer: CAttention, batch: CBatch, qkv: torch.Tensor) -> torch.Tensor:
        """Store the batch's keys and values in their pages, and give its attention, [token, head, dim]."""
        rows = address("qkv", qkv, torch.float32, batch.num_tokens, layer.heads + 2 * layer.kv_heads, layer.dim)
        out = torch.empty(batch.num_tokens, layer.heads, layer.dim, dtype=self.operand)
        self._attention(layer, batch, rows, out.data_ptr(), self.threads)
        return out

    def adjust(
        self, logits: torch.Tensor, adjustments: Sequence[Adjustment], counts: torch.Tensor, masks: NDArray[np.int32]
    ) -> None:
        table, rows, vocabulary = np.fromiter(adjustments, ADJUSTMENT), _logits(logits), logits.shape[1]
        counted = address("counts", counts, torch.int32, len(counts), vocabulary) if len(counts) else None
        bits = ints("masks", masks, len(masks), -(-vocabulary // 32))
        self._adjustments(*rows, table.ctypes.data, len(table), counted, len(counts), bits, len(masks), self.threads)

    def draw(self, logits: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
        if len(draws) != len(logits):
            raise ValueError(f"the CPU kernels need a draw for each of {len(logits)} rows, not {len(draws)}")
        table, tokens = np.array(draws, DRAW), torch.empty(len(draws), dtype=torch.int64)
        self._draws(*_logits(logits), table.ctypes.data, tokens.data_ptr(), self.threads)
        return tokens

    def _bind(self, name: str, *argument_types: Any) -> Callable[..., object]:
        function = self._library[name]
        function.argtypes, function.restype, function.errcheck = argument_types, c_char_p, _raise_error
        return function


def _raise_error(error: Any, *_: object) -> Any:
    if error == b"out of memory":
        raise MemoryError("the kernels could not get their working memory")
    if error:
        raise ValueError(f"the CPU kernels refused their input: {error.decode()}")


def _check_layout(library: ctypes.CDLL) -> None:
    """Compare the offset and size of every structure and field with what the compiler gave them."""
    ours = {name: (0, getattr(structs, name)) for name in ("RANK_STEP", "MAX_TAPS", "MAX_KEY_DIM")}
    ours["PAGE"] = 0, structs.PAGE_SIZE
    mirrored = {name[1:]: np.dtype(one) for name, one in vars(structs).items() if hasattr(one, "_fields_")}
    for name, struct in (mirrored | {"Draw": DRAW, "Adjustment": ADJUSTMENT}).items():
        ours[name] = 0, struct.itemsize
        ours |= {f"{name}.{field}": (about[1], about[0].itemsize) for field, about in (struct.fields or {}).items()}
    table = (_Field * c_int64.in_dll(library, "layout_size").value).in_dll(library, "layout")
    theirs = {field.name.decode(): (field.offset, field.size) for field in table}
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            places = f"{ours.get(name, 'missing')} in Python but {theirs.get(name, 'missing')} in C++"
            raise UnsupportedError(f"the compiled kernels do not match: the (offset, size) of {name} is {places}")


def _logits(logits: torch.Tensor) -> tuple[int, int, int, int]:
    """Address, rows, stride and width. Only each row need be contiguous, since padding may lie between the rows."""
    rows, width = logits.shape
    return address("a row of logits", logits[0], torch.float32, width), rows, logits.stride(0), width


def reserve(num_bytes: int, *, small_start: int = 0) -> torch.Tensor:
    """Zeroed bytes that take memory only once written: after `small_start`, in huge pages where there are any."""
    region = mmap.mmap(-1, num_bytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory = torch.frombuffer(region, dtype=torch.uint8)
    start = -(memory.data_ptr() + small_start) % _HUGE_PAGE
    with suppress(AttributeError, OSError, ValueError):
        region.madvise(mmap.MADV_NOHUGEPAGE)
        region.madvise(mmap.MADV_HUGEPAGE, start + small_start)
    return memory[start : start + num_bytes]
