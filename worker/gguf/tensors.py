"""Takes ggml's blocks apart into our block-scaled format. Every weight keeps its exact value."""

from collections.abc import Callable

import numpy as np
import torch
from gguf.constants import GGML_QUANT_SIZES
from gguf.constants import GGMLQuantizationType as Type

from worker.engine.quantized.blocks import MXFP4, Blocks, Format, LazyMatrix, powers_of_two
from worker.gguf.header import Stored, damaged

# The parts of Blocks, in its order, with a row for each of ggml's blocks.
_Parts = tuple[np.ndarray | None, ...]


def lazy_matrix(stored: Stored, rows: np.ndarray | None = None, columns: np.ndarray | None = None) -> LazyMatrix:
    """`rows` are the stored rows to take, and `columns` all the stored columns, in the order wanted. A vector reads as
    a matrix of one row, and a layer's experts as one tall matrix."""
    *outer, depth = stored.shape
    chosen = range(int(np.prod(outer))) if rows is None else rows

    def finite(values: torch.Tensor) -> torch.Tensor:
        if values.is_floating_point() and not values.isfinite().all():
            raise damaged(stored.file, f"its {stored.name} is not finite")
        return values

    def read(wanted: slice) -> Blocks | torch.Tensor:
        numbers = np.asarray(chosen[wanted])
        first = int(numbers.min())
        data = stored.rows(first, int(numbers.max()) + 1)
        if rows is not None:
            data = data[numbers - first]
        if stored.type in _FLOATS:
            values = finite(torch.from_numpy(data).view(_FLOATS[stored.type]))
            return values if columns is None else values[:, columns]
        parts = _QUANTIZED[stored.type][1](data.reshape(-1, GGML_QUANT_SIZES[stored.type][1]))
        tensors = [None if part is None else finite(_as_rows(part, len(data))) for part in parts]
        blocks = Blocks(*tensors)  # type: ignore[arg-type]  # Codes and scales are never None.
        if stored.type == Type.MXFP4:
            finite(powers_of_two(blocks.scales))
        return blocks

    if stored.type in _FLOATS:
        return LazyMatrix(_FLOATS[stored.type], (len(chosen), depth), read)
    # Columns that share a scale cannot be parted, so the inputs are reordered instead.
    order = None if columns is None else torch.from_numpy(columns.argsort()).int()
    return LazyMatrix(_QUANTIZED[stored.type][0], (len(chosen), depth), read, order)


def floats(stored: Stored) -> torch.Tensor:
    """A small tensor, in float32."""
    return lazy_matrix(stored).floats().reshape(stored.shape)


def _as_rows(part: np.ndarray, count: int) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(part).reshape(count, -1))


def _fields(blocks: np.ndarray, *sizes: int) -> list[np.ndarray]:
    return np.split(blocks, np.cumsum(sizes)[:-1], axis=1)


def _half(field: np.ndarray) -> np.ndarray:
    return field.view(np.float16)


def _spread(field: np.ndarray, width: int, run: int) -> np.ndarray:
    """Values of `width` bits. Each `run` bytes hold `run` values in their lowest bits, and the next `run` above."""
    if run == 1 and width == 1:
        return np.unpackbits(field, axis=1, bitorder="little")
    runs = field.reshape(len(field), -1, 1, run)
    values: np.ndarray = runs >> np.arange(0, 8, width, dtype=np.uint8)[:, None]
    values &= 2**width - 1
    return values.reshape(len(field), -1)


def _q4_0(blocks: np.ndarray) -> _Parts:
    scale, low = _fields(blocks, 2, 16)
    return _spread(low, 4, 16), _half(scale)


def _q4_1(blocks: np.ndarray) -> _Parts:
    scale, offset, low = _fields(blocks, 2, 2, 16)
    return _spread(low, 4, 16), _half(scale), _half(offset)


def _q5_0(blocks: np.ndarray) -> _Parts:
    scale, high, low = _fields(blocks, 2, 4, 16)
    return _spread(low, 4, 16) | _spread(high, 1, 1) * 16, _half(scale)


