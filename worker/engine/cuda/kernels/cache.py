"""QK norm, rotation and the write to the KV cache, in one kernel."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from worker.engine.batching.shape import AttentionShape
from worker.engine.cuda.kernels.launch import await_inputs, check, jit, launch, rows_per_program
from worker.engine.decoder.spec import Rope

PAGE_SIZE = 16


class Rotation(NamedTuple):
    rope: Rope
    # [token, dim], of each position times `signed_frequencies`.
    cos: torch.Tensor
    sin: torch.Tensor


class Heads(NamedTuple):
    """How a layer's heads lie in its product, and their norms. The flags are those of spec.py's `Attention`."""

    # [2, dim]: the queries' weights, then the keys' if there are keys.
    norms: torch.Tensor | None = None
    epsilon: float = 0.0
    has_gate: bool = False
    values_are_keys: bool = False
    normalizes_values: bool = False


def signed_frequencies(rope: Rope) -> torch.Tensor:
    """One for each of a head's values, such that it becomes `value * cos + its partner * sin`."""
    return _by_value(rope, torch.tensor([[-frequency, frequency] for frequency in rope.frequencies]))


def axes_by_value(rope: Rope) -> torch.Tensor:
    """The coordinate that each of `signed_frequencies` follows."""
    return _by_value(rope, torch.tensor([[axis, axis] for axis in rope.axes]))


def _by_value(rope: Rope, pairs: torch.Tensor) -> torch.Tensor:
    turned = (pairs if rope.is_interleaved else pairs.T).flatten()
    return torch.nn.functional.pad(turned, (0, rope.dim - len(turned)))


@jit
def _rotate_and_cache(
    qkv: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norms: tl.tensor,
    num_tokens: int,
    rope_scale: float,
    epsilon: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    HAS_GATE: tl.constexpr,
    VALUES_ARE_KEYS: tl.constexpr,
    NORMALIZES_VALUES: tl.constexpr,
    PAIRS: tl.constexpr,
    IS_INTERLEAVED: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    # A row is one head of one token: its queries come first, then its keys, then its values.
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head = rows // (HEADS + 2 * KV_HEADS), rows % (HEADS + 2 * KV_HEADS)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    line = tl.arange(0, BLOCK)
    columns = line[None, :]
    mask = (token < num_tokens) & (columns < DIM)
    slot = tl.load(slots + token, token < num_tokens, other=-1).to(tl.int64)
    await_inputs(EARLY)
    given = head
    if HAS_GATE:
        given += tl.minimum(head, HEADS)
    if VALUES_ARE_KEYS:
        given -= tl.where(is_value, KV_HEADS, 0)
    source = qkv + token.to(tl.int64) * WIDTH + given * DIM
    x = tl.load(source + columns, mask, other=0.0).to(tl.float32)
    if PAIRS > 0:
        if IS_INTERLEAVED:
            partners = line ^ 1
        else:
            run: tl.constexpr = PAIRS & -PAIRS  # Partners lie in aligned runs this long, which can be read whole.
            partners = tl.max_contiguous(tl.multiple_of(tl.where(line < PAIRS, line + PAIRS, line - PAIRS), run), run)
        partners = partners[None, :]
        own, partner = x, tl.load(source + partners, mask, other=0.0).to(tl.float32)
        if norms is not None:
            factor = tl.rsqrt(tl.sum(x * x, 1)[:, None] / DIM + epsilon)
            weights = norms + tl.where(is_query, 0, DIM)
            own *= factor * tl.load(weights + columns, mask)
            partner *= factor * tl.load(weights + partners, mask)
        angles, is_turned = token * DIM + columns, mask & ~is_value
        turned = own * tl.load(cos + angles, is_turned) + partner * tl.load(sin + angles, is_turned)
        if NORMALIZES_VALUES:
            x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / DIM + epsilon)
        x = tl.where(is_value, x, tl.where(columns < 2 * PAIRS, turned * rope_scale, own))
    tl.store(queries + (token * HEADS + head).to(tl.int64) * DIM + columns, x, mask & is_query)
    if KV_HEADS > 0:
        place = ((slot // PAGE * KV_HEADS + (head + KV_HEADS - HEADS) % KV_HEADS) * PAGE + slot % PAGE) * DIM + columns
        tl.store(keys + place, x, mask & (slot >= 0) & ~is_query & ~is_value)
        tl.store(values + place, x, mask & (slot >= 0) & is_value)


def rotate_and_cache(
    qkv: torch.Tensor,
    cache: tuple[torch.Tensor, torch.Tensor],
    slots: torch.Tensor,
    shape: AttentionShape,
    rotation: Rotation | None,
    heads: Heads,
) -> torch.Tensor:
    """Gives the queries, and writes keys and values to their slots. A slot of -1 is padding, and is not written."""
    num_tokens, kv_heads, (keys, values) = len(qkv), shape.kv_heads if shape.reads_from is None else 0, cache
    width = (shape.heads * (1 + heads.has_gate) + kv_heads * (2 - heads.values_are_keys)) * shape.dim
    check(qkv, num_tokens, width)
    check(slots, num_tokens, dtype=torch.int32)
    check(keys, len(values), shape.kv_heads, PAGE_SIZE, shape.dim, dtype=values.dtype)
    rope, cos, sin = rotation or (Rope(shape.dim, (), 1.0, False), None, None)
    queries, block = keys.new_empty(num_tokens, shape.heads * shape.dim), triton.next_power_of_2(shape.dim)
    rows = rows_per_program(max(1024 // block, 1))
    launch(
        _rotate_and_cache,
        (triton.cdiv(num_tokens * (shape.heads + 2 * kv_heads), rows),),
        *(qkv, queries, keys, values, slots, cos, sin, heads.norms, num_tokens, rope.scale, heads.epsilon),
        HEADS=shape.heads,
        KV_HEADS=kv_heads,
        DIM=shape.dim,
        WIDTH=width,
        HAS_GATE=heads.has_gate,
        VALUES_ARE_KEYS=heads.values_are_keys,
        NORMALIZES_VALUES=heads.normalizes_values,
        PAIRS=len(rope.frequencies),
        IS_INTERLEAVED=rope.is_interleaved,
        PAGE=PAGE_SIZE,
        ROWS=rows,
        BLOCK=block,
    )
    return queries
