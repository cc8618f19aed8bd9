"""The sampler's kernels. sampling/drawing.py has the same rules in torch, and explains them.

A row is cut into blocks, so that even one row keeps many multiprocessors busy. Each block leaves its best value and
token, and a later kernel compares the blocks. Nothing is sorted: top_k and top_p search for their floor.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from worker.engine.batching.transfer import Parcel, upload
from worker.engine.cuda.kernels.launch import IS_INTERPRETED, await_inputs, check, jit, launch
from worker.engine.sampling.drawing import DRAW, GREEDY, NO_TOKEN, Draw
from worker.engine.sampling.penalties import ADJUSTMENT, Adjustment

_BLOCK = 2**16 if IS_INTERPRETED else 4096
_NO_TOKEN = tl.constexpr(NO_TOKEN)
# Both tables have rows of six 32-bit fields.
_FIELDS = tl.constexpr(6)


@jit
def _float_at(address: tl.tensor) -> tl.tensor:
    return tl.load(address).to(tl.float32, bitcast=True)


@jit
def _adjust(
    logits: tl.tensor,
    rules: tl.tensor,
    counts: tl.tensor,
    masks: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    rule, tokens = rules + tl.program_id(0) * _FIELDS, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row, counted, mask = tl.load(rule).to(tl.int64), tl.load(rule + 1).to(tl.int64), tl.load(rule + 2)
    x = tl.load(logits + row * SIZE + tokens, tokens < SIZE)
    if counted >= 0:
        count, repetition = tl.load(counts + counted * SIZE + tokens, tokens < SIZE), _float_at(rule + 3)
        x = tl.where(count > 0, tl.where(x > 0, tl.div_rn(x, repetition), x * repetition), x)
        x -= tl.where(count > 1, _float_at(rule + 4) * (count >> 1) + _float_at(rule + 5), 0.0)
    if mask >= 0:
        words = tl.load(masks + mask * ((SIZE + 31) // 32) + tokens // 32, tokens < SIZE)
        x = tl.where((words >> (tokens % 32)) & 1 != 0, x, -float("inf"))
    tl.store(logits + row * SIZE + tokens, x, tokens < SIZE)


def adjust(
    logits: torch.Tensor, adjustments: Sequence[Adjustment], counts: torch.Tensor, masks: NDArray[np.int32]
) -> None:
    size, block = _sizes(logits)
    parcel = Parcel([np.fromiter(adjustments, ADJUSTMENT).view(np.int32), masks], logits.device)
    buffer = parcel.send()
    # An empty tensor has no address, and the kernel reads neither unless a rule names a row of it.
    rules, bits, counts = (tensor if tensor.numel() else buffer for tensor in (*parcel.views(buffer), counts))
    grid = (len(adjustments), triton.cdiv(size, block))
    launch(_adjust, grid, logits, rules, counts, bits, SIZE=size, BLOCK=block, num_warps=8)


@jit
def _keep_best(values: tl.tensor, tokens: tl.tensor, bests: tl.tensor, winners: tl.tensor) -> None:
    best, block = tl.max(values, 0), tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    tl.store(bests + block, best)
    tl.store(winners + block, tl.min(tl.where(values == best, tokens, 2**30), 0))


@jit
def _find_peaks(
    logits: tl.tensor,
    peaks: tl.tensor,
    winners: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + tl.program_id(0).to(tl.int64) * SIZE + tokens, tokens < SIZE, other=-float("inf"))
    _keep_best(tl.where(x == x, x, float("inf")), tokens, peaks, winners)  # A maximum would pass over a NaN.


@jit
def _of_each_block(values: tl.tensor, NUM_BLOCKS: tl.constexpr, PADDED: tl.constexpr) -> tl.tensor:
    """This program's row, with the last block standing in for the padding."""
    return tl.load(values + tl.program_id(0) * NUM_BLOCKS + tl.minimum(tl.arange(0, PADDED), NUM_BLOCKS - 1))