def _q5_1(blocks: np.ndarray) -> _Parts:
    scale, offset, high, low = _fields(blocks, 2, 2, 4, 16)
    return _spread(low, 4, 16) | _spread(high, 1, 1) * 16, _half(scale), _half(offset)


def _q8_0(blocks: np.ndarray) -> _Parts:
    scale, signed = _fields(blocks, 2, 32)
    return signed ^ 128, _half(scale)


def _mxfp4(blocks: np.ndarray) -> _Parts:
    exponent, codes = _fields(blocks, 1, 16)
    return _spread(codes, 4, 16), exponent


def _q2_k(blocks: np.ndarray) -> _Parts:
    multipliers, codes, scale, minimum = _fields(blocks, 16, 64, 2, 2)
    of_scale, of_minimum = (multipliers & 15).view(np.int8), (multipliers >> 4).view(np.int8)
    return _spread(codes, 2, 32), _half(scale), -_half(minimum), of_scale, of_minimum


def _q3_k(blocks: np.ndarray) -> _Parts:
    high, low, multiplier_low, multiplier_high, scale = _fields(blocks, 32, 64, 8, 4, 2)
    multipliers = (_spread(multiplier_low, 4, 8) | _spread(multiplier_high, 2, 4) * 16).view(np.int8) - 32
    return _spread(low, 2, 32) | _spread(high, 1, 32) * 4, _half(scale), None, multipliers


def _q4_k(blocks: np.ndarray) -> _Parts:
    scale, minimum, multipliers, low = _fields(blocks, 2, 2, 12, 128)
    return _spread(low, 4, 32), _half(scale), -_half(minimum), *_six_bit_multipliers(multipliers)


def _q5_k(blocks: np.ndarray) -> _Parts:
    scale, minimum, multipliers, high, low = _fields(blocks, 2, 2, 12, 32, 128)
    codes = _spread(low, 4, 32) | _spread(high, 1, 32) * 16
    return codes, _half(scale), -_half(minimum), *_six_bit_multipliers(multipliers)


def _q6_k(blocks: np.ndarray) -> _Parts:
    low, high, multipliers, scale = _fields(blocks, 128, 64, 16, 2)
    return _spread(low, 4, 64) | _spread(high, 2, 32) * 16, _half(scale), None, multipliers.view(np.int8)


def _six_bit_multipliers(field: np.ndarray) -> list[np.ndarray]:
    """Eight for the scale and eight for the minimum. The first four of each have a byte, whose spare two bits top up
    the last four, which have half a byte."""
    of_scale, of_minimum, halves = _fields(field, 4, 4, 4)
    pairs = ((of_scale, halves & 15), (of_minimum, halves >> 4))
    return [np.hstack([first & 63, last | first >> 6 << 4]).view(np.int8) for first, last in pairs]


_FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
_QUANTIZED: dict[Type, tuple[Format, Callable[[np.ndarray], _Parts]]] = {
    Type.Q4_0: (Format(4, zero=8), _q4_0),
    Type.Q4_1: (Format(4, has_offsets=True), _q4_1),
    Type.Q5_0: (Format(5, zero=16), _q5_0),
    Type.Q5_1: (Format(5, has_offsets=True), _q5_1),
    Type.Q8_0: (Format(8, zero=128), _q8_0),
    Type.MXFP4: (MXFP4, _mxfp4),
    Type.Q2_K: (Format(2, 256, 16, has_offsets=True), _q2_k),
    Type.Q3_K: (Format(3, 256, 16, zero=4), _q3_k),
    Type.Q4_K: (Format(4, 256, 32, has_offsets=True), _q4_k),
    Type.Q5_K: (Format(5, 256, 32, has_offsets=True), _q5_k),
    Type.Q6_K: (Format(6, 256, 16, zero=32), _q6_k),
}
TYPES = frozenset({*_FLOATS, *_QUANTIZED})
