"""The mixers that keep a state in place of keys and values: a causal convolution, and the gated delta rule.

A span starts from the state in one slot, and may leave the state after any of its tokens in another, or in the same.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from worker.engine.cuda.kernels.launch import IS_INTERPRETED, await_inputs, check, jit, launch, rows_per_program, steps
from worker.engine.cuda.kernels.layers import activated, normed
from worker.engine.decoder.spec import GatedDelta


class Spans(NamedTuple):
    """A step's spans, on the device. Those that pad a graph are empty."""

    # [span + 1]
    starts: torch.Tensor
    # [token]: its span, or -1 for padding.
    of_token: torch.Tensor
    # [span]: `Batch.state_reads`, and the same with slot 0 in place of none.
    reads: torch.Tensor
    safe_reads: torch.Tensor
    # [token]: `Batch.state_writes`.
    writes: torch.Tensor


@jit
def _convolve(
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    before: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    spans: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    num_tokens: int,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    IS_GATED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    span = tl.load(spans + tokens, tokens < num_tokens, other=-1).to(tl.int64)
    place = tokens - tl.load(starts + span, span >= 0, other=0)
    has_state = tl.load(reads + span, span >= 0, other=-1) >= 0
    write = tl.load(writes + tokens, span >= 0, other=-1).to(tl.int64)
    is_channel = channels < CHANNELS
    mask, own = (span >= 0) & is_channel, inputs + tokens * STRIDE + channels
    old = before + (span * (WIDTH - 1) + place) * CHANNELS + channels
    new = states + write * ((WIDTH - 1) * CHANNELS) + channels
    await_inputs(EARLY)

    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for tap in tl.static_range(WIDTH):
        back, is_in_span = (WIDTH - 1 - tap) * STRIDE, place >= WIDTH - 1 - tap
        x = tl.load(own - back, mask & is_in_span, other=0.0).to(tl.float32)
        if IS_GATED:
            x *= tl.load(own - back + 2 * CHANNELS, mask & is_in_span, other=0.0).to(tl.float32)
        if tap < WIDTH - 1:
            x += tl.load(old + tap * CHANNELS, mask & has_state & ~is_in_span, other=0.0)
        if tap > 0:
            tl.store(new + (tap - 1) * CHANNELS, x, mask & (write >= 0))
        total += x * tl.load(weight + tap * CHANNELS + channels, is_channel, other=0.0)
    if bias is not None:
        total += tl.load(bias + channels, is_channel, other=0.0)
    total = total * tl.load(own + CHANNELS, mask, other=0.0).to(tl.float32) if IS_GATED else activated(total, "silu")
    tl.store(out + tokens * CHANNELS + channels, total, (tokens < num_tokens) & is_channel)


def convolve(
    inputs: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    states: torch.Tensor,
    spans: Spans,
    *,
    is_gated: bool,
) -> torch.Tensor:
    """silu(convolution(the first columns of `inputs`)), or if gated, c * convolution(b * x) of [b | c | x].
    `weight` is [width, channel], and `states` is [slot, width - 1, channel]."""
    (width, channels), num_tokens = weight.shape, len(inputs)
    check(inputs, num_tokens, 3 * channels if is_gated else max(inputs.shape[1], channels))
    check(weight, width, channels, dtype=torch.float32)
    check(states, len(states), width - 1, channels, dtype=torch.float32)
    check(spans.of_token, num_tokens, dtype=torch.int32)
    # All tokens go at once, so a span's last may overwrite the slot before its first has read it. They read a copy.
    before, out = states.index_select(0, spans.safe_reads), inputs.new_empty(num_tokens, channels)
    rows, block = rows_per_program(1), min(triton.next_power_of_2(channels), 1024)
    launch(
        _convolve,
        (triton.cdiv(num_tokens, rows), triton.cdiv(channels, block)),
        *(inputs, weight, bias, before, states, out, spans.starts, spans.of_token, spans.reads, spans.writes),
        num_tokens,
        CHANNELS=channels,
        WIDTH=width,
        STRIDE=inputs.shape[1],
        IS_GATED=is_gated,
        ROWS=rows,
        BLOCK=block,
    )
    return out


@jit
def _delta_rule(
    qkv: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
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
    """A row is one column of one head's values. No row of the state depends on another, so a program keeps a few in
    its registers from a span's first token to its last."""
    span = tl.program_id(1)
    start, end, read = tl.load(starts + span), tl.load(starts + span + 1), tl.load(reads + span).to(tl.int64)
    await_inputs(EARLY)
    if start == end:
        return

    values: tl.constexpr = HEADS * VALUE_DIM
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    head = tl.program_id(0) * ROWS // VALUE_DIM if VALUE_DIM % ROWS == 0 else tl.minimum(rows // VALUE_DIM, HEADS - 1)
    is_row, is_column = rows < values, columns < KEY_DIM
    own, key_columns = states + rows * KEY_DIM + columns, head // (HEADS // KEY_HEADS) * KEY_DIM + columns
    state = tl.load(own + read * (values * KEY_DIM), is_row & is_column & (read >= 0), other=0.0)
    rate, rate_bias = tl.load(rates + head), tl.load(rates + HEADS + head)
    for token in steps(start.to(tl.int64), end.to(tl.int64), 1, num_stages=3):
        given, own_gates = qkv + token * (2 * KEY_HEADS * KEY_DIM + values), gates + token * GATES_STRIDE + head
        query = tl.load(given + key_columns, is_column, other=0.0).to(tl.float32)
        key = tl.load(given + KEY_HEADS * KEY_DIM + key_columns, is_column, other=0.0).to(tl.float32)
        value = tl.load(given + 2 * KEY_HEADS * KEY_DIM + rows, is_row, other=0.0).to(tl.float32)
        strength, time = tl.load(own_gates).to(tl.float32), tl.load(own_gates + HEADS).to(tl.float32) + rate_bias
        write = tl.load(writes + token).to(tl.int64)
        query *= tl.rsqrt((tl.sum(query * query, 1)[:, None] + 1e-6) * KEY_DIM)
        key *= tl.rsqrt(tl.sum(key * key, 1)[:, None] + 1e-6)
        state *= tl.exp(rate * tl.where(time > 20, time, tl.log(1 + tl.exp(time))))
        state += (value - tl.sum(state * key, 1)[:, None]) / (1 + tl.exp(-strength)) * key
        tl.store(out + token * values + rows, tl.sum(state * query, 1)[:, None], is_row)
        if write >= 0:
            tl.store(own + write * (values * KEY_DIM), state, is_row & is_column)


def delta_rule(
    spec: GatedDelta, qkv: torch.Tensor, gates: torch.Tensor, rates: torch.Tensor, states: torch.Tensor, spans: Spans
) -> torch.Tensor:
    """q @ S in float32, unwritten for padding. `gates` is the columns [b | a], `rates` is -exp(log_rate) over
    rate_bias, and `states` is [slot, head, value, key]."""
    heads, values = spec.value_heads, spec.value_heads * spec.value_dim
    check(qkv, len(gates), 2 * spec.key_heads * spec.key_dim + values)
    check(gates[0], 2 * heads)
    check(rates, 2, heads, dtype=torch.float32)
    check(states, len(states), heads, spec.value_dim, spec.key_dim, dtype=torch.float32)
    out, rows = qkv.new_empty(len(qkv), values, dtype=torch.float32), 128 if IS_INTERPRETED else 8
    launch(
        _delta_rule,
        (triton.cdiv(values, rows), len(spans.reads)),
        *(qkv, gates, rates, states, out, spans.starts, spans.reads, spans.writes),
        KEY_HEADS=spec.key_heads,
        HEADS=heads,
        KEY_DIM=spec.key_dim,
        VALUE_DIM=spec.value_dim,
        GATES_STRIDE=gates.stride(0),
        ROWS=rows,
        BLOCK=triton.next_power_of_2(spec.key_dim),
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
    x: torch.Tensor, gates: torch.Tensor, weight: torch.Tensor, epsilon: float, spans: Spans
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
