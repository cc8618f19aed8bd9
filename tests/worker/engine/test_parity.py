"""Every way of running a model gives what transformers' own `generate` gives."""

from functools import cache
from itertools import pairwise

import pytest
import torch
from transformers import AutoTokenizer

from bench.harness.checkpoints import write_tiny
from tests.worker.engine.support import (
    FAMILIES,
    MIXTURES,
    engine_for,
    generate,
    random_prompts,
    reference_model,
    reference_tokens,
    run,
    tokens_of,
)
from worker.engine.batching.scheduler import Scheduler
from worker.engine.protocol import Request, Sampling
from worker.engine.quantized.rounding import format_for, rounded

LENGTH = 24
MIXED = random_prompts(70, 1, 17, 32, 5)
PATHS = {"fused": {}, "fused-avx2": {"simd": "avx2"}, "packed": {"path": "packed"}, "eager": {"compile": False}}


@cache
def expected_of_tiny(model):
    return expected_of(model, MIXED)


def expected_of(model, prompts):
    return [reference_tokens(model, prompt, LENGTH) for prompt in prompts]


def check_parity(engine, prompts, expected, monkeypatch):
    assert len({token for tokens in expected for token in tokens}) > 10, "the model must not just repeat itself"
    assert generate(engine, prompts[:1], LENGTH) == expected[:1], "alone"

    [outputs] = run(engine, [Request("again", prompts[0])], LENGTH)
    assert outputs[0].cached_tokens == (len(prompts[0]) - 1) // 16 * 16 > 0
    assert tokens_of(outputs)[:LENGTH] == expected[0], "after a prefix hit"

    preempted, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda self, seq: (preempted.append(seq), preempt(self, seq)))
    assert generate(engine, prompts, LENGTH) == expected, "in a mixed batch, with preemption"
    assert any(len(sequence.tokens) > len(sequence.request.prompt) for sequence in preempted)


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    folder = write_tiny(tmp_path_factory.mktemp(request.param), request.param, **FAMILIES[request.param])
    return folder, reference_model(folder)


@pytest.mark.parametrize("path", PATHS)
def test_greedy_output_of_each_family_equals_transformers(family, path, monkeypatch):
    folder, model = family
    engine = engine_for(folder, kv_cache_tokens=176, **PATHS[path])
    assert engine.info.name == path.partition("-")[0]
    check_parity(engine, MIXED, expected_of_tiny(model), monkeypatch)


@pytest.mark.parametrize(("name", "ways"), [("smol", ["fused"]), ("gpt2", ["packed", "eager"])])
def test_greedy_output_of_real_models_equals_transformers(name, ways, request, monkeypatch):
    folder = request.getfixturevalue(name)
    texts = [
        "A relay race is won or lost in the twenty metres where the baton changes hands, and so the coach said that",
        "def fibonacci(n):",
        "The capital of France is",
    ]
    prompts = AutoTokenizer.from_pretrained(folder)(texts).input_ids
    expected = expected_of(reference_model(folder), prompts)
    for path in ways:
        engine = engine_for(folder, kv_cache_tokens=64, **PATHS[path])
        assert engine.info.name == path
        check_parity(engine, prompts, expected, monkeypatch)


@pytest.mark.parametrize("path", ["packed", "eager"])
@pytest.mark.parametrize("model_type", MIXTURES)
def test_mixtures_of_experts_and_attention_sinks_equal_transformers(tmp_path, model_type, path, monkeypatch):
    folder = write_tiny(tmp_path, model_type, **MIXTURES[model_type])
    engine = engine_for(folder, kv_cache_tokens=176, **PATHS[path])
    assert (engine.info.kind, engine.info.name) == ("batching", path)
    check_parity(engine, MIXED, expected_of(reference_model(folder), MIXED), monkeypatch)


def test_scaled_rope_equals_transformers(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 512}
    folder, prompts = write_tiny(tmp_path, rope_parameters=rope), random_prompts(600)
    engine = engine_for(folder)
    assert engine.info.name == "fused"
    assert generate(engine, prompts, LENGTH) == [reference_tokens(reference_model(folder), prompts[0], LENGTH)]


@pytest.mark.parametrize("path", ["fused", "eager"])
def test_prompt_scores_equal_a_plain_forward_pass_though_the_prompt_is_cached_and_split(tiny, path):
    engine, [prompt] = engine_for(tiny, **PATHS[path]), random_prompts(130)
    generate(engine, [prompt], 1)
    [[output]] = run(engine, [Request(0, prompt, logprobs=3, score_prompt=True)], 1)
    expected = reference_model(tiny)(torch.tensor([prompt])).logits[0].log_softmax(-1).detach()
    scores = output.prompt_scores + output.scores
    own = expected.gather(1, torch.tensor(prompt[1:] + output.tokens)[:, None]).flatten()
    assert [score.logprob for score in scores] == pytest.approx(own.tolist(), abs=1e-3)
    assert [[token for token, _ in score.top] for score in scores] == expected.topk(3).indices.tolist()


