"""Workers of one model that differ in their weights or their context, and models that want one name."""

import signal

import pytest

from bench.harness.checkpoints import write_tiny
from bench.harness.processes import wait_until
from bench.harness.workers import Quirks
from tests.client import Stream, http, outcome, post, story
from tests.faults.conftest import SLOW
from tests.worker.engine.bridge.test_lora import CONFIGS, adapted


@pytest.fixture(scope="module")
def lora(tiny, tmp_path_factory):
    adapted(tiny, folder := tmp_path_factory.mktemp("adapter"), **CONFIGS["plain"])
    return f"tuned={folder}"


def context_shown(gateway):
    return http.get(f"{gateway.url}/v1/models/tiny").json()["max_model_len"]


def test_a_reply_waits_for_its_own_worker_when_another_is_first_back_in_an_empty_redis(fleet, tmp_path):
    gateway, own = fleet.gateway(), fleet.worker(worker_ttl=30)
    stream = Stream(gateway, story(tokens=100)).started()
    other = fleet.stack.worker(write_tiny(tmp_path / "retrained", seed=1), SLOW)
    own.signal(signal.SIGSTOP)
    fleet.redis.client.flushall()
    wait_until(lambda: fleet.redis.client.keys("baton:{tiny}:passed:*"), what="the other worker to see the job")
    own.signal(signal.SIGCONT)
    fleet.assert_whole([stream], [story(tokens=100)])
    assert "taking over" not in other.log


def test_a_reply_is_not_cut_by_a_new_short_worker_that_is_first_back_in_an_empty_redis(fleet):
    gateway, long = fleet.gateway(), fleet.worker(worker_ttl=30)
    stream = Stream(gateway, story(tokens=200)).started()
    long.signal(signal.SIGSTOP)
    fleet.redis.client.flushall()
    short = fleet.worker(max_model_len=150, worker_ttl=30)
    short.wait_for_log("needs a context of 151|completed")
    long.signal(signal.SIGCONT)
    fleet.assert_whole([stream], [story(tokens=200)])


@pytest.mark.parametrize("prompt", [[5] * 200, "a" * 200, [5] * 145], ids=["ids", "text", "reply"])
def test_a_new_request_gets_the_long_context_from_a_short_worker_that_is_first_in_an_empty_redis(fleet, tiny, prompt):
    long, gateway = fleet.worker(worker_ttl=3), fleet.gateway()  # Its context is shown until its TTL has passed.
    assert post(gateway, story(tokens=1)).is_success
    long.signal(signal.SIGSTOP)
    gateway.process.signal(signal.SIGSTOP)  # So that the first card that it finds there is the loading worker's.
    fleet.redis.client.flushall()
    short = fleet.stack.worker(tiny, Quirks(load_seconds=1.5), max_model_len=150, worker_ttl=30, wait=False)
    wait_until(lambda: fleet.redis.client.exists("baton:models"))
    gateway.process.signal(signal.SIGCONT)
    wait_until(lambda: context_shown(gateway) == 150)
    stream = Stream(gateway, story(prompt, 20))
    short.wait_for_log("needs a context of", 30)
    long.signal(signal.SIGCONT)
    fleet.assert_whole([stream], [story(prompt, 20)])


def test_a_worker_tells_an_emptied_redis_of_its_peers_when_no_gateway_can(fleet):
    long, short = fleet.worker(worker_ttl=30), fleet.worker(max_model_len=150, worker_ttl=30)
    long.signal(signal.SIGSTOP)
    fleet.redis.client.flushall()
    fleet.stack.wait_until_ready(short)
    stream = Stream(fleet.gateway(), story([5] * 200, 20))
    short.wait_for_log("needs a context of", 30)
    long.signal(signal.SIGCONT)
    fleet.assert_whole([stream], [story([5] * 200, 20)])


def test_a_reply_that_waited_for_its_model_to_load_is_not_cut_after_redis_is_emptied(fleet, tiny):
    gateway = fleet.gateway()
    long = fleet.stack.worker(tiny, Quirks(step_seconds=0.02, load_seconds=1.5), worker_ttl=30, wait=False)
    stream = Stream(gateway, story(tokens=300)).started(80)
    long.signal(signal.SIGSTOP)
    fleet.redis.client.flushall()
    fleet.stack.worker(tiny, max_model_len=250, worker_ttl=30).wait_for_log("needs a context of", 30)
    long.signal(signal.SIGCONT)
    fleet.assert_whole([stream], [story(tokens=300)])


def test_a_request_gets_the_longest_context_whichever_worker_claims_it(fleet, tiny):
    short, _ = fleet.stack.worker(tiny, max_model_len=40), fleet.stack.worker(tiny, max_model_len=200)
    gateway = fleet.gateway()
    seen = fleet.redis.client.hget(key := f"baton:{{tiny}}:worker:{fleet.stack.status_of(short).id}", "beat_at")
    wait_until(lambda: fleet.redis.client.hget(key, "beat_at") != seen)
    assert context_shown(gateway) == 200
    bodies = [story([5] * 100, 5), story([5] * 30, 60), story(["a", [6] * 30], 60, n=2)] * 3
    fleet.assert_whole([Stream(gateway, body) for body in bodies], bodies)
    assert "needs a context of" in short.log
    refusals = [Stream(gateway, story([5] * 300)) for _ in range(4)]
    assert {(one.error["code"], "200" in one.error["message"]) for one in refusals} == {
        ("context_length_exceeded", True)
    }
    assert outcome(post(gateway, story([5] * 30, 999)).json())[2] == 170
    fleet.assert_clean()


