"""API keys: who gets in, to what, and how much."""

import json
import re
import time

import openai
import pytest

from api.app import create_app
from api.gateway import Gateway
from api.http.access import check_model
from api.server import warn_if_open
from bench.harness.processes import wait_until
from shared.api_keys import ApiKey
from shared.errors import RequestError
from shared.jobs import GenerateJob
from shared.settings import GatewaySettings
from tests.client import Stream, http, post, story
from tests.team import bearer

OPEN = {"/", "/page/{name}", "/docs", "/docs/{name}", "/health", "/healthz", "/ready", "/readyz"}


def routes_of(router):
    for route in router.routes:
        if included := getattr(route, "original_router", None):
            yield from routes_of(included)
        else:
            yield from ((method, route.path) for method in route.methods)


def test_no_route_is_open_but_the_health_checks_and_the_page_even_with_no_key_left(team):
    gateway, routes = team.stack.gateway(auth=True), set(routes_of(create_app(Gateway(GatewaySettings()))))
    revoked = team.key("ada", gateway)
    team.command("keys", "revoke", "ada")
    wait_until(lambda: http.get(f"{gateway.url}/v1/models", headers=bearer(revoked)).status_code == 401, 3)
    team.redis.client.flushall()
    assert {"/metrics", "/openapi.json", "/v1/batches", "/completions"} | OPEN < {path for _, path in routes}
    for method, path in routes:
        url = gateway.url + re.sub(r"\{.*?\}", "main.js", path)
        for headers in ({}, bearer(revoked), {"authorization": "Bearer"}):
            assert (http.request(method, url, headers=headers).status_code != 401) == (path in OPEN), path


def test_a_key_is_stored_hashed_and_outlives_redis_going_down(team):
    first, second = team.stack.gateway(auth=True), team.stack.gateway(auth=True)
    key = team.key("ada", first, second, rpm=7)
    assert key.removeprefix("sk-baton-") not in str(team.redis.client.hgetall("baton:keys"))
    [listed] = json.loads(team.command("keys", "list", json=True))
    assert (listed["name"], listed["requests_per_minute"]) == ("ada", 7)
    team.redis.process.kill()
    url = f"{first.url}/openapi.json"
    assert [http.get(url, headers=bearer(one)).status_code for one in (key, "other")] == [200, 401]


def test_an_open_gateway_draws_warnings(team, caplog):
    assert "OPEN TO ANYONE" not in team.stack.gateway().process.log
    wait_until(lambda: team.redis.client.exists("baton:open-gateways"))
    assert "runs without --auth" in team.command("keys", "add", "ada")
    warn_if_open(GatewaySettings(auth=True), "0.0.0.0")
    assert caplog.text == ""
    warn_if_open(GatewaySettings(), "0.0.0.0")
    assert "OPEN TO ANYONE" in caplog.text


def test_a_key_has_only_its_models_and_only_an_admin_drains(team):
    worker, gateway = team.worker(aliases="small"), team.stack.gateway(auth=True)
    team.worker(name="other")
    key, admin = team.key("ada", gateway, models="tiny"), team.key("root", gateway, admin=True)
    replies = [post(gateway, story(tokens=1, model=name), bearer(key)) for name in ("tiny", "small", "other")]
    assert [reply.status_code for reply in replies] == [200, 200, 403]
    assert {model.id for model in team.client(gateway, key).models.list()} == {"tiny", "small"}
    drain = f"{gateway.url}/v1/fleet/workers/{team.stack.status_of(worker).id}/drain"
    assert [http.post(drain, headers=bearer(one)).status_code for one in (key, admin)] == [403, 202]
    assert worker.wait() == 0


def test_limits_hold_across_gateways_and_say_when_to_come_back(team):
    team.slow_worker()
    first, second = gateways = team.stack.gateway(auth=True), team.stack.gateway(auth=True)

    key = bearer(team.key("requests", *gateways, rpm=2))
    replies = [post(gateway, story(tokens=1), key) for gateway in (first, second, first)]
    assert [reply.status_code for reply in replies] == [200, 200, 429]
    assert [reply.headers["x-ratelimit-remaining-requests"] for reply in replies] == ["1", "0", "0"]
    assert 20 < int(replies[2].headers["retry-after"]) <= 30
    assert replies[2].json()["error"]["code"] == "rate_limit_exceeded"

    key = bearer(team.key("tokens", *gateways, tpm=10))
    assert post(first, story(tokens=20), key).headers["x-ratelimit-limit-tokens"] == "10"
    wait_until(lambda: "10 tokens a minute" in post(second, story(tokens=0), key).text, 2)

    key = bearer(team.key("concurrency", *gateways, concurrency=1))
    running = Stream(first, story(tokens=80), key).started()
    assert "1 requests at once" in post(second, story(tokens=1), key).text
    running.finished()
    wait_until(lambda: post(second, story(tokens=1), key).is_success, 2)


def test_a_job_that_runs_on_without_its_client_still_counts_against_the_limits(team):
    team.slow_worker()
    gateway = team.stack.gateway(auth=True, job_ttl=0.5)
    key = bearer(team.key("ada", gateway, tpm=100, concurrency=1))
    left = Stream(gateway, story(tokens=160), key | {"idempotency-key": "k"}, leave_after=1).finished()
    wait_until(lambda: team.redis.client.xlen(f"baton:{{tiny}}:log:{left.job_id}") > 30)
    assert "1 requests at once" in post(gateway, story(tokens=0), key).text
    wait_until(lambda: "100 tokens a minute" in post(gateway, story(tokens=0), key).text, 10)


