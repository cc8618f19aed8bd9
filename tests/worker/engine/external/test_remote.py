"""`--engine-url`, against stand-ins for vLLM and SGLang. `bench.models` tries a real vLLM."""

from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from bench.harness.processes import wait_until
from shared.chunks import Delta
from shared.errors import FatalError, RequestError
from shared.jobs import Sampling
from tests.client import Stream, post, story
from tests.worker.engine.external.stand_ins import Fault, StandIn, letters
from tests.worker.support import job_of, load, run_jobs


@pytest.fixture
def serve(tiny):
    """Starts a stand-in, and gives it with a model that is loaded in front of it."""
    with ExitStack() as stack:

        def serve(owner, **options):
            server = stack.enter_context(StandIn(owner, pause=0, **options))
            model = load(tiny, engine_url=server.url, engine_api_key="key", max_model_len=None)
            stack.enter_context(closing(model.engine))
            server.bodies.clear()
            return server, model

        yield serve


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
def test_a_stream_survives_its_worker_and_a_sick_server_takes_its_worker_out(stack, tiny, owner):
    with StandIn(owner) as server:
        stack.redis()
        settings = {"engine_url": server.url, "engine_api_key": "key", "hang_timeout": 1}
        first, gateway = stack.worker(tiny, **settings), stack.gateway()
        stream = Stream(gateway, story("z", 130)).started()
        first.kill()
        second = stack.worker(tiny, **settings)
        assert stream.outcome == ([("abcdefghijklmnopqrstuvwxyz" * 5, "length")], 1, 130)
        assert "taking over" in second.log

        assert post(gateway, story("z", 2)).is_success
        wait_until(lambda: server.streams == 0, 1, "the server to be told that a reply has ended")
        server.faults["r"] = Fault(400)
        assert "status 400" in post(gateway, story("r", 2)).json()["error"]["message"]
        assert post(gateway, story("z", 1000)).json()["choices"][0]["finish_reason"] == "length"
        server.is_well = False
        assert second.wait() == 1
        assert "has stopped answering" in second.log


def test_sampling_is_passed_on_and_what_a_server_cannot_do_is_refused(tiny):
    job = job_of(prompts=["z"], max_tokens=2, logprobs=1, sampling=Sampling(top_p=0.5, logit_bias={5: 1.0}))
    with StandIn("vllm") as server:
        with pytest.raises(FatalError, match="wants an API key"):
            load(tiny, engine_url=server.url)
        model = load(tiny, engine_url=server.url, engine_api_key="key", max_model_len=None)
        [reply] = run_jobs(model, job)
        with pytest.raises(RequestError, match="no log-probabilities of the prompt"):
            run_jobs(model, job_of(prompts=["z"], logprobs=1, echo=True))
        model.engine.close()
    assert [(score.token.piece, score.token.logprob, len(score.top)) for score in reply.scores] == [
        (b"a", -0.5, 1),
        (b"b", -0.5, 1),
    ]
    expected = {
        "model": "their-name",
        "temperature": 1,
        "top_p": 0.5,
        "top_k": -1,
        "logit_bias": {"5": 1},
        "ignore_eos": True,
    }
    assert server.bodies[-1].items() >= expected.items()
    with StandIn("ollama") as server, pytest.raises(FatalError, match="neither vLLM nor SGLang"):
        load(tiny, engine_url=server.url, engine_api_key="key")


@pytest.mark.parametrize(("owner", "field"), [("vllm", "seed"), ("sglang", "sampling_seed")])
def test_a_seed_is_sent_only_if_the_client_or_the_model_gave_one(serve, owner, field):
    server, model = serve(owner)
    job = job_of(prompts=["z"], sampling=Sampling(temperature=1))
    run_jobs(model, job)
    run_jobs(model, job_of(prompts=["z"], sampling=job.sampling, is_seeded=True))
    run_jobs(replace(model, profile=replace(model.text, default_seed=7)), job)
    assert [field in options for options in server.options] == [False, True, True]


def test_unseeded_replies_differ_on_a_deterministic_sglang(serve):
    _, model = serve("sglang", is_deterministic=True, is_random=True)
    first, second = run_jobs(model, *(job_of(prompts=["z"], sampling=Sampling(temperature=1), seed=n) for n in (1, 2)))
    assert first.text != second.text


