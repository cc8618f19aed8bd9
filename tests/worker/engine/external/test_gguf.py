"""GGUF files on a real llama-server."""

import json
import signal
from contextlib import closing

import jsonschema
import psutil
import pytest

from bench.harness.processes import wait_until
from bench.harness.workers import Quirks
from shared.chunks import Delta
from shared.errors import FatalError
from shared.jobs import Constraint, Sampling, Tool
from tests.client import Stream, outcome, post, story
from tests.worker.engine.external.gguf_files import finish, language_model
from tests.worker.support import job_of, load, prompt_of, run_jobs
from worker.backends.llama_cpp import find_llama_server
from worker.engine.external import llama_build
from worker.engine.external.llama_build import unused_instructions
from worker.engine.external.llama_cpp import Pieces
from worker.engine.external.llama_memory import Gpu, size_cache
from worker.engine.options import EngineOptions
from worker.engine.protocol import Request

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
SMALL = {"engine": "llama.cpp", "max_model_len": 248, "kv_cache_tokens": 512}


@pytest.fixture(scope="module")
def file(smol, tmp_path_factory):
    """SmolLM2-135M-Instruct in Q8_0."""
    path = tmp_path_factory.mktemp("gguf") / "smol.q8_0.gguf"
    writer = language_model(path, smol, "Q8_0")
    writer.add_sampling_top_k(7)
    writer.add_string(
        "tokenizer.chat_template.tool_use", "{{ tools | tojson }} <tool_call> For tools: {{ messages | tojson }}"
    )
    finish(writer)
    return path


@pytest.fixture(scope="module")
def model(file):
    model = load(file, **SMALL)
    yield model
    model.engine.close()


@pytest.fixture
def wrap_server(tmp_path, monkeypatch):
    """Puts a shell script on PATH as llama-server. `$real` in it is the real one."""

    def wrap(script):
        (program := tmp_path / "llama-server").write_text(f'#!/bin/bash\nreal="{find_llama_server()}"\n{script}\n')
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")

    return wrap


def child_of(worker):
    [child] = psutil.Process(worker.pid).children()
    return child


def test_it_stays_quantised_and_answers_as_the_checkpoint_does(model, smol):
    decisive = Sampling(temperature=0, logit_bias={2: 3})  # Otherwise, where it stops is a near tie.
    ours, job = load(smol), job_of(messages=QUESTION, ignore_eos=False, max_tokens=40, sampling=decisive)
    assert (model.engine.info.kind, model.engine.info.dtype, model.engine.info.capacity) == ("external", "Q8_0", 2)
    for other in (job, job_of(prompts=["In 2024,  naïve 😀\n\n  x = 12345"])):
        assert prompt_of(model, other) == prompt_of(ours, other)
    [reply], [expected] = run_jobs(model, job), run_jobs(ours, job)
    assert (reply.ids, reply.text, reply.finish_reason) == (expected.ids, expected.text, "stop")


def test_tokens_that_end_inside_a_character_keep_their_ids(model):
    unit = model.text.vocabulary.encode("뷁", add_special_tokens=False)
    [reply] = run_jobs(model, job_of(prompts=["뷁" * 12], max_tokens=4 * len(unit)))
    assert len(unit) > 1
    assert (reply.text, reply.ids) == ("뷁" * 4, unit * 4)


def test_broken_utf8_is_spelled_as_the_server_showed_it(model):
    stray = Sampling(temperature=0, logit_bias={model.text.vocabulary.encode("뷁", add_special_tokens=False)[1]: 100})
    assert set(run_jobs(model, job_of(prompts=["a"], sampling=stray))[0].text) == {"\ufffd"}
    pieces = Pieces(bytes([byte]) for byte in range(256))
    assert bytes(pieces.recover("\ufffda", ord("a"), 2)).decode() == "\ufffda"


