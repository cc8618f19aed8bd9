"""The gated delta rule, as spec.py's `GatedDelta` gives it. A span starts from the state in one slot, and may leave
the state after any of its tokens in another, or in the same.

The state is [value, key], and none of its rows depends on another. So a program keeps a few rows of one head in its
registers from a span's first token to its last. A short span goes token by token. A long one goes in chunks, on the
tensor cores. With g the sum of the log decays from a chunk's start and S the state there, token i adds outer(u_i, k_i):

    u_i = strength_i * (v_i - exp(g_i) * S @ k_i - sum over j < i of exp(g_i - g_j) * (k_i . k_j) * u_j)

These equations' matrix does not depend on S, so those of all chunks are inverted at once, beforehand.
"""

import torch
import triton
import triton.language as tl

from worker.engine.cuda.kernels.launch import (
    IS_INTERPRETED,
    await_inputs,
    check,
    has_tensor_cores,
    jit,
    launch,
    rounded,
    rows_per_program,
    steps,
    triton_type,
)
from worker.engine.cuda.kernels.layers import activated, normed
from worker.engine.cuda.spans import CHUNK, Spans
from worker.engine.decoder.spec import GatedDelta


@jit
def _log_decay(time: tl.tensor, rate: tl.tensor) -> tl.tensor:
    return rate * tl.where(time > 20, time, tl.log(1 + tl.exp(time)))