@pytest.mark.parametrize("is_incremental", [False, True])
def test_sglang_is_asked_for_a_segment_at_a_time_and_the_seams_do_not_show(serve, is_incremental, caplog):
    server, model = serve("sglang", context=100_000, is_incremental=is_incremental)
    [reply] = run_jobs(model, job_of(prompts=["z"], max_tokens=700))
    assert (reply.text, reply.finish_reason) == (letters(700), "length")
    assert [options["max_new_tokens"] for options in server.options] == [256, 256, 188]
    assert ("--incremental-streaming-output" in caplog.text) != is_incremental


def test_a_seeded_reply_on_sglang_is_the_same_wherever_its_segments_begin(serve):
    _, model = serve("sglang", context=1000, is_random=True)
    job = job_of(prompts=["z"], max_tokens=300, sampling=Sampling(temperature=1), is_seeded=True)
    [whole] = run_jobs(model, job)
    [rest] = run_jobs(model, job, committed=[Delta(0, whole.ids[:100])])
    assert len(set(whole.ids)) > 20
    assert rest.ids == whole.ids[100:]


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty", "repetition_penalty"])
def test_a_penalty_on_sglang_counts_the_whole_reply_without_reserving_the_context(serve, penalty):
    server, model = serve("sglang", context=100_000)
    sampling = Sampling(temperature=0, **{penalty: 1.5})
    [reply] = run_jobs(model, job_of(prompts=["z"], max_tokens=600, sampling=sampling))
    # The stand-in's model turns to capitals once a penalty has counted 26 tokens.
    assert reply.text == letters(26) + letters(574).upper()
    assert [options["ignore_eos"] for options in server.options] == [False]


def test_a_penalised_reply_on_sglang_ends_at_an_end_token_only_if_the_client_wants_that(serve):
    server, model = serve("sglang")
    server.end_token = model.text.vocabulary.encode("e", add_special_tokens=False)[0]
    model = replace(model, profile=replace(model.text, eos_ids=frozenset({server.end_token})))
    asked = {"prompts": ["z"], "sampling": Sampling(temperature=0, presence_penalty=1)}
    ended, endless = run_jobs(model, job_of(ignore_eos=False, **asked), job_of(**asked))
    assert (ended.text, ended.finish_reason) == ("abcd", "stop")
    assert (endless.text, endless.finish_reason) == (letters(12), "length")


def test_the_context_is_no_longer_than_sglangs_pool(serve):
    _, model = serve("sglang", context=100_000, pool=320, page_size=16)
    [reply] = run_jobs(model, job_of(prompts=["z" * 280], max_tokens=None))
    assert (reply.text, reply.finish_reason) == (letters(8), "length")
    with pytest.raises(RequestError) as refusal:
        run_jobs(model, job_of(prompts=["z" * 330]))
    assert refusal.value.failure.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("owner", "refused", "cause", "accepted"),
    [
        (
            "vllm",
            [{"min_p": 0.1}, {"logit_bias": {"5": -1}}],
            "speculative decoding",
            [{"min_p": 0, "logit_bias": {}}, {"logit_bias": {"5": 0}}, {"min_p": 0.1, "temperature": 0}],
        ),
        ("sglang", [{"repetition_penalty": 2.5}], "at most 2", [{"repetition_penalty": 2}, {"min_p": 0.1}]),
    ],
)
def test_sampling_that_a_server_refuses_is_a_real_400_on_a_stream_too(stack, tiny, owner, refused, cause, accepted):
    with StandIn(owner, speculates=True) as server:
        stack.redis()
        stack.worker(tiny, engine_url=server.url, engine_api_key="key")
        gateway = stack.gateway()
        for fields in refused:
            stream = Stream(gateway, story("z", 2, **fields)).finished()
            assert (stream.response.status_code, [stream.error["param"]]) == (400, list(fields))
            assert cause in stream.error["message"]
        for fields in accepted:
            assert post(gateway, story("z", 2, **fields)).json()["choices"][0]["text"] == "ab"


def test_a_refusal_says_when_the_value_is_the_models_default(serve):
    _, model = serve("vllm", speculates=True)
    default = replace(model.text.default_sampling, min_p=0.05)
    model = replace(model, profile=replace(model.text, default_sampling=default))
    with pytest.raises(RequestError, match=r"The model's default is 0\.05"):
        run_jobs(model, job_of(prompts=["z"], sampling=Sampling(temperature=1)))
    assert run_jobs(model, job_of(prompts=["z"], sampling=Sampling(temperature=1, min_p=0)))[0].text == letters(12)
