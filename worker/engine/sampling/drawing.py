"""Adjusts each row of logits and draws a token from it, in torch. The compiled kernels follow the same rules.

Every token gets a weight, exp((logit - largest) / temperature). top_k, then top_p, then min_p raise a floor under the
weights. Each token above it draws an exponential variate from a hash of its id and the row's seed, and the largest
weight / variate wins. That is an exact sample, which depends on nothing but the seed, and which a rounding error in the
logits changes only when two tokens all but tie.
"""

import hashlib
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from worker.engine.batching.transfer import upload
from worker.engine.protocol import Sampling
from worker.engine.sampling.penalties import NONE, Adjustment

NO_TOKEN = -1
_COLDEST = 1e-5
_LOW_32 = 0xFFFFFFFF


class Draw(NamedTuple):
    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    seed: tuple[int, int] = (0, 0)

    @classmethod
    def of(cls, sampling: Sampling, seed: tuple[int, int], token_number: int) -> "Draw":
        if sampling.temperature < _COLDEST or sampling.top_p < _COLDEST or sampling.top_k == 1:
            return GREEDY
        digest = hashlib.blake2b(repr((seed, token_number)).encode(), digest_size=8).digest()
        top_k = min(max(sampling.top_k, 0), 2**30)
        return cls(sampling.temperature, sampling.top_p, sampling.min_p, top_k, struct.unpack("<II", digest))


GREEDY = Draw()
# The kernels read a table of draws.
DRAW = np.dtype(list(zip(Draw._fields, ["f4", "f4", "f4", "i4", "(2,)u4"], strict=True)))


def adjust(
    logits: torch.Tensor, adjustments: Sequence[Adjustment], counts: torch.Tensor, masks: NDArray[np.int32]
) -> None:
    """Apply penalties, and rule out each token whose bit in the row's mask is 0."""
    for rule in adjustments:
        row = logits[rule.row]
        if rule.counts != NONE:
            uses = counts[rule.counts] >> 1
            repeated = torch.where(row > 0, row / rule.repetition, row * rule.repetition)
            row[:] = repeated.where(counts[rule.counts] > 0, row) - (rule.frequency * uses + rule.presence * (uses > 0))
        if rule.mask != NONE:
            allowed = np.unpackbits(masks[rule.mask].view(np.uint8), count=len(row), bitorder="little")
            row.masked_fill_(upload(allowed == 0, row.device), -torch.inf)


def draw(logits: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
    """One token for each row, on the logits' device; NO_TOKEN where the row has a NaN or no finite largest value."""
    largest, tokens = logits.max(dim=-1)
    if sampled := [row for row, rule in enumerate(draws) if rule.temperature]:
        rows = torch.tensor(sampled).to(logits.device, non_blocking=True)
        tokens[rows] = _sample(logits[rows] - largest[rows, None], [draws[row] for row in sampled])
    return tokens.where(largest.isfinite(), NO_TOKEN)


def _sample(logits: torch.Tensor, draws: list[Draw]) -> torch.Tensor:
    device, vocabulary = logits.device, logits.shape[1]
    floats = torch.tensor([(rule.temperature, rule.top_p, rule.min_p) for rule in draws])
    ints = torch.tensor([(min(rule.top_k or vocabulary, vocabulary), *rule.seed) for rule in draws])
    temperature, top_p, floor = floats.to(device, non_blocking=True).T[..., None]
    top_k, first_seed, second_seed = ints.to(device, non_blocking=True).T[..., None]

    weights = (logits / temperature).exp()
    if any(rule.top_k or rule.top_p < 1 for rule in draws):
        ranked = weights.sort(dim=-1, descending=True).values
        top_k_floor = ranked.gather(1, top_k - 1)
        mass = ranked.where(ranked >= top_k_floor, 0).cumsum(dim=-1)
        top_p_floor = ranked.gather(1, (mass < top_p * mass[:, -1:]).sum(dim=-1, keepdim=True))
        floor = floor.maximum(top_k_floor).maximum(top_p_floor.where(top_p < 1, 0))

    noise = _scramble(_scramble(torch.arange(vocabulary, device=device) ^ first_seed) ^ second_seed)
    uniform = ((noise >> 9).float() + 0.5) * 2.0**-23
    return torch.where(weights >= floor, weights / -uniform.log(), 0).argmax(dim=-1)


def _scramble(x: torch.Tensor) -> torch.Tensor:
    """A 32-bit hash. The multipliers are below 2**31, so the products fit torch's signed 64 bits."""
    x = (x ^ (x >> 16)) * 0x7FEB352D & _LOW_32
    x = (x ^ (x >> 15)) * 0x31848BAB & _LOW_32
    return x ^ (x >> 16)