@jit
def _delta_by_token(
    qkv: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    GATES_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    span = tl.program_id(1)
    start, count, read = tl.load(starts + span), tl.load(counts + span), tl.load(reads + span).to(tl.int64)
    await_inputs(EARLY)
    if count == 0:
        return

    values: tl.constexpr = HEADS * VALUE_DIM
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    head = tl.program_id(0) * ROWS // VALUE_DIM if VALUE_DIM % ROWS == 0 else tl.minimum(rows // VALUE_DIM, HEADS - 1)
    is_row, is_column = rows < values, columns < KEY_DIM
    own, key_columns = states + rows * KEY_DIM + columns, head // (HEADS // KEY_HEADS) * KEY_DIM + columns
    state = tl.load(own + read * (values * KEY_DIM), is_row & is_column & (read >= 0), other=0.0)
    rate, rate_bias = tl.load(rates + head), tl.load(rates + HEADS + head)
    for token in steps(start.to(tl.int64), (start + count).to(tl.int64), 1, num_stages=3):
        given, own_gates = qkv + token * (2 * KEY_HEADS * KEY_DIM + values), gates + token * GATES_STRIDE + head
        query = tl.load(given + key_columns, is_column, other=0.0).to(tl.float32)
        key = tl.load(given + KEY_HEADS * KEY_DIM + key_columns, is_column, other=0.0).to(tl.float32)
        value = tl.load(given + 2 * KEY_HEADS * KEY_DIM + rows, is_row, other=0.0).to(tl.float32)
        strength, time = tl.load(own_gates).to(tl.float32), tl.load(own_gates + HEADS).to(tl.float32) + rate_bias
        write = tl.load(writes + token).to(tl.int64)
        query *= tl.rsqrt((tl.sum(query * query, 1)[:, None] + 1e-6) * KEY_DIM)
        key *= tl.rsqrt(tl.sum(key * key, 1)[:, None] + 1e-6)
        state *= tl.exp(_log_decay(time, rate))
        state += (value - tl.sum(state * key, 1)[:, None]) / (1 + tl.exp(-strength)) * key
        tl.store(out + token * values + rows, tl.sum(state * query, 1)[:, None], is_row)
        if write >= 0:
            tl.store(own + write * (values * KEY_DIM), state, is_row & is_column)


@jit
def _solve_chunks(
    qkv: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    matrices: tl.tensor,
    factors: tl.tensor,
    chunks: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    GATES_STRIDE: tl.constexpr,
    CHUNK: tl.constexpr,
    LEVELS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    OPERAND: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """For each token and head, `matrices` gets its rows of the inverse and of the attention within its chunk. Queries
    and keys stay as they are, and their lengths go into `factors` with the decays."""
    first, count = tl.load(chunks + 2 * tl.program_id(0)).to(tl.int64), tl.load(chunks + 2 * tl.program_id(0) + 1)
    await_inputs(EARLY)
    if count == 0:
        return

    head, places, columns = tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, BLOCK)[None, :]
    tokens, is_real, i, j = first + places, places < count, places[:, None], places[None, :]
    given = qkv + tokens[:, None] * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM)
    given += head // (HEADS // KEY_HEADS) * KEY_DIM + columns
    queries = rounded(tl.load(given, (i < count) & (columns < KEY_DIM), other=0.0), OPERAND)
    keys = rounded(tl.load(given + KEY_HEADS * KEY_DIM, (i < count) & (columns < KEY_DIM), other=0.0), OPERAND)
    query_scales = tl.rsqrt((tl.sum(queries.to(tl.float32) * queries.to(tl.float32), 1) + 1e-6) * KEY_DIM)
    key_scales = tl.rsqrt(tl.sum(keys.to(tl.float32) * keys.to(tl.float32), 1) + 1e-6)
    own_gates = gates + tokens * GATES_STRIDE + head
    strengths = activated(tl.load(own_gates, is_real, other=0.0).to(tl.float32), "sigmoid")
    times = tl.load(own_gates + HEADS, is_real, other=0.0).to(tl.float32) + tl.load(rates + HEADS + head)
    log_decays = tl.where(is_real, _log_decay(times, tl.load(rates + head)), 0.0)
    sums = tl.cumsum(log_decays, 0)
    own = tokens * HEADS + head
    tl.store(factors + own * 4, tl.exp(sums) * key_scales, is_real)
    tl.store(factors + own * 4 + 1, tl.exp(sums) * query_scales, is_real)
    tl.store(
        factors + own * 4 + 2, tl.exp(tl.sum(tl.where(places == count - 1, sums, 0.0), 0) - sums) * key_scales, is_real
    )
    tl.store(factors + own * 4 + 3, tl.exp(sums), is_real)

    rows = matrices + own[:, None] * (2 * CHUNK) + j
    decays = tl.where(j <= i, tl.exp(sums[:, None] - sums[None, :]), 0.0) * key_scales[None, :]
    tl.store(rows + CHUNK, tl.dot(queries, tl.trans(keys)) * decays * query_scales[:, None], i < count)
    lower = tl.dot(keys, tl.trans(keys)) * decays * (strengths * key_scales)[:, None]
    # The inverses of the blocks on the diagonal give those of blocks twice as wide. A power series would be shorter,
    # but its terms grow huge when keys repeat.
    lower = tl.where(j < i, lower, 0.0).to(HALF)
    inverse = tl.where(i == j, 1.0, tl.where(i // 2 == j // 2, -lower, 0.0)).to(HALF)
    for level in range(1, LEVELS):
        corners = tl.where((i >> level) ^ 1 == j >> level, lower, 0.0).to(HALF)
        inverse -= tl.dot(tl.dot(inverse, corners).to(HALF), inverse).to(HALF)
    tl.store(rows, inverse * strengths[None, :], i < count)


@jit
def _delta_by_chunk(
    qkv: tl.tensor,
    matrices: tl.tensor,
    factors: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    chunks: tl.tensor,
    cut: tl.tensor,
    writes: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    OPERAND: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    span, head = cut + 3 * tl.program_id(2), tl.program_id(1)
    read, start, end = tl.load(span), tl.load(span + 1), tl.load(span + 2)
    await_inputs(EARLY)
    if start == end:
        return

    values: tl.constexpr = HEADS * VALUE_DIM
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :], tl.arange(0, BLOCK)
    is_row, rows, places = rows < VALUE_DIM, head * VALUE_DIM + rows, tl.arange(0, CHUNK)
    own_state, is_state = states + rows * KEY_DIM + columns[:, None], is_row & (columns[:, None] < KEY_DIM)
    state = tl.load(
        own_state + read.to(tl.int64) * (values * KEY_DIM), is_state & (read >= 0), other=0.0
    )  # Transposed.
    key_columns = head // (HEADS // KEY_HEADS) * KEY_DIM + columns[None, :]
    for chunk in steps(start, end, 1):
        first, count = tl.load(chunks + 2 * chunk).to(tl.int64), tl.load(chunks + 2 * chunk + 1)
        tokens, is_real, last = first + places[:, None], places[:, None] < count, first + count - 1
        given, is_key = qkv + tokens * (2 * KEY_HEADS * KEY_DIM + values), is_real & (columns[None, :] < KEY_DIM)
        own_rows = matrices + (tokens * HEADS + head) * (2 * CHUNK) + places[None, :]
        own_factors, before = factors + (tokens * HEADS + head) * 4, rounded(state, OPERAND)

        keys = rounded(tl.load(given + KEY_HEADS * KEY_DIM + key_columns, is_key, other=0.0), OPERAND)
        errors = tl.load(given + 2 * KEY_HEADS * KEY_DIM + rows, is_real & is_row, other=0.0).to(tl.float32)
        errors -= tl.dot(keys, before) * tl.load(own_factors, is_real, other=0.0)
        sizes = tl.maximum(tl.max(tl.abs(errors), 0), 1e-30)[None, :]  # They bring any model into float16's range.
        updates = tl.dot(tl.load(own_rows, is_real, other=0.0), (errors * (1 / sizes)).to(HALF))

        queries = rounded(tl.load(given + key_columns, is_key, other=0.0), OPERAND)
        results = tl.dot(queries, before) * tl.load(own_factors + 1, is_real, other=0.0)
        results += tl.dot(tl.load(own_rows + CHUNK, is_real, other=0.0), updates.to(HALF)) * sizes
        tl.store(out + tokens * values + rows, results, is_real & is_row)

        updates *= sizes * tl.load(own_factors + 2, is_real, other=0.0)
        state *= tl.load(factors + (last * HEADS + head) * 4 + 3)
        state = tl.dot(tl.trans(keys), rounded(updates, OPERAND), state)
        write = tl.load(writes + last).to(tl.int64)
        if write >= 0:
            tl.store(own_state + write * (values * KEY_DIM), state, is_state)


def takes_chunks(device: torch.device, dtype: torch.dtype) -> bool:
    """Without tensor cores, chunks are only more arithmetic."""
    return IS_INTERPRETED or has_tensor_cores(device, dtype)


def delta_rule(
    spec: GatedDelta,
    qkv: torch.Tensor,
    gates: torch.Tensor,
    rates: torch.Tensor,
    states: torch.Tensor,
    spans: Spans[torch.Tensor],
) -> torch.Tensor:
    """q @ S in float32, unwritten for padding. `gates` is the columns [b | a], `rates` is -exp(log_rate) over
    rate_bias, and `states` is [slot, head, value, key]."""
    heads, values = spec.value_heads, spec.value_heads * spec.value_dim
    check(qkv, len(gates), 2 * spec.key_heads * spec.key_dim + values)
    check(gates[0], 2 * heads)
    check(rates, 2, heads, dtype=torch.float32)
    check(states, len(states), heads, spec.value_dim, spec.key_dim, dtype=torch.float32)
    out, (rows, chunk_rows) = (
        qkv.new_empty(len(qkv), values, dtype=torch.float32),
        (128, 128) if IS_INTERPRETED else (8, 32),
    )
    sizes = {"KEY_HEADS": spec.key_heads, "HEADS": heads, "KEY_DIM": spec.key_dim, "VALUE_DIM": spec.value_dim}
    sizes["BLOCK"] = max(triton.next_power_of_2(spec.key_dim), 16)
    if len(spans.cut):
        # Where keys repeat, the terms of a product with these matrices nearly cancel, and bfloat16 is too coarse.
        half = torch.float32 if qkv.dtype == torch.float32 else torch.float16
        matrices, factors = qkv.new_empty(len(qkv), heads, 2, CHUNK, dtype=half), out.new_empty(len(qkv), heads, 4)
        constants = sizes | {"CHUNK": CHUNK, "OPERAND": triton_type(qkv.dtype), "HALF": triton_type(half)}
        launch(
            _solve_chunks,
            (len(spans.chunks), heads),
            *(qkv, gates, rates, matrices, factors, spans.chunks),
            **constants,
            GATES_STRIDE=gates.stride(0),
            LEVELS=CHUNK.bit_length() - 1,
        )
        launch(
            _delta_by_chunk,
            (triton.cdiv(spec.value_dim, chunk_rows), heads, len(spans.cut)),
            *(qkv, matrices, factors, states, out, spans.chunks, spans.cut, spans.writes),
            **constants,
            ROWS=chunk_rows,
            num_warps=8,
            num_stages=2,
        )
    launch(
        _delta_by_token,
        (triton.cdiv(values, rows), len(spans.reads)),
        *(qkv, gates, rates, states, out, spans.starts, spans.counts, spans.reads, spans.writes),
        **sizes,
        GATES_STRIDE=gates.stride(0),
        ROWS=rows,
        num_warps=1,  # Its sums then need no barrier.
    )
    return out


@jit
def _norm_and_gate(
    x: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    spans: tl.tensor,
    num_tokens: int,
    epsilon: float,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    GATES_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    rows, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    token = rows // HEADS
    mask = (token < num_tokens) & (columns < DIM)
    is_real = mask & (tl.load(spans + token, token < num_tokens, other=-1) >= 0)
    await_inputs(EARLY)
    head = normed(tl.load(x + rows * DIM + columns, is_real, other=0.0), weight, columns, epsilon, DIM)
    gate = tl.load(gates + token * GATES_STRIDE + rows % HEADS * DIM + columns, is_real, other=0.0).to(tl.float32)
    tl.store(out + rows * DIM + columns, head * activated(gate, "silu"), mask)


def norm_and_gate(
    x: torch.Tensor, gates: torch.Tensor, weight: torch.Tensor, epsilon: float, spans: Spans[torch.Tensor]
) -> torch.Tensor:
    """Each head's RMS norm times silu(gates), in the type of `gates`. Padding gets zeros."""
    check(x, *gates.shape, dtype=torch.float32)
    check(gates[0], x.shape[1])
    dim, out = len(weight), torch.empty_like(x, dtype=gates.dtype)
    heads, block = x.shape[1] // dim, triton.next_power_of_2(dim)
    rows = rows_per_program(max(1024 // block, 1))
    arguments = (x, gates, weight, out, spans.of_token, len(x), epsilon)
    sizes = {"HEADS": heads, "DIM": dim, "GATES_STRIDE": gates.stride(0), "ROWS": rows, "BLOCK": block}
    launch(_norm_and_gate, (triton.cdiv(len(x) * heads, rows),), *arguments, **sizes)
    return out
