"""Redis restarts, forgets, drops replies or fills up, and streams pause and go on."""

import asyncio
import signal
import time

import pytest

from bench.harness.processes import wait_until
from shared.redis.link import TIMEOUT, Link, RedisUnavailableError
from tests.client import Stream, http, post, story
from tests.faults.conftest import KINDS
from tests.faults.test_workers import start


@pytest.mark.parametrize("keep_data", [True, False])
def test_streams_go_on_after_a_restart_and_each_process_logs_one_line_each_way(fleet, keep_data):
    gateway, workers = fleet.gateway(), fleet.workers(2)
    streams = start(gateway, KINDS)
    fleet.redis.stop(keep_data=keep_data)
    refused = post(gateway, story())
    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "redis_unavailable")
    assert [http.get(f"{gateway.url}/{route}").status_code for route in ("health", "ready")] == [200, 503]
    fleet.redis.start()
    streams.append(Stream(gateway, story()))
    fleet.assert_whole(streams, [*KINDS, story()])
    for process in (gateway.process, *workers):
        assert (process.log.count("is unavailable"), process.log.count("is back")) == (1, 1)
    assert fleet.stack.status().count("ready") == 2
    fleet.assert_clean()


def test_an_outage_that_expires_every_key_moves_no_job_and_is_met_with_back_off(fleet):
    def is_a_worker_connected():
        return any(client["name"] == "worker" for client in fleet.redis.client.client_list())

    proxy = fleet.stack.proxy(fleet.redis.port)
    gateway, workers = fleet.gateway(), fleet.workers(2, redis_url=f"{proxy.url}?client_name=worker")
    bodies = [body | {"max_tokens": 250} for body in KINDS[:2]]
    streams = start(gateway, bodies)
    assert is_a_worker_connected()
    proxy.is_refusing = True
    proxy.cut_connections()
    wait_until(lambda: not fleet.redis.client.keys("baton:{tiny}:worker:*"))
    assert not is_a_worker_connected()
    assert proxy.num_refused < 80
    proxy.is_refusing = False
    fleet.assert_whole(streams, bodies)
    assert not any("taking over" in worker.log for worker in workers)


@pytest.mark.parametrize("first_back", ["worker", "gateway"])
def test_streams_go_on_when_redis_returns_without_its_last_writes(fleet, first_back):
    gateway, worker = fleet.gateway(), fleet.worker(worker_ttl=10)
    bodies = [body | {"max_tokens": 150} for body in KINDS]
    streams = start(gateway, bodies)
    fleet.redis.client.save()
    streams[0].started(len(streams[0].events) + 10)
    last_back = gateway.process if first_back == "worker" else worker
    last_back.signal(signal.SIGSTOP)
    fleet.redis.process.kill()
    fleet.redis.start()
    if first_back == "worker":
        wait_until(lambda: worker.log.count("taking over") == len(bodies))
    else:
        wait_until(lambda: fleet.stack.status().waiting == len(bodies))
    last_back.signal(signal.SIGCONT)
    fleet.assert_whole(streams, bodies)
    assert ("goes on as" in gateway.process.log) == (first_back == "worker")
    fleet.assert_clean()


@pytest.mark.parametrize("pattern", ["jobs", "waiting", "job:*", "log:*", "card", "worker:*"])
def test_any_one_kind_of_key_may_be_deleted(fleet, pattern):
    gateway, _ = fleet.gateway(job_ttl=1.5), fleet.worker(max_batch=1)
    running, waiting = Stream(gateway, story()).started(), Stream(gateway, story(tokens=5))
    wait_until(lambda: fleet.stack.status().waiting)
    assert fleet.redis.client.delete(*fleet.redis.client.keys(f"baton:{{tiny}}:{pattern}"))
    fleet.assert_whole([running, waiting], [story(), story(tokens=5)])
    assert post(gateway, story(tokens=1)).status_code == 200
    fleet.assert_clean()


def test_a_gateway_restores_a_card_that_redis_lost_but_not_one_that_was_retired(fleet):
    gateway, worker = fleet.gateway(), fleet.worker()
    card = http.get(f"{gateway.url}/v1/models/tiny").json()
    worker.kill()
    fleet.redis.client.flushall()
    assert http.get(f"{gateway.url}/v1/models/tiny").json() == card
    assert fleet.redis.client.delete("baton:{tiny}:card")
    wait_until(lambda: http.get(f"{gateway.url}/v1/models").json()["data"] == [])


@pytest.mark.parametrize("marker", [b'"max_queue"', b'"likeness"', b'"chunks"', b'"done":true', b'"leases"'])
def test_a_dropped_reply_to_any_script_loses_and_repeats_nothing(fleet, marker):
    proxy = fleet.stack.proxy(fleet.redis.port)
    gateway, worker = fleet.gateway(redis_url=proxy.url), fleet.worker(redis_url=proxy.url)
    assert post(gateway, story(tokens=1)).status_code == 200
    fleet.assert_clean()
    proxy.drop_reply_to(marker)
    fleet.assert_whole([Stream(gateway, story(tokens=30))], [story(tokens=30)])
    assert proxy.num_dropped == 1
    assert fleet.stack.status_of(worker).served == 2
    fleet.assert_clean()


