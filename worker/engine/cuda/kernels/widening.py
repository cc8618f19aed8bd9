"""Turns a tile of a packed matrix, which lies as quantized/layout.py describes, into floats in registers.

This arithmetic, more than reading memory, bounds a product of a few tokens. So for the tensor cores it is done on pairs
of 16-bit floats, in about half the instructions. That rounds each block's scale and offset to 16 bits too.
"""

from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton.language as tl

from worker.engine.cuda.kernels.launch import check, has_tensor_cores, jit, triton_type
from worker.engine.cuda.kernels.pairs import in_both_halves, multiply_add, pick_bytes, unpaired
from worker.engine.quantized.blocks import Format
from worker.engine.quantized.layout import Packed, part_bytes, planes

# The outputs of one program. Hopper's tensor cores take no fewer.
PANEL = 64


class _Layout(NamedTuple):
    """A Format, as a kernel's constant."""

    panel: int
    bits: int
    low_bits: int
    zero: int
    has_offsets: bool
    # 1 for MXFP4.
    scale_bytes: int
    # Slices of 32 weights in a group, and in a padded row.
    slices: int
    row_slices: int
    # The blocks in a slice, or 0 if there are no multipliers.
    blocks: int
    # Where a group's parts begin and where it ends, in 32-bit words.
    offsets: int
    multipliers: int
    offset_multipliers: int
    codes: int
    size: int


