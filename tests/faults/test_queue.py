"""Slots, bounds and the spread of work."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse

import pytest

from bench.harness.processes import wait_until
from shared.redis.link import TIMEOUT
from tests.client import Stream, http, outcome, post, story


def open_request(gateway, body, receive_buffer=None):
    connection, content = socket.socket(), json.dumps(body).encode()
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.connect(("127.0.0.1", gateway.port))
    connection.sendall(
        b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (len(content), content)
    )
    return connection


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_frees_its_slot_within_a_second_and_an_abandoned_waiting_job_never_runs(fleet, stream):
    gateway, worker = fleet.gateway(), fleet.worker(max_batch=1, worker_ttl=5)
    running = open_request(gateway, story(tokens=900, stream=stream))
    wait_until(lambda: fleet.stack.status().running == 1)
    waiting = open_request(gateway, story("!crash@0", stream=stream))
    wait_until(lambda: fleet.stack.status().waiting == 1)
    waiting.close()
    wait_until(lambda: fleet.stack.status().waiting == 0, timeout=1)
    running.close()
    closed_at = time.monotonic()
    assert post(gateway, story(tokens=1)).status_code == 200
    assert time.monotonic() - closed_at < 1
    assert worker.poll() is None
    fleet.assert_clean()


def test_failed_and_abandoned_requests_keep_no_slot(fleet):
    gateway, _ = fleet.gateway(), fleet.worker(max_batch=3)
    for body in [story("!raise@2"), story("x" * 3000), story(tokens=900)] * 3:
        Stream(gateway, body, leave_after=4).finished()
    streams = [Stream(gateway, story()) for _ in range(3)]
    wait_until(lambda: all(stream.events for stream in streams))
    assert fleet.stack.status().running == 3
    fleet.assert_whole(streams, [story()] * 3)
    fleet.assert_clean()


def test_five_hundred_requests_leave_redis_as_it_was(fleet, tiny):
    gateway, _ = fleet.gateway(), fleet.stack.worker(tiny, worker_ttl=10)
    of_the_model = {f"baton:{{tiny}}:{name}" for name in ("clocks", "stats", "usage", "usage-days", "ready")}
    keys = set(fleet.redis.client.keys()) | of_the_model | {"baton:open-gateways"}

    def request(number):
        if number % 10:
            assert post(gateway, story(tokens=1)).status_code == 200
        else:
            open_request(gateway, story(tokens=500)).close()

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(request, range(500)))
    fleet.assert_clean()
    days = {f"baton:{{tiny}}:usage:{day}" for day in fleet.redis.client.zrange("baton:{tiny}:usage-days", 0, -1)}
    assert set(fleet.redis.client.keys()) == keys | days
    assert fleet.redis.client.xpending("baton:{tiny}:jobs", "workers")["pending"] == 0
    wait_until(lambda: not fleet.redis.client.pubsub_channels("*chunks*"))


def test_a_full_queue_gets_429_and_a_busy_fleet_a_503_that_says_so(fleet):
    gateway, _ = fleet.gateway(max_queue=2, queue_timeout=1.5), fleet.worker(max_batch=1)
    Stream(gateway, story(tokens=900)).started()
    waiting = [Stream(gateway, story()) for _ in range(2)]
    wait_until(lambda: fleet.stack.status().waiting == 2)
    response = post(gateway, story())
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert fleet.redis.client.xlen("baton:{tiny}:jobs") == 3
    assert http.get(f"{gateway.url}/ready").status_code == 200
    assert [stream.error["code"] for stream in waiting] == ["queue_timeout"] * 2


def test_a_burst_spreads_over_two_idle_workers(fleet):
    gateway, _ = fleet.gateway(), fleet.workers(2)
    streams = [Stream(gateway, story(f"job {number}", 30)) for number in range(16)]
    assert [stream.outcome[2] for stream in streams] == [30] * 16
    served = [worker.served for worker in fleet.stack.status().workers]
    assert sum(served) == 16
    assert max(served) <= 11


def chat(gateway, messages):
    reply = post(gateway, story(None, 4, messages=messages, logit_bias={"64": 100})).json()
    messages += [reply["choices"][0]["message"], {"role": "user", "content": "And then what happened?"}]
    return reply["usage"]


def test_each_turn_of_a_chat_reaches_the_worker_that_holds_its_prefix(fleet):
    gateway, _ = fleet.gateway(), fleet.workers(3)
    messages, reusable = [{"role": "user", "content": "Tell me a story."}], 0
    for _ in range(8):
        usage = chat(gateway, messages)
        assert usage["prompt_tokens_details"]["cached_tokens"] == reusable // 16 * 16
        reusable = usage["total_tokens"] - 1


def test_a_turn_goes_elsewhere_at_once_when_its_worker_is_full(fleet):
    gateway, _ = fleet.gateway(), fleet.worker(max_batch=1)
    messages = [{"role": "user", "content": "Tell me a story."}]
    chat(gateway, messages)
    Stream(gateway, story(tokens=900)).started()
    other = fleet.worker()
    started = time.monotonic()
    chat(gateway, messages)
    assert time.monotonic() - started < 0.45, "it must not wait out the half second that a job is kept for a peer"
    assert fleet.stack.status_of(other).served == 1


def test_an_idle_fleet_stays_listed_and_logs_nothing(fleet):
    gateway, worker = fleet.gateway(), fleet.worker(worker_ttl=1)
    logs, until = (gateway.process.log, worker.log), time.monotonic() + 3
    while time.monotonic() < until:
        assert http.get(f"{gateway.url}/ready").status_code == 200
    assert (gateway.process.log, worker.log) == logs


def test_a_stalled_client_is_served_from_the_log_and_misses_nothing(fleet, tiny):
    gateway, _ = fleet.gateway(job_ttl=0.6), fleet.stack.worker(tiny, worker_ttl=10)
    body = story(tokens=1000, n=24, logprobs=20)
    stalled = open_request(gateway, body | {"stream": True}, receive_buffer=4096)
    [record] = wait_until(lambda: fleet.redis.client.keys("baton:{tiny}:job:*"))
    wait_until(lambda: fleet.redis.client.hget(record, "ended"), timeout=60)
    renewals = fleet.redis.client.info("commandstats")["cmdstat_pexpire"]["calls"]
    wait_until(lambda: fleet.redis.client.info("commandstats")["cmdstat_pexpire"]["calls"] > renewals + 16)
    assert fleet.redis.client.exists(record), "the gateway must not have read to the end on its client's behalf"

    response = HTTPResponse(stalled)
    response.begin()
    texts = [""] * 24
    for line in response.read().split(b"\n\n")[:-2]:
        [choice] = json.loads(line[6:])["choices"]
        texts[choice["index"]] += choice["text"]
    assert texts == [text for text, _ in fleet.undisturbed(body | {"logprobs": None})[0]]
    stalled.close()
    fleet.assert_clean()


def test_a_chunk_too_large_to_publish_arrives_whole(fleet):
    gateway, _ = fleet.gateway(), fleet.worker()
    listener = fleet.redis.client.pubsub(ignore_subscribe_messages=True)
    listener.psubscribe("baton:{tiny}:chunks:*")
    reply = post(gateway, story("x" * 1500, 0, echo=True, logprobs=10)).json()
    assert len(reply["choices"][0]["logprobs"]["tokens"]) == 1500
    assert wait_until(lambda: (message := listener.get_message()) and message["data"] == "2")


def test_a_choice_that_has_ended_frees_its_slot(fleet):
    gateway, _ = fleet.gateway(), fleet.worker(max_batch=2)
    long = Stream(gateway, story(["x" * 2046, "y"], 900)).started()
    assert post(gateway, story(tokens=1)).status_code == 200
    assert not long.is_complete


def test_a_request_that_takes_longer_to_fetch_than_any_one_call_may_still_reaches_its_worker(fleet):
    size, proxy = 8 * 2**20, fleet.stack.proxy(fleet.redis.port)
    proxy.seconds_per_byte = 1.2 * TIMEOUT / size
    fleet.worker(redis_url=proxy.url)
    chat = story(None, 3, messages=[{"role": "user", "content": "Hello"}])
    reply = post(fleet.gateway(), chat | {"chat_template_kwargs": {"unused": "a" * size}})
    assert outcome(reply.json()) == fleet.undisturbed(chat)
