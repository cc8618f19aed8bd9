"""Hybrids, mixtures of experts and Gemma 4 give transformers' tokens and scores on the triton path."""

import pytest
import torch

from bench.harness.checkpoints import write_tiny
from tests.worker.engine.cuda.support import DEVICE, engine_for, replayed_graphs, write_adapter
from tests.worker.engine.quantized.support import rounded_twin
from tests.worker.engine.support import (
    GEMMA4,
    HYBRIDS,
    MIXTURES,
    random_prompts,
    reference_model,
    reference_tokens,
    run,
    tokens_of,
)
from worker.engine.batching import sizing
from worker.engine.batching.scheduler import Scheduler
from worker.engine.batching.speculation import PromptLookup
from worker.engine.protocol import Request
from worker.engine.quantized.layout import Packed

LENGTH = 4
PROMPTS = random_prompts(47, 1, 14)
MODELS = {name: (name, config) for name, config in (MIXTURES | HYBRIDS).items()}
MODELS |= {f"gemma4-{size}": ("gemma4_text", config) for size, config in GEMMA4.items()}
# Mixtures keep nothing between steps that a dense model does not, and the interpreter is slow.
WITH_OWN_CACHE = ["qwen3_5_text", "lfm2", "gemma4-small"]
THOROUGH = list(MODELS) if DEVICE == "cuda" else WITH_OWN_CACHE


@pytest.fixture
def replayed(monkeypatch):
    return replayed_graphs(monkeypatch)


def written(folder, name, **changes):
    return write_tiny(folder, MODELS[name][0], **MODELS[name][1] | changes)


@torch.no_grad()
def check(engine, models, requests, length=LENGTH):
    """`models` has transformers' own for each adapter."""
    replies = run(engine, requests, length)
    for request, outputs in zip(requests, replies, strict=True):
        model, given = models[request.adapter], request.prompt + request.output
        tokens = reference_tokens(model, given, length)
        logits = model(torch.tensor([given + tokens])).logits[0, len(given) - 1 : -1]
        expected = logits.log_softmax(-1)[range(length), tokens].tolist()
        assert tokens_of(outputs)[:length] == tokens
        assert [score.logprob for one in outputs for score in one.scores][:length] == pytest.approx(expected, abs=2e-3)
    return replies


def requests_for(prompts, **options):
    return [Request(number, prompt, logprobs=0, **options) for number, prompt in enumerate(prompts)]


@pytest.mark.parametrize("name", THOROUGH)
def test_graphs_hold_through_a_rejected_draft_a_prefix_hit_a_preemption_and_a_takeover(
    tmp_path, name, replayed, monkeypatch
):
    models = {None: reference_model(written(tmp_path, name))}
    engine, reply = engine_for(tmp_path, kv_cache_tokens=80), reference_tokens(models[None], PROMPTS[0], 2 * LENGTH)
    replayed.clear()

    def half_right(_, tokens, limit):
        right, wrong = reply[len(tokens) - len(PROMPTS[0]) :][:2]
        return [right, wrong ^ 1][:limit]

    verdicts = []
    with monkeypatch.context() as patch:
        patch.setattr(PromptLookup, "propose", half_right)
        patch.setattr(PromptLookup, "learn", lambda _, *verdict: verdicts.append(verdict))
        check(engine, models, requests_for(PROMPTS[:1]))
    assert (2, 1) in verdicts

    preempted, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda self, seq: (preempted.append(seq), preempt(self, seq)))
    assert check(engine, models, requests_for(PROMPTS))[0][0].cached_tokens == 32
    assert any(len(sequence.tokens) > len(sequence.request.prompt) for sequence in preempted)

    check(
        engine, models, requests_for(PROMPTS[2:], output=reference_tokens(models[None], PROMPTS[2], 3), salt="new"), 1
    )
    assert replayed
    assert None not in replayed


@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("qwen3_5_text", "qwen3_moe")])
def test_a_mixed_batch_with_an_adapter_on_every_linear_layer(tmp_path, name):
    base = written(tmp_path / "base", name)
    models = {None: reference_model(base), "tuned": write_adapter(tmp_path / "tuned", base, "", 3)}
    requests = [Request(adapter, PROMPTS[2], logprobs=0, adapter=adapter) for adapter in models]
    plain, tuned = check(engine_for(base, adapters={"tuned": tmp_path / "tuned"}), models, requests, 2)
    assert plain[0].scores != tuned[0].scores


@pytest.mark.parametrize("name", ["qwen3_moe", *(["gpt_oss", "qwen3_5_moe_text"] if DEVICE == "cuda" else [])])
def test_quantised_experts_stay_packed_inside_the_graphs(tmp_path, name, replayed, monkeypatch):
    twin = rounded_twin(written(tmp_path, name, **{} if name in HYBRIDS else {"num_hidden_layers": 1}), "int4")
    monkeypatch.setattr(Packed, "floats", lambda _: pytest.fail("a weight was widened"))
    engine = engine_for(tmp_path, quantize="int4", max_step_tokens=16)
    replayed.clear()
    check(engine, {None: twin}, requests_for(PROMPTS[1:]), 2)
    assert replayed
    assert None not in replayed


@pytest.mark.parametrize("path", ["triton", "triton-attention"])
def test_sliding_layers_run_on_fewer_pages_than_a_sequence_has(tmp_path, path, replayed, monkeypatch):
    monkeypatch.setattr(sizing, "_window_pages", lambda *_: (7, 7))
    sizes = {"num_key_value_heads": 1, "sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
    model = reference_model(write_tiny(tmp_path, "qwen2", use_sliding_window=True, **sizes))
    engine = engine_for(tmp_path, path=path)
    replayed.clear()
    check(engine, {None: model}, requests_for(random_prompts(140)), 2)
    windowed, full = (len(keys) for keys, _ in engine._model._attention._caches)
    assert windowed < full
    assert None not in replayed
