"""Multiplies and looks up packed matrices, which lie as quantized/layout.py describes. A tile of weights is widened
only inside the program that uses it.

A product's inputs are cut into splits, whose number depends on the matrix and the GPU but never on the batch. For a few
tokens each split has its own program, to fill the GPU. For many, one program takes them in turn. Either way the splits'
sums are added in order, so a token's result does not depend on the other tokens.
"""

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
from worker.engine.cuda.kernels.widening import constants_of, paired_type, widened
from worker.engine.quantized.layout import Packed

TILE_INPUTS = 64
_MOST_SPLIT_TOKENS = 64
_LEAST_SPLIT_INPUTS = 512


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
    PAIRED: tl.constexpr,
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
            weights = widened(panel, lanes[:, None, None], tile, FORM, INPUTS, PAIRED).to(OPERAND)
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
    is_fast = has_tensor_cores(x.device, x.dtype)
    if num_tokens <= 16 or not (is_fast or IS_INTERPRETED):
        tokens = 16
    else:  # Only Hopper has the registers for 128, since it leaves the activations in shared memory.
        tokens = 128 if num_tokens > 64 and (gpu.capability == 90 or IS_INTERPRETED) else 64
    panels, tiles = len(packed.data), triton.cdiv(depth, TILE_INPUTS)
    most = min(4 * gpu.multiprocessors // panels, depth // _LEAST_SPLIT_INPUTS, 8)
    splits = max(count for count in range(1, max(most, 1) + 1) if tiles % count == 0)
    # A few tokens leave room for a tile twice as long, which spends less on the loop.
    is_long = is_fast and tokens == 16 and depth % (2 * TILE_INPUTS * splits) == 0
    inputs = 2 * TILE_INPUTS if is_long else TILE_INPUTS
    constants = constants_of(packed) | {
        "OUTPUTS": outputs,
        "TOKENS": tokens,
        "INPUTS": inputs,
        "TILES": triton.cdiv(depth, inputs) // splits,
        "PAIRED": paired_type(x),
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
    values = widened(panels, (rows % FORM.panel).to(tl.int32), tl.program_id(1), FORM, INPUTS, None)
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
