"""Multiplies and looks up packed matrices, which lie as quantized/layout.py describes. A tile of weights is widened
only inside the program that uses it.

A product's inputs are cut into splits, whose number depends on the matrix and the GPU but never on the batch. For a few
tokens each split has its own program, to fill the GPU. For many, one program takes them in turn. Either way the splits'
sums are added in order, so a token's result does not depend on the other tokens.
"""

from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from worker.engine.cuda.kernels.launch import (
    IS_INTERPRETED,
    await_inputs,
    check,
    gpu_of,
    has_tensor_cores,
    jit,
    launch,
    operand_type,
)
from worker.engine.quantized.blocks import Format
from worker.engine.quantized.layout import Packed, part_bytes, planes

# The outputs of one program. Hopper's tensor cores take no fewer.
PANEL = 64
TILE_INPUTS = 64
_MOST_SPLIT_TOKENS = 64
_LEAST_SPLIT_INPUTS = 512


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


@jit
def _plane(words: tl.tensor, WIDTH: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """From each slice's first word of a plane, [row, slice, 1], to its bits as [row, slice, step]: 4 codes a word."""
    loaded = tl.load(words + tl.arange(0, WIDTH)[None, None, :] * STRIDE)
    if WIDTH < 8:
        layers = loaded[:, :, None, :] >> (tl.arange(0, 8 // WIDTH) * WIDTH)[None, None, :, None]
        loaded = tl.reshape(layers & ((1 << WIDTH) - 1) * 0x01010101, (loaded.shape[0], loaded.shape[1], 8))
    return loaded


@jit
def _factors(
    panels: tl.tensor,
    lanes: tl.tensor,
    slices: tl.tensor,
    FLOATS: tl.constexpr,
    MULTIPLIERS: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Each block's scale, or its offset, as [row, slice, block]. Triton fetches ahead only whole words, so narrower
    values are cut from the word that two rows share."""
    group, half = slices // FORM.slices * FORM.size, lanes % 2 * 16
    if FORM.scale_bytes == 4:
        values = tl.load(panels + (group + FLOATS + lanes)).to(tl.float32, bitcast=True)
    elif FORM.scale_bytes == 1:
        exponents = tl.load(panels + (group + FLOATS + lanes // 4)) >> lanes % 4 * 8 & 255
        values = tl.maximum(exponents << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        halves = tl.load(panels + (group + FLOATS + lanes // 2)) >> half
        values = halves.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    if FORM.blocks > 0:
        block = slices % FORM.slices * FORM.blocks + tl.arange(0, FORM.blocks)[None, None, :]
        pairs = tl.load(panels + (group + MULTIPLIERS + block // 2 * (FORM.panel // 2) + lanes // 2))
        values *= (pairs << (24 - half - block % 2 * 8) >> 24).to(tl.float32)
    return values


@jit
def widened(
    panels: tl.tensor, lanes: tl.tensor, tile: tl.tensor, FORM: tl.constexpr, INPUTS: tl.constexpr
) -> tl.tensor:
    """In float32, [row, input]. A row is given by its panel's address and its place in that, as [row, 1, 1]."""
    slices = tile * (INPUTS // 32) + tl.arange(0, INPUTS // 32)[None, :, None]
    if FORM.row_slices % (INPUTS // 32) != 0:
        slices = tl.minimum(slices, FORM.row_slices - 1)
    first = slices // FORM.slices * FORM.size + FORM.codes + slices % FORM.slices * (FORM.bits * FORM.panel)
    words = panels + (first + lanes)
    steps = _plane(words, FORM.low_bits, FORM.panel)
    if FORM.bits > FORM.low_bits:
        steps |= _plane(words + FORM.low_bits * FORM.panel, FORM.bits - FORM.low_bits, FORM.panel) << FORM.low_bits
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
    values = tl.reshape(values, (lanes.shape[0], INPUTS // 32, 2, 16))
    values *= _factors(panels, lanes, slices, 0, FORM.multipliers, FORM)[:, :, :, None]
    if FORM.has_offsets:
        values += _factors(panels, lanes, slices, FORM.offsets, FORM.offset_multipliers, FORM)[:, :, :, None]
    return tl.reshape(values, (lanes.shape[0], INPUTS))


@jit
def _multiply(
    x: tl.tensor,
    data: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_tokens: int,
    FORM: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    STRIDE: tl.constexpr,
    TOKENS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILES: tl.constexpr,
    OWN_SPLITS: tl.constexpr,
    OPERAND: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A split is TILES tiles of INPUTS inputs. `out` is [the grid's splits, token, output]."""
    tokens = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[None, :]
    panel = data + tl.program_id(1).to(tl.int64) * (FORM.row_slices // FORM.slices * FORM.size)
    lanes, inputs = tl.arange(0, FORM.panel), tl.arange(0, INPUTS)[:, None]
    await_inputs(EARLY)
    total = tl.zeros((lanes.shape[0], TOKENS), tl.float32)
    for split in range(OWN_SPLITS):
        part = tl.zeros((lanes.shape[0], TOKENS), tl.float32)
        for number in range(TILES):
            tile = (tl.program_id(2) + split) * TILES + number
            is_given = tokens < num_tokens
            if DEPTH % INPUTS != 0:
                is_given &= tile * INPUTS + inputs < DEPTH
            given = tl.load(x + tokens * DEPTH + (tile * INPUTS + inputs), is_given, other=0.0).to(OPERAND)
            weights = widened(panel, lanes[:, None, None], tile, FORM, INPUTS).to(OPERAND)
            part = tl.dot(weights, given, part, input_precision="ieee")
        total += part
    outputs = tl.program_id(1) * FORM.panel + lanes[:, None]
    if bias is not None:
        total += tl.load(bias + outputs, outputs < OUTPUTS).to(tl.float32)
    rows = tl.program_id(2) * num_tokens + tokens
    tl.store(out + rows * STRIDE + outputs, total, (tokens < num_tokens) & (outputs < OUTPUTS))


@jit
def _add_splits(
    parts: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    num_tokens: int,
    OUTPUTS: tl.constexpr,
    STRIDE: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_real = at < num_tokens * OUTPUTS
    await_inputs(EARLY)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + split * num_tokens * OUTPUTS + at, is_real)
    if bias is not None:
        total += tl.load(bias + at % OUTPUTS).to(tl.float32)
    tl.store(out + at // OUTPUTS * STRIDE + at % OUTPUTS, total, is_real)


def multiply(packed: Packed, x: torch.Tensor, out: torch.Tensor, bias: torch.Tensor | None = None) -> None:
    """`x` is [token, input], with its inputs in the stored order. `out` may be some columns of a wider tensor."""
    (outputs, depth), num_tokens, gpu = packed.shape, len(x), gpu_of(x.device)
    check(x, num_tokens, depth)
    check(out[0], outputs)
    if len(out) != num_tokens:
        raise ValueError(f"a product of {num_tokens} tokens was given room for {len(out)}")
    if bias is not None:
        check(bias, outputs)
    panels, tiles = len(packed.data), triton.cdiv(depth, TILE_INPUTS)
    most = min(4 * gpu.multiprocessors // panels, depth // _LEAST_SPLIT_INPUTS, 8)
    splits = max(count for count in range(1, max(most, 1) + 1) if tiles % count == 0)
    is_fast = has_tensor_cores(x.device, x.dtype)
    if num_tokens <= 16 or not (is_fast or IS_INTERPRETED):
        tokens = 16
    else:  # Only Hopper has the registers for 128, since it leaves the activations in shared memory.
        tokens = 128 if num_tokens > 64 and (gpu.capability == 90 or IS_INTERPRETED) else 64
    constants = constants_of(packed) | {
        "OUTPUTS": outputs,
        "TOKENS": tokens,
        "INPUTS": TILE_INPUTS,
        "TILES": tiles // splits,
    }
    constants |= {"OPERAND": operand_type(x.dtype), "num_warps": 4, "num_stages": 3 if is_fast else 1}
    # Programs that follow one another share a panel, which is then read from memory once.
    grid, data = (triton.cdiv(num_tokens, tokens), panels), packed.data.view(torch.int32)
    if splits == 1 or num_tokens > _MOST_SPLIT_TOKENS:
        launch(_multiply, grid, x, data, bias, out, num_tokens, STRIDE=out.stride(0), OWN_SPLITS=splits, **constants)
        return
    parts, block = x.new_empty(splits, num_tokens, outputs, dtype=torch.float32), 512
    launch(_multiply, (*grid, splits), x, data, None, parts, num_tokens, STRIDE=outputs, OWN_SPLITS=1, **constants)
    sizes = {"OUTPUTS": outputs, "STRIDE": out.stride(0), "SPLITS": splits, "BLOCK": block}
    launch(_add_splits, (triton.cdiv(num_tokens * outputs, block),), parts, bias, out, num_tokens, **sizes)


@jit
def _look_up(
    ids: tl.tensor,
    data: tl.tensor,
    order: tl.tensor,
    out: tl.tensor,
    num_tokens: int,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    TOKENS: tl.constexpr,
    INPUTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    columns = tl.program_id(1) * INPUTS + tl.arange(0, INPUTS)[None, :]
    mask = (tokens < num_tokens)[:, None] & (columns < DEPTH)
    await_inputs(EARLY)
    rows = tl.load(ids + tokens, tokens < num_tokens, other=0).to(tl.int64)[:, None, None]
    rows = tl.minimum(tl.maximum(rows, 0), ROWS - 1)  # A wrong id must not read outside the matrix.
    panels = data + rows // FORM.panel * (FORM.row_slices // FORM.slices * FORM.size)
    values = widened(panels, (rows % FORM.panel).to(tl.int32), tl.program_id(1), FORM, INPUTS)
    if order is not None:
        columns = tl.load(order + columns, columns < DEPTH, other=0)
    tl.store(out + tokens[:, None] * DEPTH + columns, values, mask)


def look_up(packed: Packed, ids: torch.Tensor, out: torch.Tensor) -> None:
    """Fills `out` with these rows of the matrix."""
    (rows, depth), num_tokens = packed.shape, len(ids)
    check(ids, num_tokens)
    check(out, num_tokens, depth)
    tokens, inputs = 128 if IS_INTERPRETED else 4, 256
    grid, sizes = (triton.cdiv(num_tokens, tokens), triton.cdiv(depth, inputs)), {"TOKENS": tokens, "INPUTS": inputs}
    data = packed.data.view(torch.int32)
    launch(_look_up, grid, ids, data, packed.order, out, num_tokens, ROWS=rows, **sizes, **constants_of(packed))


def constants_of(packed: Packed) -> dict[str, Any]:
    if not isinstance(packed.format, Format) or packed.panel != PANEL:
        raise ValueError(f"the Triton kernels need quantised panels of {PANEL}, not {packed.format} in {packed.panel}")
    check(packed.data, *packed.data.shape, dtype=torch.uint8)
    return {"FORM": _layout_of(packed.format, packed.shape[1]), "DEPTH": packed.shape[1]}
