"""A causal convolution, whose state is its last inputs. A span starts from the state in one slot, and may leave the
state after any of its tokens in another, or in the same."""

import torch
import triton
import triton.language as tl

from worker.engine.cuda.kernels.launch import (
    await_inputs,
    check,
    jit,
    launch,
    rows_per_program,
)
from worker.engine.cuda.kernels.layers import activated
from worker.engine.cuda.spans import Spans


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
    spans: Spans[torch.Tensor],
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