def test_a_check_of_many_prompts_is_one_request(team):
    team.worker()
    gateway = team.stack.gateway(auth=True)
    key, prompts = bearer(team.key("ada", gateway, rpm=1)), [{"model": "tiny", "prompt": "a", "max_tokens": 1}] * 5
    replies = [http.post(f"{gateway.url}/api/v1/token_check", json={"prompts": prompts}, headers=key) for _ in "ab"]
    assert (len(replies[0].json()["prompts"]), replies[1].status_code) == (5, 429)


def test_a_key_can_be_revoked_while_redis_is_full(team):
    team.key("ada")
    team.redis.client.config_set("maxmemory", 1)
    team.command("keys", "revoke", "ada")
    assert json.loads(team.command("keys", "list", json=True).splitlines()[-1]) == []


def test_usage_is_counted_once_through_an_outage_that_outlasts_the_jobs_record(team):
    team.redis.client.config_set("appendfsync", "always")  # Or a busy disk may lose the last count with the process.
    team.slow_worker()
    stream = Stream(team.stack.gateway(job_ttl=1), story(tokens=100)).started(30)
    team.redis.process.kill()
    time.sleep(1.2)  # Nothing can be watched meanwhile: the record lapses while Redis is down.
    team.redis.start()
    _, prompt_tokens, _ = stream.outcome
    requests, counted_prompt, counted_reply = team.usage()["anyone", "tiny"]
    assert (requests, counted_prompt, counted_reply) == (1, prompt_tokens, 100)


def test_tokens_that_were_stored_but_lapsed_before_delivery_are_not_counted_again(team):
    team.slow_worker()
    proxy, redis = team.stack.proxy(team.redis.port), team.redis.client
    stream = Stream(team.stack.gateway(redis_url=proxy.url, job_ttl=1), story(tokens=150)).started(10)
    proxy.is_refusing = True
    proxy.cut_connections()
    wait_until(lambda: not redis.exists(f"baton:{{tiny}}:job:{stream.job_id}"))
    assert int(redis.hget("baton:{tiny}:usage", ":completion_tokens")) > len(stream.events)
    proxy.is_refusing = False
    _, prompt_tokens, _ = stream.outcome
    assert team.usage()["anyone", "tiny"] == (1, prompt_tokens, 150)
    wait_until(lambda: not redis.keys("*:counted:*"))


def test_usage_is_counted_once_through_a_takeover_a_resume_and_a_repeat(team):
    victim, gateway = team.slow_worker(), team.stack.gateway(auth=True)
    ada, bob = team.keys(["ada", "bob"], gateway)
    body, headers = story(tokens=80, n=2), bearer(ada) | {"idempotency-key": "k"}
    stream = Stream(gateway, body, headers).started(10)
    victim.kill()
    team.slow_worker()
    _, prompt_tokens, completion_tokens = stream.outcome
    assert Stream(gateway, body, headers).outcome == stream.outcome
    assert Stream(gateway, body, headers | {"last-event-id": stream.ids[5]}).error is None
    post(gateway, story(tokens=3), bearer(bob))
    assert completion_tokens == 160
    assert team.usage() == {("ada", "tiny"): (1, prompt_tokens, 160), ("bob", "tiny"): (1, prompt_tokens, 3)}


def test_no_key_reaches_anothers_jobs_files_batches_responses_or_cache(team, tiny):
    team.slow_worker()
    gateway = team.stack.gateway(auth=True)
    ada, bob = team.keys(["ada", "bob"], gateway)
    own, other = team.client(gateway, ada), team.client(gateway, bob)

    stream = Stream(gateway, story(tokens=1000), bearer(ada) | {"idempotency-key": "k"}).started()
    file = own.files.create(file=("a.jsonl", b"{}"), purpose="batch")
    batch = own.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")
    response = own.responses.create(model="tiny", input="Hi", max_output_tokens=1)
    things = [f"jobs/{stream.job_id}", f"files/{file.id}", f"responses/{response.id}"]
    reads = [("GET", path) for path in (*things, f"files/{file.id}/content", f"batches/{batch.id}")]
    changes = [*(("DELETE", path) for path in things), ("POST", f"batches/{batch.id}/cancel")]
    for key, calls, status in ((bob, reads + changes, 404), (ada, reads, 200)):
        for method, path in calls:
            assert http.request(method, f"{gateway.url}/v1/{path}", headers=bearer(key)).status_code == status, path
    assert (list(other.files.list()), list(other.batches.list())) == ([], [])
    with pytest.raises(openai.NotFoundError):
        other.responses.create(model="tiny", input="More", previous_response_id=response.id)
    with pytest.raises(openai.NotFoundError):
        other.batches.create(input_file_id=file.id, endpoint="/v1/completions", completion_window="24h")
    resumed = bearer(bob) | {"idempotency-key": "k", "last-event-id": stream.ids[1]}
    assert Stream(gateway, story(tokens=1000), resumed).error["code"] == "cannot_resume"

    usages = [post(gateway, story("a long secret " * 20, 1), bearer(key)).json()["usage"] for key in (ada, bob, ada)]
    assert [bool(usage["prompt_tokens_details"]["cached_tokens"]) for usage in usages] == [False, False, True]


def test_a_key_for_a_model_does_not_open_its_adapters():
    job = GenerateJob(model="base", alias="legal", adapter="legal", dialect="chat", created=0, seed=0)
    check_model(ApiKey("id", models=["legal"]), job)
    with pytest.raises(RequestError, match="may not use legal"):
        check_model(ApiKey("id", models=["base"]), job)