@jit
def _weigh(
    logits: tl.tensor,
    rules: tl.tensor,
    peaks: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    NUM_BLOCKS: tl.constexpr,
    PADDED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    temperature = _float_at(rules + tl.program_id(0) * _FIELDS)
    if temperature > 0:
        tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        places = logits + tl.program_id(0).to(tl.int64) * SIZE + tokens
        x = tl.load(places, tokens < SIZE) - tl.max(_of_each_block(peaks, NUM_BLOCKS, PADDED), 0)
        tl.store(places, tl.exp(tl.div_rn(x, temperature)), tokens < SIZE)


@jit
def _measure_from(
    weights: tl.tensor,
    floors: tl.tuple,
    IS_MASS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """For each of three floors, given as bits, the number or the sum of the weights that reach it."""
    first = tl.full([BLOCK], 0, tl.float32)
    second, third = first, first
    for start in tl.range(0, SIZE, BLOCK, num_stages=3):
        tokens = start + tl.arange(0, BLOCK)
        weight = tl.load(weights + tokens, tokens < SIZE, other=-0.0)  # As bits, it is below every floor.
        bits, measure = weight.to(tl.int32, bitcast=True), weight if IS_MASS else 1.0
        first += tl.where(bits >= floors[0], measure, 0.0)
        second += tl.where(bits >= floors[1], measure, 0.0)
        third += tl.where(bits >= floors[2], measure, 0.0)
    return tl.sum(first, 0), tl.sum(second, 0), tl.sum(third, 0)


@jit
def _highest_floor(
    weights: tl.tensor,
    low: tl.tensor,
    at_low: tl.tensor,
    target: tl.tensor,
    IS_MASS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """A floor that keeps as few weights as still measure `target`. Positive floats are ordered as their bits are, so
    each pass quarters a range of bits, until no more than one weight is left in it."""
    high, at_high, is_open = low * 0 + 0x3F800001, at_low * 0, low >= 0  # The largest weight is 1.
    while is_open:
        quarter = (high - low + 3) // 4
        floors = (low + quarter, low + 2 * quarter, low + 3 * quarter)
        measures = _measure_from(weights, floors, IS_MASS, SIZE, BLOCK)
        for index in tl.static_range(3):
            if measures[index] >= target:
                low, at_low = floors[index], measures[index]
            elif floors[index] < high:
                high, at_high = floors[index], measures[index]
        least = low.to(tl.float32, bitcast=True) if IS_MASS else 1.0
        is_open = (high - low > 1) & (at_low - at_high > 1.5 * least)
    return low


@jit
def _raise_floors(
    weights: tl.tensor, rules: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr
) -> None:
    """Raises each rule's min_p to what its top_k and top_p allow."""
    await_inputs(EARLY)
    rule, row = rules + tl.program_id(0) * _FIELDS, weights + tl.program_id(0).to(tl.int64) * SIZE
    top_p, top_k = _float_at(rule + 1), tl.load(rule + 3)
    floor = top_k * 0
    if (top_k > 0) & (top_k < SIZE):
        floor = _highest_floor(row, floor, top_p * 0 + SIZE, top_k.to(tl.float32), False, SIZE, BLOCK)
    if top_p < 1:
        mass = _measure_from(row, (floor, floor, floor), True, SIZE, BLOCK)[0]
        floor = _highest_floor(row, floor, mass, top_p * mass, True, SIZE, BLOCK)
    tl.store(rule + 2, tl.maximum(floor, tl.load(rule + 2)))


@jit
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x31848BAB
    return x ^ (x >> 16)


@jit
def _race(
    weights: tl.tensor,
    rules: tl.tensor,
    bests: tl.tensor,
    winners: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    rule = rules + tl.program_id(0) * _FIELDS
    if _float_at(rule) > 0:
        tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        weight = tl.load(weights + tl.program_id(0).to(tl.int64) * SIZE + tokens, tokens < SIZE, other=0.0)
        noise = _scramble((tokens ^ tl.load(rule + 4)).to(tl.uint32, bitcast=True))
        noise = _scramble(noise ^ tl.load(rule + 5).to(tl.uint32, bitcast=True))
        uniform = ((noise >> 9).to(tl.float32) + 0.5) * 2.0**-23
        scores = tl.where(weight >= _float_at(rule + 2), tl.div_rn(weight, -tl.log(uniform)), 0.0)
        _keep_best(scores, tokens, bests, winners)


@jit
def _choose(
    tokens: tl.tensor,
    rules: tl.tensor,
    peaks: tl.tensor,
    bests: tl.tensor,
    winners: tl.tensor,
    NUM_BLOCKS: tl.constexpr,
    PADDED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    values = _of_each_block(peaks, NUM_BLOCKS, PADDED)
    is_finite = tl.abs(tl.max(values, 0)) < float("inf")
    if rules is not None:  # noqa: SIM102 (The first is decided when the kernel is compiled.)
        if _float_at(rules + tl.program_id(0) * _FIELDS) > 0:
            values = _of_each_block(bests, NUM_BLOCKS, PADDED)
    token = tl.min(tl.where(values == tl.max(values, 0), _of_each_block(winners, NUM_BLOCKS, PADDED), 2**30), 0)
    tl.store(tokens + tl.program_id(0), tl.where(is_finite, token, _NO_TOKEN))


def draw(logits: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
    """Overwrites the rows that have a temperature."""
    size, block = _sizes(logits)
    rows, num_blocks = grid = (len(draws), triton.cdiv(size, block))
    sizes = {"SIZE": size, "BLOCK": block}
    blocks = {"NUM_BLOCKS": num_blocks, "PADDED": triton.next_power_of_2(num_blocks)}
    peaks, winners = logits.new_empty(grid), logits.new_empty(grid, dtype=torch.int32)
    rules = bests = None
    if sampled := [rule for rule in draws if rule is not GREEDY]:
        rules, bests = upload(np.array(draws, DRAW).view(np.int32), logits.device), torch.empty_like(peaks)
    launch(_find_peaks, grid, logits, peaks, winners, **sizes, num_warps=8)
    if sampled:
        launch(_weigh, grid, logits, rules, peaks, **sizes, **blocks, num_warps=8)
        if any(rule.top_k or rule.top_p < 1 for rule in sampled):
            launch(_raise_floors, (rows,), logits, rules, **sizes, num_warps=8)
        launch(_race, grid, logits, rules, bests, winners, **sizes, num_warps=16)
    tokens = logits.new_empty(rows, dtype=torch.int64)
    launch(_choose, (rows,), tokens, rules, peaks, bests, winners, **blocks, num_warps=1)
    return tokens


@jit
def _take_drawn(
    ids: tl.tensor, rows: tl.tensor, drawn: tl.tensor, count: int, BLOCK: tl.constexpr, EARLY: tl.constexpr
) -> None:
    await_inputs(EARLY)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows + at, at < count, other=-1)
    tl.store(ids + at, tl.maximum(tl.load(drawn + row, row >= 0), 0), row >= 0)


def take_drawn(ids: torch.Tensor, rows: torch.Tensor, drawn: torch.Tensor) -> None:
    """Where `rows` is not -1, the id becomes that row of `drawn`. NO_TOKEN becomes 0, and fails on the host."""
    check(rows, len(ids), dtype=torch.int32)
    launch(_take_drawn, (triton.cdiv(len(ids), 256),), ids, rows, drawn, len(ids), BLOCK=256)


def _sizes(logits: torch.Tensor) -> tuple[int, int]:
    check(logits, *logits.shape, dtype=torch.float32)
    return logits.shape[1], min(_BLOCK, triton.next_power_of_2(logits.shape[1]))
