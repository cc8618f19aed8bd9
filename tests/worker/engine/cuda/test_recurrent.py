"""The convolution and the delta rule keep the right state in the right slots, and touch no other."""

import math
import random
from itertools import accumulate

import pytest
import torch
from torch.nn.functional import conv1d, normalize, silu, softplus

from tests.worker.engine.cuda.hazards import as_strict_as_a_gpu  # noqa: F401
from tests.worker.engine.cuda.support import DEVICE, spans_of
from tests.worker.engine.quantized.support import relative_error
from worker.engine.batching.batch import Batch, StepSize
from worker.engine.batching.sequence import NO_STATE
from worker.engine.cuda.kernels.convolution import convolve
from worker.engine.cuda.kernels.delta import delta_rule, takes_chunks
from worker.engine.cuda.spans import CHUNK, Spans, plan_spans
from worker.engine.decoder.spec import GatedDelta

# Each span's length, the slot that it reads, and the slots that it writes by its tokens' places.
STEP = [
    (90, 1, {15: 2, 88: 1, 89: 10}),  # A prompt with a snapshot and a draft.
    (1, 3, {0: 3}),
    (3, 4, {0: 4, 1: 5, 2: 6}),  # A token and its draft.
    (2, NO_STATE, {1: 7}),
    (19, 8, {}),
    (17, NO_STATE, {16: 11}),
    (1, 8, {0: 9}),
]
SLOTS, PADDING = 13, 2
STARTS = list(accumulate((length for length, _, _ in STEP), initial=0))
TOKENS = STARTS[-1] + PADDING


def spans(in_chunks=False):
    """As a graph has them."""
    own = spans_of([length for length, _, _ in STEP])
    for span, (_, read, writes) in zip(own, STEP, strict=True):
        span.state_read, span.state_writes = read, writes
    planned = plan_spans(Batch.of(own, 16), StepSize(TOKENS, len(STEP) + 1, True, False), in_chunks=in_chunks)
    assert (planned.chunks[:, 1] > 0).sum() == 6 * in_chunks
    return Spans(*(torch.from_numpy(array).to(DEVICE) for array in planned))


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


@pytest.mark.parametrize(
    ("sizes", "dtype", "has_chunks"),
    [
        ((2, 6, 24, 20), torch.float32, False),
        ((2, 6, 24, 20), torch.float32, True),
        ((1, 2, 128, 128), torch.bfloat16, True),
    ],
)
def test_the_delta_rule_leaves_its_state_after_any_token(sizes, dtype, has_chunks):
    torch.manual_seed(0)
    key_heads, heads, key_dim, value_dim = sizes
    widths = [key_heads * key_dim] * 2 + [heads * value_dim]
    qkv, gates, rates = torch.randn(TOKENS, sum(widths)), 3 * torch.randn(TOKENS, 2 * heads), torch.randn(2, heads)
    rates[0], gates[5] = -rates[0].exp() / 8, 100
    qkv[20:70], gates[20:70, :heads], gates[20:70, heads:] = qkv[20], 5, -9  # Equal keys that hardly decay.
    qkv, gates = qkv.to(dtype), gates.to(dtype)

    def advance(state, token):
        *both, value = qkv[token].float().split(widths)
        query, key = (normalize(one.view(key_heads, -1, 1)).repeat_interleave(heads // key_heads, 0) for one in both)
        b, a = gates[token].float().chunk(2)
        state = state * (rates[0] * softplus(a + rates[1])).exp()[:, None, None]
        state = state + b.sigmoid()[:, None, None] * (value.view(heads, -1, 1) - state @ key) @ key.mT
        return state, state @ query * key_dim**-0.5

    spec, given = GatedDelta(*sizes, *[None] * 6), [one.to(DEVICE) for one in (qkv, gates, rates)]
    planned, tolerance = (
        spans(has_chunks and takes_chunks(torch.device(DEVICE), dtype)),
        1e-4 if dtype == torch.float32 else 0.04,
    )
    check(lambda states: delta_rule(spec, *given, states, planned), advance, (heads, value_dim, key_dim), tolerance)


@pytest.mark.parametrize(("spread", "strength", "size"), [(0, 3, 1), (0.1, 9, 1e6), (0.1, 3, 1e-6)])
def test_chunks_in_bfloat16_stay_close_where_keys_repeat_and_nothing_decays(spread, strength, size):
    """Each token then undoes the last, so the sums nearly cancel. The values may be outside float16's range."""
    torch.manual_seed(0)
    length, dim = 3 * CHUNK, 128
    keys, values = torch.randn(dim) + spread * torch.randn(length, dim), torch.randn(dim) + torch.randn(length, dim)
    qkv = torch.cat([keys + torch.randn(length, dim) / 2, keys, size * values], dim=1).bfloat16()
    gates, rates = torch.tensor([[strength, -12]] * length).bfloat16(), torch.tensor([[-1.0], [0.0]])
    [span] = spans_of([length])
    span.state_read, span.state_writes = NO_STATE, {length - 1: 0}

    def run(in_chunks):
        planned = plan_spans(Batch.of([span], 16), None, in_chunks=in_chunks)
        given, state = [one.to(DEVICE) for one in (qkv, gates, rates)], torch.zeros(1, 1, dim, dim, device=DEVICE)
        spans = Spans(*(torch.from_numpy(array).to(DEVICE) for array in planned))
        return delta_rule(GatedDelta(1, 1, dim, dim, *[None] * 6), *given, state, spans).cpu(), state.cpu()

    (found, state), (expected, expected_state) = run(takes_chunks(torch.device(DEVICE), torch.bfloat16)), run(False)
    assert relative_error(found, expected) < 0.012
    assert relative_error(state, expected_state) < 0.03


@pytest.mark.parametrize("seed", range(20))
def test_a_plan_fits_its_graph_covers_each_token_once_and_ends_a_chunk_wherever_state_is_kept(seed):
    draw = random.Random(seed)
    own = spans_of([draw.choice([1, 5, 17, 64, 200]) for _ in range(draw.randint(1, 20))])
    for span in own:
        share = draw.choice([0.01, 0.05, 1])
        span.state_writes = {place: 0 for place in range(span.end) if draw.random() < share}
    batch = Batch.of(own, 16)
    graph = StepSize(len(batch.ids) + draw.randint(0, 3), len(own), True, False)
    plan, padding = (plan_spans(one, graph, in_chunks=True) for one in (batch, Batch.of([], 16)))
    assert [array.shape for array in plan] == [array.shape for array in padding]
    chunks = [chunk for _, start, end in plan.cut for chunk in plan.chunks[start:end]]
    runs = [*chunks, *zip(plan.starts, plan.counts, strict=True)]
    assert sorted(token for first, count in runs for token in range(first, first + count)) == [*range(len(batch.ids))]
    for first, count in chunks:
        assert 0 < count <= CHUNK
        assert (plan.writes[first : first + count - 1] == NO_STATE).all()