def test_a_reply_runs_past_its_end_token_and_up_to_the_context_when_asked(model):
    [endless] = run_jobs(
        model, job_of(prompts=["Hi"], max_tokens=3, sampling=Sampling(temperature=0, logit_bias={2: 100}))
    )
    assert (endless.ids, endless.finish_reason) == ([2, 2, 2], "length")
    [full] = run_jobs(model, job_of(prompts=[[198] * 244], max_tokens=None))
    assert (len(full.ids), full.finish_reason) == (4, "length")


def test_a_seed_repeats_a_reply_and_more_choices_than_slots_all_finish(model):
    job = job_of(prompts=["Once"], n=3, max_tokens=5, sampling=Sampling(temperature=1.5))
    assert (
        run_jobs(model, job)[0].ids
        == run_jobs(model, job)[0].ids
        != run_jobs(model, job_of(prompts=["Once"], max_tokens=5))[0].ids
    )


def test_a_schema_and_a_forced_call_are_enforced_though_the_server_knows_nothing_of_them(model):
    schema = {"properties": {"city": {"enum": ["Paris", "뷁"]}, "note": {"type": "string", "maxLength": 9}}}
    schema |= {"type": "object", "required": ["city", "note"], "additionalProperties": False}
    asked = {"messages": QUESTION, "ignore_eos": False, "max_tokens": 80, "sampling": Sampling(temperature=1)}
    bound = job_of(constraint=Constraint("f", "json", schema), **asked)
    reply, call = run_jobs(
        model, bound, job_of(tools=[Tool("visit", "", schema)], tool_choice="required", parallel_calls=False, **asked)
    )
    assert (reply.finish_reason, call.finish_reason, call.calls[0].name) == ("stop", "tool_calls", "visit")
    [rest] = run_jobs(model, bound, committed=[Delta(0, reply.ids[:4])])
    for text in (reply.text, call.calls[0].arguments, model.text.vocabulary.decode(reply.ids[:4]) + rest.text):
        jsonschema.validate(json.loads(text), schema)


def test_a_build_without_this_processors_instructions_is_noticed():
    assert unused_instructions("system_info: CPU : SSE3 = 1 | SSSE3 = 1", ["sse3", "avx2"]) == ["AVX2"]
    assert unused_instructions("system_info: CPU : AVX = 1 | AVX2 = 1", ["avx2"]) == []


def test_a_slow_build_is_noticed_though_it_hides_system_info_by_default(file, wrap_server, monkeypatch, caplog):
    wrap_server('exec "$real" --verbosity 2 "$@"')
    monkeypatch.setattr(llama_build, "_VECTOR_INSTRUCTIONS", {"avx9000": "AVX9000"})
    monkeypatch.setattr(llama_build, "_processor_features", lambda: ["avx9000"])
    load(file, **SMALL).engine.close()
    assert caplog.text.count("does not use the processor's AVX9000") == 1


@pytest.mark.parametrize(
    ("cards", "options", "slots"),
    [
        ([(80, 79)], {}, 32),
        ([(80, 79)], {"max_batch": 128}, 63),
        ([(80, 20)], {}, 12),
        ([(80, 79)], {"gpu_memory_utilization": 0.25}, 12),
        ([(24, 24), (24, 24)], {"max_batch": 128}, 33),
        ([(8, 8)], {}, 1),
        ([(4, 4)], {}, 4),
        ([(80, 79)], {"kv_cache_tokens": 16384}, 2),
        ([(80, 79)], {"max_batch": 1000, "max_model_len": 512}, 256),
    ],
)
def test_the_slots_on_a_gpu_follow_its_free_memory(cards, options, slots):
    """Llama 3.1 8B in 5 GiB. A slot of 8,192 tokens, rounded up, takes 1.03 GiB."""
    facts = {"context_length": 131072, "block_count": 32, "embedding_length": 4096}
    facts |= {"attention.head_count": 32, "attention.head_count_kv": 8}
    gpus = [Gpu("CUDA0", total << 30, free << 30) for total, free in cards]
    assert size_cache(facts, 5 << 30, EngineOptions(**options), gpus)[1] == slots


