"""Models that the batching engine cannot run still give transformers' answers, with our sampler."""

import json
from functools import wraps

import pytest
import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer

from bench.harness.checkpoints import write_tiny
from bench.harness.workers import Quirks
from shared.jobs import Sampling
from tests.client import Stream, outcome, post, story
from tests.worker.engine.support import (
    HYBRIDS,
    engine_for,
    generate,
    random_prompts,
    reference_model,
    reference_tokens,
    run,
)
from tests.worker.support import job_of, load, run_jobs
from worker.engine import protocol
from worker.engine.stock import decoding
from worker.loading.checkpoint import locate

LINEAR = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
FAMILIES = {
    "mamba": {"state_size": 4},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], **LINEAR},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "bloom": {},
    "nemotron": {},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 64, "pad_token_id": 0},
}


@pytest.mark.parametrize("model_type", FAMILIES)
def test_greedy_output_equals_transformers_side_by_side_and_after_a_takeover(tmp_path, model_type):
    folder, prompts = write_tiny(tmp_path, model_type, **FAMILIES[model_type]), random_prompts(30, 2, 9)
    # The hybrids that have a fast path come here only without it.
    engine, model = engine_for(folder, compile=model_type not in HYBRIDS), reference_model(folder)
    assert engine.info.kind == "stock"
    expected = [reference_tokens(model, prompt, 12) for prompt in prompts]
    assert generate(engine, prompts, 12) == expected
    assert generate(engine, prompts[:1], 7, output=expected[0][:5]) == [expected[0][5:]]
    assert engine.forks_prompts == (engine.info.capacity is None)
    assert generate(engine, prompts[:1] * 3, 12, shares_prompt=True) == expected[:1] * 3


def test_the_choices_of_a_prompt_read_it_once_and_draw_and_score_as_if_each_had(tiny, monkeypatch):
    engine, [prompt] = engine_for(tiny, engine="stock"), random_prompts(30)
    reads, prefill = [], decoding._prefill

    def choices(shares_prompt):
        options = {"sampling": protocol.Sampling(), "logprobs": 1, "score_prompt": True, "shares_prompt": shares_prompt}
        return run(engine, [protocol.Request(number, prompt, seed=(0, number), **options) for number in range(6)], 5)

    expected = choices(shares_prompt=False)
    monkeypatch.setattr(decoding, "_prefill", wraps(prefill)(lambda *a, **k: reads.append(1) or prefill(*a, **k)))
    assert (choices(shares_prompt=True), len(reads)) == (expected, 1)


def test_caches_stay_within_the_budget_and_preemption_changes_no_reply(tiny, monkeypatch):
    monkeypatch.setattr("worker.engine.build.free_memory", lambda _: 150_000)
    engine, prompts = engine_for(tiny, engine="stock", kv_cache_tokens=None), random_prompts(20, 25, 30, 10, 15, 20)
    step, sizes = engine.step, []

    def measured_step():
        outputs = step()
        sizes.append((sum(one.num_bytes for one in engine._decodings.values()), engine.is_starved))
        return outputs

    monkeypatch.setattr(engine, "step", measured_step)
    model = reference_model(tiny)
    assert generate(engine, prompts, 25) == [reference_tokens(model, prompt, 25) for prompt in prompts]
    assert 50_000 < max(size for size, _ in sizes) <= 0.4 * 150_000
    assert any(is_starved for _, is_starved in sizes)
    assert not engine.is_starved


def test_both_engines_draw_and_score_alike(tiny):
    sampling = Sampling(temperature=0.9, top_p=0.9, frequency_penalty=0.4, logit_bias={65: 2})
    job = job_of(prompts=["Once upon"], sampling=sampling, logprobs=2, echo=True, max_tokens=30)
    [stock], [batching] = run_jobs(load(tiny, engine="stock"), job), run_jobs(load(tiny), job)
    assert stock.ids == batching.ids
    logprobs = [[score.token.logprob for score in reply.scores[1:]] for reply in (stock, batching)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)


def test_flan_t5_streams_transformers_words_with_their_spaces_through_a_takeover(stack):
    folder, prompt = locate("google/flan-t5-small", print), "translate English to German: How old are you, my friend?"
    tokenizer, reference = AutoTokenizer.from_pretrained(folder), AutoModelForSeq2SeqLM.from_pretrained(folder)
    with torch.inference_mode():
        expected = tokenizer.decode(
            reference.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=30)[0], skip_special_tokens=True
        )
    stack.redis()
    first, gateway = stack.worker(folder, Quirks(0.15)), stack.gateway()
    body = story(prompt, 30, temperature=0, ignore_eos=False)
    stream = Stream(gateway, body).started(2)
    first.kill()
    second = stack.worker(folder)
    assert stream.outcome == outcome(post(gateway, body).json())
    assert stream.outcome[0] == [(expected, "stop")]
    assert expected.count(" ") > 2
    assert "taking over" in second.log
    assert "stock engine, which is slower: it has an encoder" in second.log
    assert "gives no log-probabilities of the prompt" in post(gateway, body | {"echo": True, "logprobs": 1}).text
    status = stack.baton("status", redis_url=stack.redis_url)
    status.wait_for_log(r"ready .* stock/eager +cpu +float32")


def test_a_forced_first_token_counts_though_only_an_old_config_gives_it(tmp_path):
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    model = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model("bart", vocab_size=258, init_std=0.5, **sizes))
    model.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"forced_bos_token_id": 77}))
    [prompt], ids = random_prompts(9), [config["decoder_start_token_id"], 77]
    with torch.inference_mode():
        for _ in range(6):
            ids.append(
                int(model.eval()(torch.tensor([prompt]), decoder_input_ids=torch.tensor([ids])).logits[0, -1].argmax())
            )
    engine = engine_for(tmp_path)
    assert generate(engine, [prompt], 6) == [ids[2:]]
    assert engine.forks_prompts
    assert generate(engine, [prompt] * 2, 6, shares_prompt=True) == [ids[2:]] * 2


def test_a_class_that_fails_on_our_attention_falls_back_once_and_is_served(tmp_path, monkeypatch):
    monkeypatch.setattr("worker.engine.bridge.model._call", lambda *_: 1 / 0)
    engine = engine_for(write_tiny(tmp_path, "gpt2"))
    assert engine.info.kind == "stock"
    assert engine.info.fallback.count("Fell back") == 1
