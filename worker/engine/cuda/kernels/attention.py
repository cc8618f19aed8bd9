"""Attention that reads KV pages in place, for prefill and decode alike.

A program takes one tile: some tokens of one span, with all the query heads that share one KV head, against a range of
keys. So a page is read once for the whole group. A tile whose keys were split leaves a partial result, which `merge`
combines. plan.py cuts a step into tiles.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from worker.engine.batching.shape import AttentionShape
from worker.engine.cuda.kernels.cache import PAGE_SIZE
from worker.engine.cuda.kernels.launch import IS_INTERPRETED, Gpu, await_inputs, check, jit, launch, operand_type, steps

_LOG2_E = tl.constexpr(math.log2(math.e))
# Lower than any score, yet finite, so that a row that sees no key gives no NaN.
_FLOOR = tl.constexpr(-1e30)


class Tile(NamedTuple):
    first_token: int
    # 0 for a tile that only pads a graph's grid.
    num_tokens: int
    first_position: int
    # Where its sequence's pages begin in the flattened page table.
    pages: int
    window: int
    key_start: int
    key_end: int
    split: int
    num_splits: int
    # Token i leaves its partial result in row `partials + i * num_splits + split`.
    partials: int


class Blocks(NamedTuple):
    """How one launch is compiled: the rows of queries and the keys that a program takes at a time."""

    rows: int
    keys: int
    warps: int
    stages: int


class Partials(NamedTuple):
    results: torch.Tensor  # [row, head, dim]
    log_sums: torch.Tensor  # [row, head]: log2 of the softmax's denominator.


def choose_blocks(shape: AttentionShape, dtype: torch.dtype, gpu: Gpu, *, is_prefill: bool) -> Blocks:
    """The largest block sizes that fit the registers and the shared memory of each generation."""
    dim, group = _padded(shape.dim), triton.next_power_of_2(shape.heads // shape.kv_heads)
    if IS_INTERPRETED:
        blocks = Blocks(128 if is_prefill else 16, 32, 4, 1)
    elif dim == 512 and dtype != torch.float32 and gpu.capability in (80, 90):
        blocks = Blocks(64, 16, 8, 2) if is_prefill else Blocks(16, 32, 8, 2)
    elif dtype == torch.float32 or gpu.capability < 80 or dim > 256:
        # Triton uses no tensor cores in float32 or before Ampere, and a very wide head needs many registers.
        blocks = Blocks(16, 16, 8, 1)
    elif not is_prefill:
        blocks = Blocks(16, 64 if dim <= 128 else 32, 4, 3 if gpu.capability in (80, 90) else 2)
    elif gpu.capability == 90:
        blocks = Blocks(128, 64, 8, 3) if dim <= 128 else Blocks(128, 32, 8, 3)
    else:
        blocks = Blocks(128, 32, 8, 2) if dim <= 128 else Blocks(64, 16, 8, 2)
    return blocks._replace(rows=max(blocks.rows, group))


@jit
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    partial_results: tl.tensor,
    partial_log_sums: tl.tensor,
    tiles: tl.tensor,
    page_table: tl.tensor,
    horizons: tl.tensor,
    sinks: tl.tensor,
    SCALE: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAGE: tl.constexpr,
    TILE_FIELDS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
    OPERAND: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    group: tl.constexpr = HEADS // KV_HEADS
    tile, kv_head = tiles + tl.program_id(0) // KV_HEADS * TILE_FIELDS, tl.program_id(0) % KV_HEADS
    first_token, num_tokens, first_position = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    pages, window = page_table + tl.load(tile + 3), tl.load(tile + 4)
    key_start, key_end = tl.load(tile + 5), tl.load(tile + 6)
    split, num_splits, first_partial = tl.load(tile + 7), tl.load(tile + 8), tl.load(tile + 9)
    await_inputs(EARLY)
    if num_tokens == 0:
        return

    token, head = tl.arange(0, ROWS) // group, kv_head * group + tl.arange(0, ROWS) % group
    positions, columns = first_position + token, tl.arange(0, BLOCK)[None, :]
    is_real = (token < num_tokens)[:, None] & (columns < DIM)
    own = ((first_token + token) * HEADS + head).to(tl.int64)[:, None] * DIM + columns
    query = tl.load(queries + own, is_real, other=0.0).to(OPERAND)
    last_seen = positions if horizons is None else tl.load(horizons + first_token + token, token < num_tokens, other=0)

    # The softmax is online, and in base 2.
    peak, total = tl.full([ROWS], _FLOOR, tl.float32), tl.full([ROWS], 0, tl.float32)
    result = tl.full([ROWS, BLOCK], 0, tl.float32)
    if sinks is not None:
        peak = tl.where(split == 0, tl.load(sinks + head) * _LOG2_E, peak)
        total += tl.where(split == 0, 1.0, 0.0)
    for start in steps(key_start, key_end, KEYS):
        at = start + tl.arange(0, KEYS)
        page = tl.load(pages + at // PAGE, at < key_end, other=0).to(tl.int64)
        places = ((page * KV_HEADS + kv_head) * PAGE + at % PAGE)[:, None] * DIM + columns
        # What lies past the end or behind the window may be another request's NaN, which a weight of 0 would not hide.
        is_written = ((at < key_end) & (at > first_position - window))[:, None] & (columns < DIM)
        key = tl.load(keys + places, is_written, other=0.0).to(OPERAND)
        value = tl.load(values + places, is_written, other=0.0).to(OPERAND)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if SOFT_CAP != 0:
            scores = (1 - 2 / (tl.exp(scores * (2 * SCALE / SOFT_CAP)) + 1)) * (SOFT_CAP / SCALE)
        if (start + KEYS > first_position + 1) | (start + window < first_position + num_tokens):
            is_seen = (at[None, :] <= last_seen[:, None]) & (at[None, :] > positions[:, None] - window)
            scores = tl.where(is_seen, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * (SCALE * _LOG2_E))
        weights, decay = tl.exp2(scores * (SCALE * _LOG2_E) - new_peak[:, None]), tl.exp2(peak - new_peak)
        total, peak = total * decay + tl.sum(weights, 1), new_peak
        result = tl.dot(weights.to(OPERAND), value, result * decay[:, None], input_precision="ieee")

    total = tl.maximum(total, 1e-30)
    result *= (1 / total)[:, None]
    if num_splits == 1:
        tl.store(out + own, result, is_real)
    else:
        partial = (first_partial + token * num_splits + split) * HEADS + head
        tl.store(partial_results + partial[:, None] * DIM + columns, result, is_real)
        tl.store(partial_log_sums + partial, peak + tl.log2(total), token < num_tokens)


def attend(
    queries: torch.Tensor,
    cache: tuple[torch.Tensor, torch.Tensor],
    out: torch.Tensor,
    partials: Partials,
    tiles: torch.Tensor,
    page_table: torch.Tensor,
    horizons: torch.Tensor,
    shape: AttentionShape,
    blocks: Blocks,
) -> None:
    check(queries, len(out), shape.heads * shape.dim, dtype=cache[0].dtype)
    check(out, *queries.shape)
    check(tiles, len(tiles), len(Tile._fields), dtype=torch.int32)
    check(horizons, len(out), dtype=torch.int32)
    launch(
        _attend,
        (len(tiles) * shape.kv_heads,),
        *(
            queries,
            *cache,
            out,
            *partials,
            tiles,
            page_table,
            horizons if shape.is_bidirectional else None,
            shape.sinks,
        ),
        SCALE=shape.scale,
        SOFT_CAP=shape.soft_cap or 0,
        HEADS=shape.heads,
        KV_HEADS=shape.kv_heads,
        DIM=shape.dim,
        PAGE=PAGE_SIZE,
        TILE_FIELDS=len(Tile._fields),
        ROWS=blocks.rows,
        KEYS=blocks.keys,
        BLOCK=_padded(shape.dim),
        OPERAND=operand_type(queries.dtype),
        num_warps=blocks.warps,
        num_stages=blocks.stages,
    )


@jit
def _merge(
    out: tl.tensor,
    partial_results: tl.tensor,
    partial_log_sums: tl.tensor,
    merges: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SOME_HEADS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    first, num_splits = tl.load(merges + 2 * token), tl.load(merges + 2 * token + 1)
    await_inputs(EARLY)
    if num_splits == 1:
        return

    heads, columns = tl.program_id(1) * SOME_HEADS + tl.arange(0, SOME_HEADS), tl.arange(0, BLOCK)
    peak, total = tl.full([SOME_HEADS], _FLOOR, tl.float32), tl.full([SOME_HEADS], 0, tl.float32)
    result = tl.full([SOME_HEADS, BLOCK], 0, tl.float32)
    for start in steps(0, num_splits, SPLITS):
        splits = start + tl.arange(0, SPLITS)[None, :]
        rows, is_real = (first + splits) * HEADS + heads[:, None], (splits < num_splits) & (heads[:, None] < HEADS)
        log_sums = tl.load(partial_log_sums + rows, is_real, other=-float("inf"))
        parts = tl.load(partial_results + rows[:, :, None] * DIM + columns, is_real[:, :, None] & (columns < DIM), 0.0)
        new_peak = tl.maximum(peak, tl.max(log_sums, 1))
        weights, decay = tl.exp2(log_sums - new_peak[:, None]), tl.exp2(peak - new_peak)
        total, peak = total * decay + tl.sum(weights, 1), new_peak
        result = result * decay[:, None] + tl.sum(parts * weights[:, :, None], 1)
    own = (token * HEADS + heads).to(tl.int64)[:, None] * DIM + columns
    tl.store(out + own, result / tl.maximum(total, 1e-30)[:, None], (heads[:, None] < HEADS) & (columns < DIM))


def merge(out: torch.Tensor, partials: Partials, merges: torch.Tensor, shape: AttentionShape) -> None:
    """`merges` has each token's first partial row and its number of splits. With 1 it is done, and with 0 it is
    padding, which gets zeros."""
    check(merges, len(out), 2, dtype=torch.int32)
    # A few tokens have many splits each, and many tokens have few.
    heads, splits = (16, 4) if IS_INTERPRETED else (1, 16) if len(out) <= 16 else (8, 2)
    grid, sizes = (len(out), triton.cdiv(shape.heads, heads)), {"HEADS": shape.heads, "DIM": shape.dim}
    launch(_merge, grid, out, *partials, merges, **sizes, SOME_HEADS=heads, SPLITS=splits, BLOCK=_padded(shape.dim))


def _padded(dim: int) -> int:
    return max(int(triton.next_power_of_2(dim)), 16)
