"""The sampler's kernels give what drawing.py gives, so a seed holds when a reply moves between a GPU and a CPU."""

import math

import numpy as np
import pytest
import torch

from tests.worker.engine.cuda.hazards import as_strict_as_a_gpu  # noqa: F401
from tests.worker.engine.cuda.support import DEVICE
from worker.engine.cuda.kernels import sampling
from worker.engine.protocol import Sampling
from worker.engine.sampling import drawing
from worker.engine.sampling.drawing import GREEDY, NO_TOKEN, Draw
from worker.engine.sampling.penalties import NONE, Adjustment

SAMPLINGS = [
    Sampling(),
    Sampling(temperature=0),
    Sampling(temperature=0.7, top_k=5),
    Sampling(temperature=1.5, top_p=0.6),
    Sampling(min_p=0.2),
    Sampling(temperature=2.3, top_k=12, top_p=0.8, min_p=0.05),
    Sampling(temperature=0.01, top_k=2000),
    Sampling(top_k=10**9, top_p=0.001),
]
VOCABULARY, ROWS = (50257, 400) if DEVICE == "cuda" else (2500, 16)


@pytest.fixture(autouse=True)
def _several_blocks(monkeypatch):
    monkeypatch.setattr(sampling, "_BLOCK", sampling._BLOCK if DEVICE == "cuda" else 1024)


def random_logits(rows):
    return torch.randn(rows, VOCABULARY, generator=torch.Generator().manual_seed(2)) * 3


@pytest.mark.parametrize("kind", ["distinct", "tied", "mostly forbidden"])
def test_a_seed_draws_the_same_token_as_on_a_cpu(kind):
    logits = random_logits(ROWS)
    if kind == "tied":
        logits = (logits * 2).round() / 2
    elif kind == "mostly forbidden":
        logits[:, : VOCABULARY - 4] = -math.inf
    draws = [Draw.of(SAMPLINGS[row % len(SAMPLINGS)], (3, row), row) for row in range(ROWS)]
    assert sampling.draw(logits.to(DEVICE, copy=True), draws).tolist() == drawing.draw(logits, draws).tolist()


@pytest.mark.parametrize("rule", [Draw(1.0, top_k=3), Draw(1.0, top_k=700), Draw(2.0, 0.7), Draw(1.0, 0.5, top_k=40)])
def test_the_floor_keeps_exactly_the_tokens_that_sorting_would(rule):
    logits = random_logits(1)
    weights = ((logits - logits.max()) / rule.temperature).exp()
    ranked = weights[0].double().sort(descending=True).values[: rule.top_k or None]
    expected = min(int((ranked.cumsum(0) < rule.top_p * ranked.sum()).sum()) + 1, len(ranked))
    table = torch.from_numpy(np.array([rule], drawing.DRAW).view(np.int32)).to(DEVICE)
    sampling.launch(sampling._raise_floors, (1,), weights.to(DEVICE), table, SIZE=VOCABULARY, BLOCK=sampling._BLOCK)
    assert (weights >= table.view(torch.float32)[2].cpu()).sum() == expected


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_logits_that_are_not_finite_give_no_token(bad):
    logits = torch.zeros(4, VOCABULARY, device=DEVICE)
    logits[:2, 1500], logits[2], logits[3, 4] = bad, -math.inf, 1
    draws = [GREEDY, Draw(1.0, 0.5, top_k=3), Draw(1.0, 0.5), GREEDY]
    assert sampling.draw(logits, draws).tolist() == [NO_TOKEN, NO_TOKEN, NO_TOKEN, 4]


def test_penalties_and_masks_change_only_their_rows_and_as_on_a_cpu():
    logits, generator = random_logits(5), np.random.default_rng(0)
    counts = torch.from_numpy(generator.integers(0, 6, (3, VOCABULARY), np.int32))
    masks = generator.integers(-(2**31), 2**31, (2, -(-VOCABULARY // 32)), np.int32)
    rules = [Adjustment(4, 2, NONE, 1.3, 0, 0), Adjustment(0, NONE, 1, 1, 0, 0), Adjustment(2, 0, 0, 0.8, 0.5, -0.3)]
    adjusted = logits.to(DEVICE, copy=True)
    sampling.adjust(adjusted, rules, counts.to(DEVICE), masks)
    drawing.adjust(logits, rules, counts, masks)
    torch.testing.assert_close(adjusted.cpu(), logits)
