"""The convolution and the delta rule keep the right state in the right slots, and touch no other."""

import math
from itertools import accumulate

import pytest
import torch
from torch.nn.functional import conv1d, normalize, silu, softplus

from tests.worker.engine.cuda.support import DEVICE
from worker.engine.batching.sequence import NO_STATE
from worker.engine.cuda.kernels.recurrent import Spans, convolve, delta_rule
from worker.engine.decoder.spec import GatedDelta

# Each span's length, the slot that it reads, and the slots that it writes by its tokens' places.
STEP = [
    (37, 1, {15: 2, 36: 1}),  # A prompt with a snapshot.
    (1, 3, {0: 3}),
    (3, 4, {0: 4, 1: 5, 2: 6}),  # A token and its draft.
    (2, NO_STATE, {1: 7}),
    (19, 8, {}),
    (1, 8, {0: 9}),
]
SLOTS, PADDING = 11, 2
STARTS = list(accumulate((length for length, _, _ in STEP), initial=0))
TOKENS = STARTS[-1] + PADDING


def spans():
    reads = [read for _, read, _ in STEP] + [NO_STATE]
    of_token = [span for span, (length, _, _) in enumerate(STEP) for _ in range(length)] + [-1] * PADDING
    writes = [own.get(place, NO_STATE) for length, _, own in STEP for place in range(length)] + [NO_STATE] * PADDING
    arrays = ([*STARTS, STARTS[-1]], of_token, reads, [max(read, 0) for read in reads], writes)
    return Spans(*(torch.tensor(array, dtype=torch.int32, device=DEVICE) for array in arrays))


def check(kernel, advance, state_shape, tolerance=1e-4):
    """`advance` takes a state and a token's number, and gives the next state and that token's result."""
    before = torch.full((SLOTS, *state_shape), math.nan)
    before[[1, 3, 4, 8]] = torch.randn(4, *state_shape)
    after, expected = before.clone(), []
    for start, (length, read, writes) in zip(STARTS, STEP, strict=False):
        state = torch.zeros(state_shape) if read == NO_STATE else before[read]
        for place in range(length):
            state, result = advance(state, start + place)
            expected.append(result.flatten())
            if place in writes:
                after[writes[place]] = state
    states = before.to(DEVICE)
    found = kernel(states)[: STARTS[-1]]
    torch.testing.assert_close(found.cpu(), torch.stack(expected), atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(states.cpu(), after, atol=tolerance, rtol=tolerance, equal_nan=True)


@pytest.mark.parametrize(("width", "is_gated"), [(4, False), (3, True)])
def test_a_convolution_leaves_its_last_inputs_after_any_token(width, is_gated):
    torch.manual_seed(0)
    channels = 2100 if DEVICE == "cuda" else 24
    inputs, weight, bias = torch.randn(TOKENS, 3 * channels), torch.randn(width, channels), torch.randn(channels)

    def advance(state, token):
        b, c, x = inputs[token].chunk(3)
        seen = torch.cat([state, (b * x if is_gated else b)[None]])
        result = conv1d(seen.T, weight.T[:, None], bias, groups=channels)[:, 0]
        return seen[1:], c * result if is_gated else silu(result)

    given = [one.to(DEVICE) for one in (inputs, weight, bias)]
    check(lambda states: convolve(*given, states, spans(), is_gated=is_gated), advance, (width - 1, channels))


@pytest.mark.parametrize("sizes", [(2, 6, 24, 20), (1, 2, 128, 128)], ids=str)
def test_the_delta_rule_leaves_its_state_after_any_token(sizes):
    torch.manual_seed(0)
    key_heads, heads, key_dim, value_dim = sizes
    widths = [key_heads * key_dim] * 2 + [heads * value_dim]
    qkv, gates, rates = torch.randn(TOKENS, sum(widths)), 3 * torch.randn(TOKENS, 2 * heads), torch.randn(2, heads)
    rates[0], gates[5] = -rates[0].exp() / 8, 100
    qkv[20:30] = qkv[20]  # Equal keys, as a repeated token gives.

    def advance(state, token):
        *both, value = qkv[token].split(widths)
        query, key = (normalize(one.view(key_heads, -1, 1)).repeat_interleave(heads // key_heads, 0) for one in both)
        b, a = gates[token].chunk(2)
        state = state * (rates[0] * softplus(a + rates[1])).exp()[:, None, None]
        state = state + b.sigmoid()[:, None, None] * (value.view(heads, -1, 1) - state @ key) @ key.mT
        return state, state @ query * key_dim**-0.5

    spec, given = GatedDelta(*sizes, *[None] * 6), [one.to(DEVICE) for one in (qkv, gates, rates)]
    check(lambda states: delta_rule(spec, *given, states, spans()), advance, (heads, value_dim, key_dim))
