"""Hybrids, mixtures of experts and Gemma 4 give transformers' tokens and scores on the fused path, whatever befalls a
sequence on the way."""

from typing import NamedTuple

import peft
import pytest
import torch

from bench.harness.checkpoints import write_tiny
from tests.worker.engine.support import (
    GEMMA4,
    HYBRIDS,
    MIXTURES,
    engine_for,
    random_prompts,
    reference_model,
    reference_tokens,
    run,
    tokens_of,
)
from worker.engine.batching.scheduler import Scheduler
from worker.engine.batching.speculation import PromptLookup
from worker.engine.protocol import Request

LENGTH = 24
PROMPTS = random_prompts(70, 1, 17, 32, 5)
MODELS = {name: (name, config) for name, config in (MIXTURES | HYBRIDS).items()}
MODELS |= {f"gemma4-{size}": ("gemma4_text", config) for size, config in GEMMA4.items()}
MODELS["qwen3_moe-normalized"] = ("qwen3_moe", MIXTURES["qwen3_moe"] | {"norm_topk_prob": True})
MODELS["qwen3_5-narrow-heads"] = ("qwen3_5_text", HYBRIDS["qwen3_5_text"] | {"linear_value_head_dim": 16})


class Reply(NamedTuple):
    tokens: list[int]
    logprobs: list[float]

    @classmethod
    @torch.no_grad()
    def of(cls, model, prompt):
        tokens = reference_tokens(model, prompt, LENGTH)
        logits = model(input_ids=torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        return cls(tokens, logits.log_softmax(-1)[range(LENGTH), tokens].tolist())

    def check(self, outputs, start=0):
        assert tokens_of(outputs)[: LENGTH - start] == self.tokens[start:]
        logprobs = [score.logprob for output in outputs for score in output.scores]
        assert logprobs[: LENGTH - start] == pytest.approx(self.logprobs[start:], abs=2e-3)


@pytest.fixture(scope="module", params=MODELS)
def folder(request, tmp_path_factory):
    model_type, config = MODELS[request.param]
    return write_tiny(tmp_path_factory.mktemp(request.param), model_type, **config)


@pytest.fixture(scope="module")
def replies(folder):
    model = reference_model(folder)
    replies = [Reply.of(model, prompt) for prompt in PROMPTS]
    assert len({token for reply in replies for token in reply.tokens}) > 10, "the model must not just repeat itself"
    return replies


def fused(folder, **settings):
    engine = engine_for(folder, **settings)
    assert (engine.info.name, engine.info.fallback) == ("fused", "")
    return engine


def answer(engine, prompts, length=LENGTH, **options):
    return run(
        engine, [Request(number, prompt, logprobs=0, **options) for number, prompt in enumerate(prompts)], length
    )


def test_alone_after_a_prefix_hit_and_after_a_takeover(folder, replies):
    engine, reply = fused(folder, speculate=False), replies[0]
    [first], [again] = answer(engine, PROMPTS[:1]), answer(engine, PROMPTS[:1])
    assert (first[0].cached_tokens, again[0].cached_tokens) == (0, 64)
    reply.check(first)
    reply.check(again)
    [taken_over] = answer(fused(folder), PROMPTS[:1], LENGTH - 9, output=reply.tokens[:9])
    reply.check(taken_over, 9)


def test_in_a_mixed_batch_with_preemption(folder, replies, monkeypatch):
    preempted, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda self, seq: (preempted.append(seq), preempt(self, seq)))
    for reply, outputs in zip(replies, answer(fused(folder, kv_cache_tokens=176, threads=2), PROMPTS), strict=True):
        reply.check(outputs)
    assert any(len(sequence.tokens) > len(sequence.request.prompt) for sequence in preempted)


@pytest.mark.parametrize("right", [0, 2])
def test_after_a_rejected_draft(folder, replies, right, monkeypatch):
    def propose(_, tokens, limit):
        ahead = replies[0].tokens[len(tokens) - len(PROMPTS[0]) :]
        return (ahead[:right] + [token ^ 1 for token in ahead[right:]])[:limit]

    verdicts = []
    monkeypatch.setattr(PromptLookup, "propose", propose)
    monkeypatch.setattr(PromptLookup, "learn", lambda _, drafted, accepted: verdicts.append((drafted, accepted)))
    replies[0].check(*answer(fused(folder), PROMPTS[:1]))
    assert sum(drafted > accepted == right for drafted, accepted in verdicts) > 3


@pytest.mark.parametrize("settings", [{}, {"quantize": "int4"}], ids=str)
def test_in_bfloat16_scores_are_the_same_to_the_bit_however_tokens_are_batched(folder, settings):
    def scores(prompts, **more):
        outputs = answer(fused(folder, dtype="bfloat16", **settings, **more), prompts)[0]
        return [score for output in outputs for score in output.scores][:LENGTH]

    assert scores(PROMPTS[:1], max_step_tokens=1, speculate=False) == scores(PROMPTS, max_step_tokens=29, threads=3)


def test_a_hybrid_that_cannot_be_batched_says_what_stands_in_the_way(tmp_path):
    engine = engine_for(write_tiny(tmp_path, "lfm2", **HYBRIDS["lfm2"]), compile=False)
    assert engine.info.kind == "stock"
    assert "it has conv layers" in engine.info.fallback
    assert "--no-compile" in engine.info.fallback


def test_an_adapter_on_every_linear_layer_stays_on_the_fused_path(folder, replies, tmp_path):
    torch.manual_seed(0)
    model = reference_model(folder)
    linears = [name for name, module in model.model.named_modules() if isinstance(module, torch.nn.Linear)]
    pattern = rf"model\.({'|'.join(linears)})"
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(r=3, lora_alpha=2, target_modules=pattern, init_lora_weights=False)
    )
    adapted.save_pretrained(tmp_path)
    expected = Reply.of(adapted.eval(), PROMPTS[0])
    assert expected.tokens != replies[0].tokens
    requests = [Request(adapter, PROMPTS[0], logprobs=0, adapter=adapter) for adapter in (None, "tuned")]
    plain, tuned = run(fused(folder, adapters={"tuned": tmp_path}), requests, LENGTH)
    replies[0].check(plain)
    expected.check(tuned)