def test_threads_share_the_work_of_the_packed_path_without_changing_it(tiny):
    prompts = random_prompts(70, 1, 17)
    alone, shared = (generate(engine_for(tiny, path="packed", threads=count), prompts, 6) for count in (1, 3))
    assert shared == alone


def test_repetition_penalty_equals_transformers(tiny):
    [prompt] = random_prompts(60)
    sampling = Sampling(temperature=0, repetition_penalty=1.7)
    expected = reference_tokens(reference_model(tiny), prompt, LENGTH, repetition_penalty=1.7)
    engine = engine_for(tiny)
    assert generate(engine, [prompt], LENGTH, sampling=sampling) == [expected] != generate(engine, [prompt], LENGTH)


@torch.no_grad()
def scores_of(model, prompts):
    ids = torch.tensor(prompts)
    return model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]


@pytest.mark.parametrize("simd", ["auto", "avx2"])
@pytest.mark.parametrize(
    "numerics", [{"dtype": "bfloat16"}, {"dtype": "bfloat16", "quantize": "int8"}, {"quantize": "int8"}]
)
def test_narrow_types_stay_close_to_float32(family, simd, numerics):
    """int8 rounds twice, the weights and then the activations, and each rounding is judged alone."""
    folder, model = family
    engine, prompts = engine_for(folder, simd=simd, **numerics), random_prompts(*[75] * 6)
    assert engine.info.name == "fused"
    stages = [scores_of(model, prompts)]
    if quantize := numerics.get("quantize"):
        twin = reference_model(folder)
        for weight in (weight for weight in twin.parameters() if weight.ndim == 2):
            weight.data = rounded(weight.data, format_for(quantize, weight.shape[1])).floats()
        stages.append(scores_of(twin, prompts))
    outputs = run(engine, [Request(*one, logprobs=0, score_prompt=True) for one in enumerate(prompts)], 1)
    stages.append(torch.tensor([[score.logprob for score in output.prompt_scores] for [output] in outputs]))
    for expected, found in pairwise(stages):
        assert (found - expected).abs().mean() < 0.06 * expected.std()


@pytest.mark.parametrize("settings", [{}, {"simd": "avx2"}, {"quantize": "int8"}, {"quantize": "int4"}])
def test_in_bfloat16_scores_are_the_same_to_the_bit_however_tokens_are_batched_and_threads_share_them(family, settings):
    prompts = random_prompts(70, 1, 17, 32, 5)

    def scores(batch, **more):
        engine = engine_for(family[0], dtype="bfloat16", **settings, **more)
        requests = [Request(number, prompt, logprobs=2) for number, prompt in enumerate(batch)]
        return [score for output in run(engine, requests, LENGTH)[0] for score in output.scores][:LENGTH]

    assert scores(prompts[:1], max_step_tokens=1, speculate=False) == scores(prompts, max_step_tokens=29, threads=3)


@pytest.mark.parametrize(
    "sampling", [Sampling(temperature=0), Sampling(temperature=0.5, frequency_penalty=0.05, repetition_penalty=1.05)]
)
def test_speculation_saves_steps_and_changes_nothing(smol, sampling):
    text = "The harbour froze in November, and the boats stayed where they were until the thaw came in April."
    prompt = AutoTokenizer.from_pretrained(smol)(f"{text}\n{text}\n{text}\nThe harbour").input_ids
    [plain], [speculative] = (
        run(engine_for(smol, dtype="bfloat16", speculate=speculate), [Request(0, prompt, sampling=sampling)], 48)
        for speculate in (False, True)
    )
    assert tokens_of(speculative)[:48] == tokens_of(plain)
    assert len(speculative) < len(plain) * 0.75


def test_eager_attention_in_pieces_equals_transformers(tiny, monkeypatch):
    monkeypatch.setattr("worker.engine.batching.attention._MAX_SCORES", 500)
    [prompt] = random_prompts(90)
    assert generate(engine_for(tiny, compile=False), [prompt], 8) == [
        reference_tokens(reference_model(tiny), prompt, 8)
    ]


def test_large_logits_are_not_rounded_to_bfloat16(gpt2):
    [[output]] = run(engine_for(gpt2, dtype="bfloat16"), [Request(0, [464, 3139, 286, 4881, 318], logprobs=20)], 1)
    assert len({logprob for _, logprob in output.scores[0].top}) == 20
