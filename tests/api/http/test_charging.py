"""A key is charged the tokens that usage counts, whatever becomes of the client, the gateway or Redis."""

import json
import signal
import socket

import pytest

from bench.harness.processes import wait_until
from bench.harness.workers import Quirks
from tests.client import http, post, story
from tests.team import bearer


def spent(client):
    return sum(int(client.get(key)) for key in client.keys("baton:limits:*:spent:????-??"))


def used(client):
    return sum(int(count) for name, count in client.hgetall("baton:{tiny}:usage").items() if "tokens" in name)


def wait_until_charged(client, at_least):
    wait_until(lambda: used(client) >= at_least and not client.xlen("baton:{tiny}:jobs"))
    wait_until(lambda: not client.exists("baton:{tiny}:owed"), 10)
    assert spent(client) == used(client)


def test_an_idempotency_key_that_is_used_again_is_charged_again_and_a_replay_is_not(team):
    team.worker()
    gateway, redis = team.stack.gateway(auth=True, result_ttl=1, resume_grace=0.1, job_ttl=1.5), team.redis.client
    headers = bearer(team.key("ada", gateway, tokens_per_month=100, concurrency=2)) | {"idempotency-key": "k"}
    assert [post(gateway, story("a", 60), headers).status_code for _ in range(2)] == [200, 200]
    assert post(gateway, story("b", 60), headers).status_code == 422
    wait_until(lambda: post(gateway, story("b", 60), headers).is_success, 10)
    wait_until_charged(redis, 120)
    wait_until(lambda: not redis.keys("baton:limits:*:open"), 1)
    assert wait_until(lambda: (code := post(gateway, story("c"), headers).status_code) != 422 and code, 10) == 429


def test_a_job_that_expires_while_its_replay_is_on_the_way_is_not_run_again_beyond_the_budget(team):
    team.worker()
    gateway, redis = team.stack.gateway(auth=True), team.redis.client
    headers = bearer(team.key("ada", gateway, tokens_per_month=50)) | {"idempotency-key": "k"}
    job_id = post(gateway, story(), headers).headers["x-request-id"]
    wait_until_charged(redis, 60)

    proxy = team.stack.proxy(team.redis.port)
    late = team.stack.gateway(auth=True, redis_url=proxy.url)
    assert wait_until(lambda: post(late, story(), headers).is_success)
    proxy.before_passing(b'"max_queue"', lambda: redis.delete(*redis.keys(f"baton:{{tiny}}:*{job_id}*")))
    assert post(late, story(), headers).status_code == 429
    assert not redis.keys(f"baton:{{tiny}}:*{job_id}*")


def test_another_try_after_a_timeout_in_the_queue_counts_as_a_request_and_keeps_no_place(team):
    gateway, worker = team.stack.gateway(auth=True, queue_timeout=0.3), team.worker()
    worker.signal(signal.SIGTERM)
    worker.wait()
    headers = bearer(team.key("ada", gateway, requests_per_minute=2, concurrency=1)) | {"idempotency-key": "k"}
    for status in (503, 503, 429):
        assert post(gateway, story(), headers).status_code == status
        wait_until(lambda: not team.redis.client.keys("baton:limits:*:open"), 5)


def test_a_try_that_is_refused_leaves_the_place_of_its_twin(team):
    proxy, redis, worker = team.stack.proxy(team.redis.port), team.redis.client, team.worker()
    gateway, late = team.stack.gateway(auth=True), team.stack.gateway(auth=True, redis_url=proxy.url, queue_timeout=0.3)
    worker.signal(signal.SIGTERM)
    worker.wait()
    headers = bearer(team.key("ada", gateway, late, requests_per_minute=2, concurrency=2)) | {"idempotency-key": "k"}
    assert post(late, story(), headers).status_code == 503
    wait_until(lambda: not redis.keys("baton:limits:*:open"), 5)
    proxy.before_passing(b'"admit"', lambda: post(gateway, story(), headers | {"prefer": "respond-async"}))
    assert post(late, story(), headers).status_code == 429
    late.process.signal(signal.SIGTERM)  # It finishes its cleanups first.
    late.process.wait()
    assert [redis.zcard(key) for key in redis.keys("baton:limits:*:open")] == [1]