def test_connections_that_go_silent_are_replaced(fleet):
    proxy = fleet.stack.proxy(fleet.redis.port)
    gateway, _ = fleet.gateway(redis_url=proxy.url), fleet.worker()
    stream = Stream(gateway, story()).started()
    proxy.silence_connections()
    fleet.assert_whole([stream], [story()])
    wait_until(lambda: post(gateway, story(tokens=1)).status_code == 200)


def test_cutting_pubsub_again_and_again_leaves_no_gap(fleet):
    gateway, _ = fleet.gateway(), fleet.worker()
    streams, cuts = start(gateway, KINDS), []
    wait_until(lambda: cuts.append(fleet.redis.client.client_kill_filter(_type="pubsub")) or streams[0].is_complete)
    fleet.assert_whole(streams, KINDS)
    assert sum(cuts) > 3


def test_a_paused_gateway_that_redis_disconnects_for_its_backlog_catches_up(fleet, tiny):
    gateway, _ = fleet.gateway(), fleet.stack.worker(tiny, worker_ttl=10, flush_interval=0)
    fleet.redis.client.config_set("client-output-buffer-limit", "pubsub 64kb 64kb 0")
    body = story(tokens=1000, n=16, logprobs=20)
    stream = Stream(gateway, body).started()
    gateway.process.signal(signal.SIGSTOP)
    # A busy worker's chunks are too large to be published, so repeats of the first help to fill the socket.
    client = fleet.redis.client
    [channel] = client.pubsub_channels("baton:*:chunks:*")
    [(_, first)] = client.xrange(channel.replace(":chunks:", ":log:"), count=1)

    def is_cut_off():
        for _ in range(2**18 // len(first["chunk"]) + 1):
            client.publish(channel, first["chunk"])
        return client.info()["client_output_buffer_limit_disconnections"]

    wait_until(is_cut_off)
    gateway.process.signal(signal.SIGCONT)
    fleet.assert_whole([stream], [body | {"logprobs": None}])


def test_a_full_redis_refuses_new_work_while_running_and_waiting_work_finishes(fleet):
    gateway, _ = fleet.gateway(job_ttl=1), fleet.worker(max_batch=len(KINDS))
    streams = [*start(gateway, KINDS), Stream(gateway, story())]
    wait_until(lambda: fleet.stack.status().waiting)
    fleet.redis.client.config_set("maxmemory", 1)
    refused = post(gateway, story())
    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "redis_full")
    fleet.assert_whole(streams, [*KINDS, story()])
    fleet.assert_clean()
    fleet.redis.client.config_set("maxmemory", 0)
    assert post(gateway, story(tokens=1)).status_code == 200


def test_a_stream_ends_with_an_error_if_redis_never_returns(fleet):
    gateway, _ = fleet.gateway(queue_timeout=1), fleet.worker()
    stream = Stream(gateway, story(tokens=900)).started()
    fleet.redis.stop(keep_data=False)
    assert stream.error["code"] == "redis_unavailable"


def test_gateway_and_worker_may_start_before_redis(fleet):
    fleet.redis.stop(keep_data=False)
    gateway, worker = fleet.gateway(), fleet.worker(wait=False)
    worker.wait_for_log("Serving")
    fleet.redis.start()
    fleet.assert_whole([Stream(gateway, story(tokens=5))], [story(tokens=5)])


async def test_calls_that_queue_behind_a_frozen_redis_fail_together(stack, monkeypatch):
    monkeypatch.setattr("shared.redis.link.TIMEOUT", 0.2)
    server = stack.redis()
    link = Link(server.url)
    await link.connect()
    server.process.signal(signal.SIGSTOP)
    async with asyncio.timeout(3):  # One timeout after another would take over 12 s.
        results = await asyncio.gather(*(link.call("PING") for _ in range(2000)), return_exceptions=True)
    assert {type(result) for result in results} == {RedisUnavailableError}
    await link.close()


def test_a_gateway_that_is_paused_while_it_submits_does_not_blame_redis(fleet):
    gateway, _ = fleet.gateway(), fleet.worker(worker_ttl=30)
    fleet.assert_whole([Stream(gateway, story(tokens=1))], [story(tokens=1)])
    fleet.assert_clean()
    fleet.redis.client.client_pause(1000, all=False)
    stream = Stream(gateway, story(tokens=5))
    wait_until(fleet.redis.client.pubsub_channels)
    gateway.process.signal(signal.SIGSTOP)
    time.sleep(TIMEOUT + 1)  # The pause itself is the fault.
    gateway.process.signal(signal.SIGCONT)
    fleet.assert_whole([stream], [story(tokens=5)])


def test_a_scripts_error_is_reported_as_itself_and_not_as_an_outage(stack, tiny):
    redis = stack.redis()
    stack.worker(tiny)
    gateway = stack.gateway()
    redis.client.set("baton:{tiny}:waiting", "not a sorted set")
    refused = post(gateway, story())
    assert (refused.status_code, "WRONGTYPE" in refused.json()["error"]["message"]) == (500, True)
    redis.client.delete("baton:{tiny}:waiting")
    assert post(gateway, story()).is_success
    assert "unavailable" not in gateway.process.log
