"""Rounds floating-point weights to the formats of --quantize."""

from functools import reduce

import torch
from torch.linalg import vecdot
from torch.nn.functional import pad

from worker.engine.quantized.blocks import SLICE, Blocks, Format, LazyMatrix

_TINY = 1e-30
# How much wider than the codes' range a block's may be.
_SPARE_STEPS = (-0.6, 0, 0.6)


def format_for(quantize: str, depth: int, *, is_sensitive: bool = False) -> Format:
    """int4 gives a sensitive matrix 6 bits."""
    if quantize == "int8":
        # Activations share their scales by the same groups, and larger ones cost over 1% in perplexity.
        return Format(8, zero=128)
    group = next((size for size in (256, 192, 128) if depth % size == 0), 64)
    return Format(6, group, SLICE, zero=32) if is_sensitive else Format(4, group, SLICE, has_offsets=True)


def rounded(weight: torch.Tensor | LazyMatrix, form: Format) -> LazyMatrix:
    """`weight` is [rows, depth]. Nothing is rounded until it is read."""
    source = weight if isinstance(weight, LazyMatrix) else LazyMatrix.of_floats(weight)
    rows, depth = source.shape

    def read(wanted: slice) -> Blocks:
        values = pad(source.floats(wanted), (0, -depth % form.group)).contiguous()
        blocks = values.view(len(values), -1, form.group // (form.block or form.group), form.block or form.group)
        return _with_offsets(blocks, form) if form.has_offsets else _around_zero(blocks, form)

    return LazyMatrix(form, (rows, depth), read)


def _around_zero(weights: torch.Tensor, form: Format) -> Blocks:
    """There is one more code below zero than above it, so a scale's sign gives that side to the largest weight."""
    low, high = weights.amin(dim=-1), weights.amax(dim=-1)
    steps = torch.where(-low > high, low, high) / -form.zero
    scales, multipliers, steps = _stored(steps, form)
    codes = _codes(weights, steps, steps * -form.zero, form)
    return Blocks(codes.to(torch.uint8).flatten(1), scales, multipliers=multipliers)


def _with_offsets(weights: torch.Tensor, form: Format) -> Blocks:
    """Tries a few spans for each block, fits a line through each one's codes by least squares, and keeps the best.
    Large weights count for more in the fit, since a model misses them most."""
    low, high = weights.amin(dim=-1), weights.amax(dim=-1)
    shares = weights.square()
    shares += shares.mean(dim=-1, keepdim=True) + _TINY
    shares /= shares.sum(dim=-1, keepdim=True)
    mean = vecdot(shares, weights)
    deviations = weights - mean[..., None]
    fits = []
    for spare in _SPARE_STEPS:
        steps = (high - low) / (2**form.bits - 1 + spare)
        codes = _codes(weights, steps, low + spare / 2 * steps, form)
        weighted = shares * codes
        mean_code, covariance = weighted.sum(dim=-1), vecdot(weighted, deviations)
        slope = covariance / (vecdot(weighted, codes) - mean_code.square()).clamp(min=_TINY)
        fits.append(torch.stack([slope * covariance, slope, mean_code]))
    best = reduce(lambda one, other: torch.where(other[0] > one[0], other, one), fits)
    scales, multipliers, steps = _stored(best[1], form)
    offsets, offset_multipliers, starts = _stored(mean - steps * best[2], form)
    codes = _codes(weights, steps, starts, form)
    return Blocks(codes.to(torch.uint8).flatten(1), scales, offsets, multipliers, offset_multipliers)


def _codes(weights: torch.Tensor, steps: torch.Tensor, starts: torch.Tensor, form: Format) -> torch.Tensor:
    inverse = torch.where(steps.abs() > _TINY, 1 / steps, 0)
    return (weights - starts[..., None]).mul_(inverse[..., None]).round_().clamp_(0, 2**form.bits - 1)


def _stored(values: torch.Tensor, form: Format) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]:
    """For a value of each block: its group's float, its own multiplier, and what the two come to."""
    if not form.block:
        scales = values[..., 0].to(form.scale_type)
        return scales, None, scales.float()[..., None]
    # Rounded up, by float16's smallest step if need be, so that no multiplier is clipped.
    scales = (values.abs().amax(dim=-1) / 126.9 + 2**-24).to(form.scale_type)
    multipliers = (values / scales[..., None]).round()
    return scales, multipliers.to(torch.int8).flatten(1), multipliers * scales[..., None]
