import math
from collections import Counter

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests.worker.engine.support import engine_for, generate, random_prompts, reference_model, run, tokens_of
from worker.engine.cpu.library import Kernels
from worker.engine.options import EngineOptions
from worker.engine.protocol import Request, Sampling
from worker.engine.sampling import drawing
from worker.engine.sampling.drawing import NO_TOKEN, Draw

SAMPLINGS = [
    Sampling(),
    Sampling(temperature=0.7, top_k=5),
    Sampling(temperature=1.5, top_p=0.6),
    Sampling(min_p=0.2),
    Sampling(temperature=1.3, top_k=12, top_p=0.8, min_p=0.05),
    Sampling(top_k=10**9),
]


@pytest.fixture(scope="module", params=["torch", "auto", "avx2"])
def draw(request):
    return drawing.draw if request.param == "torch" else Kernels(torch.float32, EngineOptions(simd=request.param)).draw


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_draws_follow_the_distribution_that_transformers_defines(draw, sampling):
    logits, count = torch.randn(1, 37, generator=torch.Generator().manual_seed(1)) * 1.5, 8000
    warped = TemperatureLogitsWarper(sampling.temperature or 1.0)(None, logits)
    warped = TopKLogitsWarper(sampling.top_k or 37)(None, warped)
    warped = TopPLogitsWarper(sampling.top_p or 1.0)(None, warped)
    expected = MinPLogitsWarper(sampling.min_p or 0.0)(None, warped).softmax(-1)[0].tolist()
    drawn = Counter(draw(logits.repeat(count, 1), [Draw.of(sampling, (7, 0), i) for i in range(count)]).tolist())
    for token, share in enumerate(expected):
        assert abs(drawn[token] - share * count) <= 4.5 * math.sqrt(count * share * (1 - share))


def test_a_seed_draws_the_same_token_in_torch_and_in_the_kernels(draw):
    logits = torch.randn(120, 5003, generator=torch.Generator().manual_seed(2)) * 3
    rules = [*SAMPLINGS, Sampling(temperature=0)]
    draws = [Draw.of(rules[row % len(rules)], (3, row), row) for row in range(len(logits))]
    alone = [drawing.draw(logits[row : row + 1], draws[row : row + 1]).item() for row in range(len(logits))]
    assert draw(logits, draws).tolist() == alone


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_logits_that_are_not_finite_give_no_token(draw, bad):
    logits = torch.zeros(3, 50)
    logits[:2, 9], logits[2, 4] = bad, 1
    assert draw(logits, [Draw(), Draw(temperature=1, top_p=0.5), Draw()]).tolist() == [NO_TOKEN, NO_TOKEN, 4]


def test_a_sampled_reply_goes_on_the_same_from_any_point(tiny):
    engine, [prompt] = engine_for(tiny), random_prompts(20)
    options = {"sampling": Sampling(frequency_penalty=0.5, presence_penalty=0.3), "seed": (5, 1)}
    [whole] = generate(engine, [prompt], 30, **options)
    for cut in (1, 12, 29):
        [rest] = run(engine, [Request(0, prompt, whole[:cut], **options)], 30 - cut)
        assert tokens_of(rest)[: 30 - cut] == whole[cut:]


def test_frequency_grows_with_each_use_and_presence_does_not(tiny):
    engine, [prompt] = engine_for(tiny), random_prompts(20)

    def uses(**penalty):
        sampling = Sampling(temperature=0, logit_bias={7: 30}, **penalty)
        return generate(engine, [prompt], 40, sampling=sampling)[0].count(7)

    assert uses(presence_penalty=2) == 40
    assert 10 < uses(frequency_penalty=2) < 20


@pytest.mark.parametrize("window", [0, 1, 5, 24])
def test_penalties_count_only_the_last_tokens_when_given_a_window(tiny, window):
    sampling = Sampling(temperature=0, repetition_penalty=1.3, presence_penalty=-3, repetition_window=window)
    engine, model = engine_for(tiny), reference_model(tiny)

    def expected(prompt):
        tokens = list(prompt)
        for _ in range(24):
            ids, start = torch.tensor([tokens]), max(0, len(tokens) - window)
            logits = RepetitionPenaltyLogitsProcessor(1.3)(ids[:, start:], model(ids).logits[:, -1])[0]
            uses = torch.bincount(ids[0, max(start, len(prompt)) :], minlength=len(logits))
            tokens.append(int((logits + 3 * (uses > 0)).argmax()))
        return tokens[len(prompt) :]

    prompts = [[*prompt, *expected(prompt)[:6], *prompt] for prompt in random_prompts(4, 9)]
    assert generate(engine, prompts, 24, sampling=sampling) == list(map(expected, prompts))


@pytest.mark.parametrize("path", ["fused", "eager"])
def test_running_counts_equal_a_count_of_the_whole_history_through_rejected_drafts_and_reused_rows(tiny, path):
    sampling = Sampling(temperature=0, repetition_penalty=1.05, frequency_penalty=0.3, presence_penalty=-1.5)
    engine, model = engine_for(tiny, path=path), reference_model(tiny)

    def expected(prompt):
        tokens = list(prompt)
        for _ in range(30):
            logits = RepetitionPenaltyLogitsProcessor(1.05)(ids := torch.tensor([tokens]), model(ids).logits[:, -1])[0]
            uses = torch.bincount(ids[0, len(prompt) :], minlength=len(logits))
            tokens.append(int((logits - 0.3 * uses + 1.5 * (uses > 0)).argmax()))
        return tokens[len(prompt) :]

    for seed in (0, 1):
        prompts = [[*prompt, *expected(prompt)[:6], *prompt] for prompt in random_prompts(4, 9, seed=seed)]
        assert generate(engine, prompts, 30, sampling=sampling) == list(map(expected, prompts))
