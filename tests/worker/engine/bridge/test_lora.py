"""Several adapters on one model, against PEFT."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from bench.harness.checkpoints import write_tiny
from bench.harness.processes import wait_until
from bench.harness.workers import Quirks
from shared.errors import FatalError
from tests.client import Stream, http, outcome, post, story
from tests.worker.support import assert_same_reply, job_of, load, prompt_of, run_jobs

PROMPT = "A prompt that is long enough to fill two pages."
CONFIGS = {
    "plain": {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"},
    "odd": {
        "r": 2,
        "target_modules": ["q_proj", "down_proj"],
        "use_rslora": True,
        "rank_pattern": {"q_proj": 6},
        "alpha_pattern": {"down_proj": 3},
    },
}


def adapted(base, folder, auto_class=AutoModelForCausalLM, **config):
    torch.manual_seed(len(str(config)))
    model = peft.get_peft_model(
        auto_class.from_pretrained(base), peft.LoraConfig(**{"init_lora_weights": False} | config)
    )
    model.save_pretrained(folder)
    return model.eval()


def check(model, references):
    jobs = [job_of(prompts=[PROMPT], adapter=name, logprobs=0) for name in references]
    replies = run_jobs(model, *jobs)
    for job, reply in zip(jobs, replies, strict=True):
        assert_same_reply(reply, references[job.adapter], {"input_ids": torch.tensor([prompt_of(model, job)])})
    assert len({tuple(reply.ids) for reply in replies}) == len(references)


@pytest.mark.parametrize("settings", [{}, {"compile": False}, {"engine": "stock"}], ids=str)
def test_adapters_mixed_in_one_batch_equal_peft_and_share_no_cache(tiny, tmp_path, settings):
    references = {name: adapted(tiny, tmp_path / name, **config) for name, config in CONFIGS.items()}
    model = load(tiny, lora=[f"{name}={tmp_path / name}" for name in CONFIGS], **settings)
    check(model, references | {None: AutoModelForCausalLM.from_pretrained(tiny)})


def test_an_adapter_of_a_vision_model_or_of_gpt2_equals_peft(tiny_llava, tmp_path):
    gpt2 = write_tiny(tmp_path / "gpt2", "gpt2")
    for base, config in [
        (gpt2, {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}),
        (tiny_llava, {"target_modules": ["q_proj", "v_proj"], "auto_class": AutoModelForImageTextToText}),
    ]:
        reference = adapted(base, tmp_path / "a", **config)
        check(load(base, lora=f"a={tmp_path / 'a'}"), {"a": reference})


@pytest.mark.parametrize(
    ("sizes", "config", "words"),
    [
        ({}, {"use_dora": True}, "use_dora"),
        ({}, {"init_lora_weights": "pissa"}, "changes the base model"),
        ({}, {"modules_to_save": ["norm"]}, "only plain LoRA"),
        ({"hidden_size": 32}, {}, "another size"),
        ({"num_hidden_layers": 3}, {}, "layers.2.self_attn.q_proj, which is not"),
    ],
)
def test_an_adapter_that_would_run_wrongly_is_refused(tiny, tmp_path, sizes, config, words):
    adapted(write_tiny(tmp_path / "other", **sizes), tmp_path / "a", **config)
    with pytest.raises(FatalError, match=words):
        load(tiny, lora=f"a={tmp_path / 'a'}")


def test_an_adapter_is_served_under_its_name_by_the_workers_that_have_it(stack, tiny, tmp_path):
    adapted(tiny, tmp_path / "a", **CONFIGS["plain"])
    stack.redis()
    lora, body = f"tuned={tmp_path / 'a'}", story(tokens=100, model="tuned")
    stack.worker(tiny)
    first, gateway = stack.worker(tiny, Quirks(0.02), lora=lora, speculate=False), stack.gateway()
    wait_until(lambda: [one["id"] for one in http.get(f"{gateway.url}/v1/models").json()["data"]] == ["tiny", "tuned"])
    stream = Stream(gateway, body).started()
    second = stack.worker(tiny, lora=lora)
    first.kill()
    assert (
        stream.outcome == outcome(post(gateway, body).json()) != outcome(post(gateway, body | {"model": "tiny"}).json())
    )
    assert {event["model"] for event in stream.events} == {"tuned"}
    assert [model["id"] for model in http.get(f"{gateway.url}/v1/fleet").json()["models"]] == ["tiny"]
    second.kill()
    assert "has the adapter tuned" in post(stack.gateway(queue_timeout=4), body).json()["error"]["message"]
