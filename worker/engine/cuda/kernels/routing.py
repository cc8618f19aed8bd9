"""Chooses each token's experts, lists each expert's tokens, and adds up what the experts made of them.

A pair is one token with one of its experts, numbered `token * active + rank`. Nothing here is atomic, so the order
of every sum is fixed.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from worker.engine.cuda.kernels.launch import IS_INTERPRETED, await_inputs, check, jit, launch, rows_per_program, steps
from worker.engine.cuda.kernels.layers import activated, normed, row_blocks
from worker.engine.decoder.spec import Experts


class Routes(NamedTuple):
    # [token, active]. Padding has -1 for its experts.
    experts: torch.Tensor
    weights: torch.Tensor
    # [expert, token]: each expert's pairs in order, and [expert]: how many it has.
    pairs: torch.Tensor
    counts: torch.Tensor


class Shared(NamedTuple):
    """What the feed-forward that all tokens share adds: norm(result) * sigmoid(gate)."""

    result: torch.Tensor | None = None
    gate: torch.Tensor | None = None
    norm: torch.Tensor | None = None


@jit
def _route(
    scores: tl.tensor,
    spans: tl.tensor,
    scales: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    num_tokens: int,
    ACTIVE: tl.constexpr,
    IS_NORMALIZED: tl.constexpr,
    RANKS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    numbers, ranks = tl.arange(0, BLOCK)[None, :], tl.arange(0, RANKS)[None, :]
    await_inputs(EARLY)
    is_free = (tl.load(spans + tokens, tokens < num_tokens, other=-1) >= 0) & (numbers < SIZE)
    own = tl.load(scores + tokens * SIZE + numbers, is_free, other=-float("inf")).to(tl.float32)
    peak = tl.max(own, 1)[:, None]
    chosen, shares = tl.full((ROWS, RANKS), -1, tl.int32), tl.zeros((ROWS, RANKS), tl.float32)
    for rank in tl.static_range(ACTIVE):
        best = tl.max(tl.where(is_free, own, -float("inf")), 1)[:, None]
        # Padding finds no expert, and nor does a row of NaN.
        expert = tl.min(tl.where(is_free & (own == best), numbers, SIZE), 1)[:, None]
        is_free &= numbers != expert
        is_found = (ranks == rank) & (expert < SIZE)
        chosen, shares = tl.where(is_found, expert, chosen), tl.where(is_found, tl.exp(best - peak), shares)
    shares /= tl.sum(shares if IS_NORMALIZED else tl.exp(own - peak), 1)[:, None]
    if scales is not None:
        shares *= tl.load(scales + chosen, chosen >= 0, other=0.0).to(tl.float32)
    mask = (tokens < num_tokens) & (ranks < ACTIVE)
    tl.store(experts + tokens * ACTIVE + ranks, chosen, mask)
    tl.store(weights + tokens * ACTIVE + ranks, tl.where(chosen >= 0, shares, 0.0), mask)


@jit
def _list_pairs(
    experts: tl.tensor,
    pairs: tl.tensor,
    counts: tl.tensor,
    num_tokens: int,
    COUNT: tl.constexpr,
    ACTIVE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    own = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    count = tl.zeros((ROWS, 1), tl.int32)
    await_inputs(EARLY)
    for start in steps(0, num_tokens * ACTIVE, BLOCK):
        numbers = start + tl.arange(0, BLOCK)[None, :]
        is_own = tl.load(experts + numbers, numbers < num_tokens * ACTIVE, other=-1) == own
        tl.store(pairs + own * num_tokens + count + tl.cumsum(is_own.to(tl.int32), 1) - 1, numbers, is_own)
        count += tl.sum(is_own.to(tl.int32), 1)[:, None]
    tl.store(counts + own, count, own < COUNT)


def route(spec: Experts, scores: torch.Tensor, spans: torch.Tensor, scales: torch.Tensor | None) -> Routes:
    """`spans` has each token's span. Padding, whose span is -1, goes to no expert."""
    num_tokens, count, active = len(scores), spec.count, spec.active
    check(scores, num_tokens, count)
    check(spans, num_tokens, dtype=torch.int32)
    experts, weights = spans.new_empty(num_tokens, active), spans.new_empty(num_tokens, active, dtype=torch.float32)
    routes = Routes(experts, weights, spans.new_empty(count, num_tokens), spans.new_empty(count))
    blocks = row_blocks(count) | {"RANKS": triton.next_power_of_2(active), "num_warps": 1}
    arguments = (scores, spans, scales, experts, weights, num_tokens)
    grid = (triton.cdiv(num_tokens, blocks["ROWS"]),)
    launch(_route, grid, *arguments, ACTIVE=active, IS_NORMALIZED=spec.is_normalized, **blocks)
    rows = min(rows_per_program(1), triton.next_power_of_2(count))
    sizes = {"COUNT": count, "ACTIVE": active, "ROWS": rows, "BLOCK": 128 if IS_INTERPRETED else 1024}
    launch(_list_pairs, (triton.cdiv(count, rows),), experts, routes.pairs, routes.counts, num_tokens, **sizes)
    return routes


@jit
def _combine(
    results: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    norm: tl.tensor,
    shared: tl.tensor,
    shared_gate: tl.tensor,
    shared_norm: tl.tensor,
    out: tl.tensor,
    num_tokens: int,
    epsilon: float,
    ACTIVE: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    tokens, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    is_token = tokens < num_tokens
    mask = is_token & (columns < SIZE)
    await_inputs(EARLY)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for rank in tl.static_range(ACTIVE):
        pair = tokens * ACTIVE + rank
        is_written = mask & (tl.load(experts + pair, is_token, other=-1) >= 0)
        result = tl.load(results + pair * SIZE + columns, is_written, other=0.0).to(tl.float32)
        total += result * tl.load(weights + pair, is_token, other=0.0)
    if norm is not None:
        total = normed(total, norm, columns, epsilon, SIZE)
    if shared is not None:
        more = tl.load(shared + tokens * SIZE + columns, mask, other=0.0).to(tl.float32)
        if shared_norm is not None:
            more = normed(more, shared_norm, columns, epsilon, SIZE)
        if shared_gate is not None:
            more *= activated(tl.load(shared_gate + tokens, is_token, other=0.0).to(tl.float32), "sigmoid")
        total += more
    tl.store(out + tokens * SIZE + columns, total, mask)


def combine(
    results: torch.Tensor, routes: Routes, norm: torch.Tensor | None, shared: Shared, epsilon: float
) -> torch.Tensor:
    """norm(the weighted sum of each token's rows of `results`, which is [pair, hidden]) + the shared part"""
    (num_tokens, active), size = routes.experts.shape, results.shape[1]
    check(results, num_tokens * active, size)
    for part, width in ((shared.result, size), (shared.gate, 1)):
        if part is not None:
            check(part, num_tokens, width)
    out, blocks = results.new_empty(num_tokens, size), row_blocks(size)
    arguments = (results, routes.experts, routes.weights, norm, *shared, out, num_tokens, epsilon)
    launch(_combine, (triton.cdiv(num_tokens, blocks["ROWS"]),), *arguments, ACTIVE=active, **blocks)
    return out