def test_a_worker_takes_as_many_sequences_as_the_card_that_llama_cpp_lists_has_room_for(file, wrap_server):
    # The weights take 138 MiB and a slot 5.6 MiB, beside the reserve of 2,048 MiB.
    listing = (
        "Available devices:\n  CUDA0: NVIDIA H100 (PCIe) (81090 MiB, 2222 MiB free)\n  BLAS: MKL (0 MiB, 0 MiB free)"
    )
    wrap_server(f'[ "$1" = --list-devices ] && exec echo "{listing}"\nexec "$real" "${{@/CUDA0/none}}"')
    with closing(load(file, **SMALL | {"device": "auto", "kv_cache_tokens": None}).engine) as engine:
        assert (engine.info.device, engine.info.capacity) == ("cuda0", 6)


def test_a_request_that_llama_cpp_refuses_ends_alone(model):
    engine, outputs = model.engine, []
    engine.add(Request("sound", [198] * 5))
    engine.add(Request("too long", [198] * 600))
    while not (failed := [output for output in outputs if output.error]):
        outputs += engine.step()
        assert not engine.fault
    engine.abort("too long")
    later = wait_until(engine.step)
    engine.abort("sound")
    assert [(output.id, output.error.code) for output in failed] == [("too long", "invalid_request")]
    assert "context size" in failed[0].error.message
    assert [(output.id, output.error) for output in later] == [("sound", None)]


def test_a_server_that_cannot_start_is_explained(file, tmp_path, monkeypatch):
    (cut := tmp_path / "cut.gguf").write_bytes(file.read_bytes()[: 10**7])
    with pytest.raises(FatalError, match=r"llama-server ended with exit code 1: .*corrupted or incomplete"):
        load(cut, **SMALL)
    with pytest.raises(FatalError, match="--quantize does not apply to a GGUF file"):
        load(file, engine="llama.cpp", quantize="int8")
    (program := tmp_path / "llama-server").write_text("#!/bin/sh\nkill -ILL $$\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    with pytest.raises(FatalError, match="signal SIGILL: it was built for a newer processor"):
        load(file, **SMALL)


def test_a_stream_survives_the_death_of_its_worker_and_then_of_a_workers_server(stack, file):
    stack.redis()
    first, gateway = stack.worker(file, Quirks(), **SMALL), stack.gateway()
    orphan, body = child_of(first), story("1, 2, 3, 4, 5, 6, 7, 8,", 120, temperature=0)
    stream = Stream(gateway, body).started()
    first.signal(signal.SIGKILL)
    second = stack.worker(file, **SMALL)
    second.wait_for_log("taking over")
    stream.started(len(stream.events) + 3)
    child_of(second).kill()
    assert second.wait() == 1
    assert "llama-server ended with signal SIGKILL: the system probably ran out of memory" in second.log
    third = stack.worker(file, **SMALL)
    [(text, reason)], _, count = stream.outcome
    assert (reason, count) == ("length", 120)
    assert "".join(f" {number}," for number in range(9, 60)).startswith(text)
    assert not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE

    refusal = post(gateway, body | {"logprobs": 1}).json()["error"]
    assert (refusal["param"], "llama.cpp" in refusal["message"]) == ("logprobs", True)
    assert outcome(post(gateway, body | {"max_tokens": 4}).json())[0] == [(" 9, ", "length")]
    child_of(third).kill()
    assert third.wait() == 1, "an idle worker notices too"
    wait_until(lambda: "llama-server ended" in stack.status_of(third).error)


def test_the_files_own_sampling_and_its_template_for_tools_are_used(model):
    assert model.text.default_sampling.top_k == 7
    prompt = prompt_of(model, job_of(messages=QUESTION, tools=[Tool("visit", "", {})]))
    assert "For tools" in model.text.vocabulary.decode(prompt)


def test_llama_cpp_cannot_be_forced_on_a_checkpoint(tiny):
    with pytest.raises(FatalError, match=r"--engine llama.cpp runs only GGUF files, and .* is a transformers"):
        load(tiny, engine="llama.cpp")