@cache
def _layout_of(form: Format, depth: int) -> _Layout:
    numbers = (PANEL, form.bits, planes(form.bits)[0][0], form.zero, form.has_offsets, form.scale_type.itemsize)
    counts = (form.group // 32, form.padded(depth) // 32, 32 // form.block if form.block else 0)
    return _Layout(*numbers, *counts, *accumulate(PANEL // 4 * size for size in part_bytes(form)))


def constants_of(packed: Packed) -> dict[str, Any]:
    if not isinstance(packed.format, Format) or packed.panel != PANEL:
        raise ValueError(f"the Triton kernels need quantised panels of {PANEL}, not {packed.format} in {packed.panel}")
    check(packed.data, *packed.data.shape, dtype=torch.uint8)
    return {"FORM": _layout_of(packed.format, packed.shape[1]), "DEPTH": packed.shape[1]}


def paired_type(x: torch.Tensor) -> Any:
    """The type in which to widen the weights that multiply `x`, or None for float32."""
    return triton_type(x.dtype) if has_tensor_cores(x.device, x.dtype) else None


@jit
def _plane(words: tl.tensor, WIDTH: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """From each slice's first word of a plane, [row, slice, 1], to its bits as [row, slice, step]: 4 codes a word."""
    loaded = tl.load(words + tl.arange(0, WIDTH)[None, None, :] * STRIDE)
    if WIDTH < 8:
        layers = loaded[:, :, None, :] >> (tl.arange(0, 8 // WIDTH) * WIDTH)[None, None, :, None]
        loaded = tl.reshape(layers & ((1 << WIDTH) - 1) * 0x01010101, (loaded.shape[0], loaded.shape[1], 8))
    return loaded


@jit
def _slices(tile: tl.tensor, FORM: tl.constexpr, INPUTS: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """The numbers of every STRIDE-th slice of a tile, as [1, slice, 1]."""
    slices = tile * (INPUTS // 32) + tl.arange(0, INPUTS // 32 // STRIDE)[None, :, None] * STRIDE
    if FORM.row_slices % (INPUTS // 32) != 0:
        slices = tl.minimum(slices, FORM.row_slices - 1)
    return slices


@jit
def _factors(
    panels: tl.tensor,
    lanes: tl.tensor,
    tile: tl.tensor,
    FLOATS: tl.constexpr,
    MULTIPLIERS: tl.constexpr,
    FORM: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """Each block's scale, or its offset, as [row, slice, block, 1]. Triton fetches ahead only whole words, so narrower
    values are cut from the word that two rows share."""
    # A group's float is read once for each half of the tile, if it can be. Triton lays a smaller load out badly.
    stride: tl.constexpr = INPUTS // 64 if INPUTS > 64 and FORM.slices * 64 % INPUTS == 0 else 1
    floats = panels + (_slices(tile, FORM, INPUTS, stride) // FORM.slices * FORM.size + FLOATS)
    if FORM.scale_bytes == 4:
        values = tl.load(floats + lanes).to(tl.float32, bitcast=True)
    elif FORM.scale_bytes == 1:
        exponents = tl.load(floats + lanes // 4) >> lanes % 4 * 8 & 255
        values = tl.maximum(exponents << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        halves = tl.load(floats + lanes // 2) >> lanes % 2 * 16
        values = halves.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    values = tl.broadcast_to(values, (lanes.shape[0], INPUTS // 32 // stride, stride))
    values = tl.reshape(values, (lanes.shape[0], INPUTS // 32, 1))
    if FORM.blocks > 0:
        slices = _slices(tile, FORM, INPUTS, 1)
        block = slices % FORM.slices * FORM.blocks + tl.arange(0, FORM.blocks)[None, None, :]
        pair = slices // FORM.slices * FORM.size + MULTIPLIERS + block // 2 * (FORM.panel // 2)
        values *= (tl.load(panels + (pair + lanes // 2)) << (24 - lanes % 2 * 16 - block % 2 * 8) >> 24).to(tl.float32)
    return values[:, :, :, None]


@jit
def _in_float32(steps: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """What the codes stand for."""
    # Split in this way, the codes land in the registers that the tensor cores read, with no trip through shared memory.
    pairs = steps[:, :, :, None] >> (tl.arange(0, 2) * 16)[None, None, None, :]
    codes = tl.join(pairs, pairs >> 8) & 255
    if FORM.scale_bytes == 1:
        # With its bits in these places of a float16, a 4-bit float keeps its value but for a factor.
        halves = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.int16).to(tl.float16, bitcast=True)
        values = halves.to(tl.float32) * 2.0**14
    else:
        # With these bits a code reads as the float 2^23 + code. A GPU is several times slower to convert an integer.
        values = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + FORM.zero)
    return values


@jit
def _constant(VALUE: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    return in_both_halves(tl.full((1,), VALUE, tl.float32), TYPE)


@jit
def _in_pairs(steps: tl.tensor, FORM: tl.constexpr, TYPE: tl.constexpr) -> tl.tensor:
    """Each code less the middle one, or MXFP4's value, exactly."""
    mantissa: tl.constexpr = TYPE.fp_mantissa_width
    which = (0x4140 + tl.arange(0, 2) * 0x0202)[None, None, None, :]
    if FORM.scale_bytes == 1:
        codes = pick_bytes(steps[:, :, :, None], 0, which)
        bits = (codes & 0x00070007) << (mantissa - 1) | (codes & 0x00080008) << 12  # As in `_in_float32`.
        values = multiply_add(bits, _constant(2.0 ** (TYPE.exponent_bias - 1), TYPE), _constant(0, TYPE), TYPE)
    else:
        # Under this high byte a code reads as the float 2^mantissa + code.
        bits = pick_bytes(steps[:, :, :, None], (TYPE.exponent_bias + mantissa) << mantissa >> 8, which)
        one = _constant(1, TYPE)
        if FORM.bits > mantissa:
            # The eighth bit lies in bfloat16's exponent. Flipped, with the sign, it chooses between -256 and -128.
            values = multiply_add(bits & ~0x00800080, one, (bits & ~0x007F007F) ^ (0x80808080 - 2**32), TYPE)
        else:
            values = multiply_add(bits, one, _constant(-(2**mantissa) - 2 ** (FORM.bits - 1), TYPE), TYPE)
    return values


@jit
def widened(
    panels: tl.tensor, lanes: tl.tensor, tile: tl.tensor, FORM: tl.constexpr, INPUTS: tl.constexpr, PAIRED: tl.constexpr
) -> tl.tensor:
    """[row, input]. A row is given by its panel's address and its place in that, as [row, 1, 1]."""
    slices = _slices(tile, FORM, INPUTS, 1)
    first = slices // FORM.slices * FORM.size + FORM.codes + slices % FORM.slices * (FORM.bits * FORM.panel)
    words = panels + (first + lanes)
    steps = _plane(words, FORM.low_bits, FORM.panel)
    if FORM.bits > FORM.low_bits:
        steps |= _plane(words + FORM.low_bits * FORM.panel, FORM.bits - FORM.low_bits, FORM.panel) << FORM.low_bits
    scales = _factors(panels, lanes, tile, 0, FORM.multipliers, FORM, INPUTS)
    if PAIRED is None:
        values = tl.reshape(_in_float32(steps, FORM), (lanes.shape[0], INPUTS // 32, 2, 16)) * scales
        if FORM.has_offsets:
            values += _factors(panels, lanes, tile, FORM.offsets, FORM.offset_multipliers, FORM, INPUTS)
    else:
        # Counted from the middle code, an offset is small, and loses little by rounding.
        shift: tl.constexpr = 0 if FORM.scale_bytes == 1 else 2 ** (FORM.bits - 1) - FORM.zero
        offsets = tl.zeros((1,), tl.float32) if shift == 0 else shift * scales
        if FORM.has_offsets:
            offsets += _factors(panels, lanes, tile, FORM.offsets, FORM.offset_multipliers, FORM, INPUTS)
        pairs = tl.reshape(_in_pairs(steps, FORM, PAIRED), (lanes.shape[0], INPUTS // 32, 2, 8))
        values = unpaired(
            multiply_add(pairs, in_both_halves(scales, PAIRED), in_both_halves(offsets, PAIRED), PAIRED), PAIRED
        )
    return tl.reshape(values, (lanes.shape[0], INPUTS))