def test_a_reply_that_has_outgrown_the_other_workers_waits_for_one_that_is_loading(fleet, tiny):
    gateway, long = fleet.gateway(queue_timeout=2), fleet.worker()
    stream = Stream(gateway, story([5] * 100, 80)).started()
    short = fleet.worker(max_model_len=40)
    fleet.stack.worker(tiny, Quirks(load_seconds=4), wait=False)
    long.kill()
    fleet.assert_whole([stream], [story([5] * 100, 80)])
    assert short.log.count("needs a context of") == 1


def test_a_truncated_prompt_stays_the_same_on_a_worker_with_a_longer_context(fleet):
    gateway, short = fleet.gateway(), fleet.worker(max_model_len=2000)
    prompt = [5 + number % 200 for number in range(2100)]
    stream = Stream(gateway, story(prompt, 240, truncate_prompt_tokens=-1)).started()
    short.signal(signal.SIGSTOP)
    long = fleet.worker()
    short.kill()
    fleet.assert_whole([stream], [story(prompt[-1760:], 240)])
    assert "taking over" in long.log


def test_a_reply_that_no_worker_has_room_for_ends_only_after_the_whole_wait_and_says_why(fleet):
    gateway, long = fleet.gateway(queue_timeout=3), fleet.worker()
    stream = Stream(gateway, story([5] * 100, 500)).started()
    fleet.worker(max_model_len=40)
    long.kill()
    assert (stream.error["code"], "for 3 s" in stream.error["message"]) == ("context_length_exceeded", True)
    wait_until(lambda: context_shown(gateway) == 40)


@pytest.mark.parametrize(
    ("name", "aliases", "cause"),
    [
        ("small", "big", "big is already served, as another model"),
        ("small", "large", "large is already served, as an alias or an adapter of big"),
        ("large", "other", "large is already served, as an alias or an adapter of big"),
    ],
)
def test_a_name_that_another_model_is_served_under_is_refused_until_that_one_has_gone(fleet, name, aliases, cause):
    first = fleet.worker(name="big", aliases="large")
    refused = fleet.worker(name=name, aliases=aliases, wait=False)
    assert (refused.wait(), cause in refused.log) == (78, True)
    first.signal(signal.SIGTERM)
    first.wait()
    fleet.worker(name=name, aliases=aliases)
    wait_until(lambda: fleet.redis.client.hget(f"baton:{{{aliases}}}:card", "base") == name)


def test_a_model_for_another_task_cannot_join_under_the_same_name(fleet, minilm):
    fleet.worker()
    refused = fleet.stack.worker(minilm, wait=False)
    assert (refused.wait(), "already serving tiny with --task generate" in refused.log) == (78, True)


def test_an_alias_that_only_some_of_a_models_workers_have_cannot_be_taken(fleet):
    fleet.worker(name="big", aliases="large")
    fleet.worker(name="big")
    wait_until(lambda: fleet.redis.client.hget("baton:{big}:card", "aliases") == "")
    refused = fleet.worker(name="small", aliases="large", wait=False)
    assert (refused.wait(), "large is already served, as an alias or an adapter of big" in refused.log) == (78, True)


@pytest.mark.parametrize("first", ["an alias", "an adapter"])
def test_one_name_cannot_be_an_alias_on_one_worker_and_an_adapter_on_another(fleet, lora, first):
    settings = {"an alias": {"aliases": "tuned"}, "an adapter": {"lora": lora}}
    fleet.worker(**settings.pop(first))
    refused = fleet.worker(wait=False, **settings.popitem()[1])
    assert (refused.wait(), f"tuned is already served, as {first} of tiny" in refused.log) == (78, True)


def test_every_route_gives_one_context_for_a_model_and_one_for_its_adapter(fleet, lora):
    long = fleet.worker(max_model_len=200, worker_ttl=60)
    fleet.worker(max_model_len=40, lora=lora)
    gateway = fleet.gateway()
    long.signal(signal.SIGSTOP)  # So that the short worker answers for both.
    for model, context in {"tiny": 200, "tuned": 40}.items():
        body = {"model": model, "prompt": "a" * 100}
        tokens, details, checks = (
            http.post(gateway.url + path, json=body | {"prompts": [body]}).json()
            for path in ("/tokenize", "/model_details", "/api/v1/token_check")
        )
        assert http.get(f"{gateway.url}/v1/models/{model}").json()["max_model_len"] == context
        assert (tokens["max_model_len"], details["context_length"]) == (context, context)
        assert checks["prompts"] == [{"fits": context > 100, "tokenCount": 100, "contextLength": context}]
        assert f"length is {context} tokens" in post(gateway, story([5] * 300, model=model)).text


def test_every_name_of_a_worker_is_served_once_it_shows_as_ready(fleet, lora):
    gateway, proxy = fleet.gateway(), fleet.stack.proxy(fleet.redis.port)
    proxy.delay = 0.05  # So that it is killed before its next write arrives.
    fleet.worker(aliases="small", lora=lora, max_model_len=40, worker_ttl=60, redis_url=proxy.url).kill()
    listed = {model["id"]: model["max_model_len"] for model in http.get(f"{gateway.url}/v1/models").json()["data"]}
    assert listed == {"small": 40, "tiny": 40, "tuned": 40}