def test_a_stream_that_nobody_reads_is_charged_in_full_while_its_socket_is_open(team):
    team.worker(Quirks(is_free=True), worker_ttl=10)
    gateway = team.stack.gateway(auth=True)
    secret = team.key("ada", gateway, tokens_per_month=1000)
    body = json.dumps(story(tokens=1000, n=8, stream=True))
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        client.connect(("127.0.0.1", gateway.port))
        head = f"authorization: Bearer {secret}\r\nidempotency-key: k\r\ncontent-length: {len(body)}"
        client.sendall(f"POST /v1/completions HTTP/1.1\r\nhost: x\r\n{head}\r\n\r\n{body}".encode())
        wait_until_charged(team.redis.client, 8000)
        assert post(gateway, story(), bearer(secret)).json()["error"]["code"] == "insufficient_quota"


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_job_that_outlives_its_gateway_is_charged_by_the_next_on_a_cluster_too(stack, tiny, ending):
    redis = stack.redis(config="cluster-enabled yes\ncluster-announce-ip 127.0.0.1")
    redis.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    wait_until(lambda: "ok" in str(redis.client.execute_command("CLUSTER", "INFO"))[:30])
    adding = stack.baton("keys", "add", "ada", redis_url=redis.url, tokens_per_month=1000)
    headers = bearer(adding.wait_for_log(r"(sk-baton-\w+)\n")[1]) | {"prefer": "respond-async"}
    stack.worker(tiny, Quirks(step_seconds=0.02), speculate=False)
    gateway = stack.gateway(auth=True, shutdown_grace=0)
    assert post(gateway, story(tokens=100), headers).status_code == 202
    wait_until(lambda: used(redis.client))
    gateway.process.signal(ending)
    gateway.process.wait()
    wait_until(lambda: used(redis.client) > 100)
    assert spent(redis.client) < 100
    stack.gateway(auth=True), stack.gateway(auth=True)
    wait_until_charged(redis.client, 100)


def test_a_charge_that_redis_refuses_halfway_is_made_later_and_once(team):
    team.slow_worker()
    gateway, redis = team.stack.gateway(auth=True), team.redis.client
    headers = bearer(team.key("ada", gateway, tokens_per_month=1000))
    [key_id] = [json.loads(text)["id"] for text in redis.hvals("baton:keys")]
    redis.set(paid := f"baton:limits:{{{key_id}}}:paid", "of the wrong type")
    assert post(gateway, story(tokens=20), headers).is_success
    wait_until(lambda: key_id not in redis.hkeys("baton:{tiny}:owed"))
    bills = redis.hgetall("baton:{tiny}:owed")
    assert (sum(map(int, bills.values())), spent(redis)) == (used(redis), 0)
    redis.delete(paid)
    wait_until_charged(redis, 20)
    redis.hset("baton:{tiny}:owed", mapping=bills)  # As if their collector had died before deleting them.
    wait_until_charged(redis, 20)


def test_the_request_after_one_that_spent_the_budget_is_refused_in_each_dialects_own_words(team):
    team.worker()
    gateway = team.stack.gateway(auth=True)
    headers = bearer(team.key("ada", gateway, tokens_per_month=5))
    assert [post(gateway, story(tokens=5), headers).status_code for _ in range(2)] == [200, 429]
    for route in ("worker_generate", "worker_generate_stream"):
        frame = http.post(f"{gateway.url}/{route}", json={"model": "tiny", "prompt": "a"}, headers=headers).text
        assert json.loads(frame.rstrip("\0"))["error_code"] == 42902


def test_a_key_without_a_limit_on_tokens_runs_up_no_bills(team):
    team.worker()
    gateway = team.stack.gateway(auth=True)
    assert post(gateway, story(tokens=5), bearer(team.key("ada", gateway, rpm=5))).is_success
    assert team.redis.client.keys("*:owed") + team.redis.client.keys("*:paid") == []
