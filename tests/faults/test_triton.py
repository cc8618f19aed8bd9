"""Workers on the Triton kernels, through HTTP and Redis. Without a GPU they run in Triton's interpreter."""

import pytest
from transformers import AutoTokenizer

from bench.harness.workers import Quirks
from tests.client import Stream, outcome, post, story
from tests.worker.engine.cuda.support import DEVICE
from tests.worker.engine.support import reference_model, reference_tokens


@pytest.mark.timeout(900)
def test_a_real_model_answers_on_the_triton_path(stack, smol):
    stack.redis()
    settings = {"redis_url": stack.redis_url, "name": "tiny", "device": DEVICE, "path": "triton", "hang_timeout": 60}
    worker = stack.baton("worker", str(smol), **settings)
    gateway, tokenizer, prompt = stack.gateway(), AutoTokenizer.from_pretrained(smol), "The capital of France is"
    expected = tokenizer.decode(reference_tokens(reference_model(smol), tokenizer(prompt).input_ids, 2))
    worker.wait_for_log("triton path", timeout=600)
    stream = Stream(gateway, story(prompt, tokens=2, temperature=0))
    assert stream.outcome[0] == [(expected, "length")]
    assert expected.startswith(" Paris")


def test_a_sampled_and_constrained_reply_moves_from_the_triton_path_to_a_cpus_unchanged(stack, tiny):
    stack.redis()
    body = story(tokens=40, top_p=0.9, frequency_penalty=0.5, regex="[a-z ]{600}", ignore_eos=False)
    first = stack.worker(tiny, Quirks(0.5), device=DEVICE, path="triton", kv_cache_tokens=512, worker_ttl=3)
    gateway = stack.gateway()
    stream = Stream(gateway, body).started()
    second = stack.worker(tiny, path="fused")
    first.kill()
    assert stream.outcome == outcome(post(gateway, body).json())
    assert "taking over" in second.log


def test_without_the_interpreter_a_cpu_refuses_the_triton_path_and_names_the_variable(stack, tiny, monkeypatch):
    stack.redis()
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    worker = stack.baton("worker", str(tiny), forked=False, redis_url=stack.redis_url, device="cpu", path="triton")
    worker.wait_for_log("The triton path cannot run this llama model: .* TRITON_INTERPRET=1")
