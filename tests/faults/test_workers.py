"""A worker dies, stops, freezes or misbehaves, and its clients read on."""

import signal
import time

import pytest

from bench.harness.checkpoints import write_tiny
from bench.harness.processes import wait_until
from bench.harness.workers import Quirks
from tests.client import Stream, http, post, story
from tests.faults.conftest import KINDS, SLOW
from tests.worker.engine.support import HYBRIDS


def start(gateway, bodies):
    streams = [Stream(gateway, body) for body in bodies]
    return [stream.started() for stream in streams]


def test_a_killed_workers_replies_go_on_without_waiting_for_its_ttl_though_the_other_worker_is_full(fleet):
    gateway, survivor = fleet.gateway(), fleet.worker(max_batch=1)
    blocker = Stream(gateway, story(tokens=250)).started()
    victim = fleet.worker(worker_ttl=600)
    streams = start(gateway, KINDS)
    assert fleet.stack.status_of(victim).running == len(KINDS)
    victim.kill()
    fleet.assert_whole([*streams, blocker], [*KINDS, story(tokens=250)])
    assert survivor.log.count("taking over") == len(KINDS)
    fleet.assert_clean()


def test_replies_go_on_without_waiting_for_a_ttl_when_both_watchers_are_killed_together(fleet):
    gateway, watchers = fleet.gateway(), fleet.workers(2, worker_ttl=600)
    bodies = [body | {"max_tokens": 200} for body in KINDS[:2]]
    streams = start(gateway, bodies)
    wait_until(lambda: fleet.redis.client.exists("baton:{tiny}:watcher:1", "baton:{tiny}:watcher:2") == 2)
    fleet.worker(worker_ttl=600)
    for worker in watchers:
        worker.signal(signal.SIGKILL)
    fleet.assert_whole(streams, bodies)


def test_a_worker_that_only_loses_its_subscription_keeps_its_jobs(fleet):
    gateway, workers = fleet.gateway(), fleet.workers(2, worker_ttl=600)
    bodies = [body | {"max_tokens": 250} for body in KINDS[:3]]
    streams = [stream.started(80) for stream in start(gateway, bodies)]
    ids = [one["id"] for one in fleet.redis.client.client_list(_type="pubsub") if one["sub"] == "1"]
    fleet.redis.client.client_kill_filter(_id=ids[0])
    fleet.assert_whole(streams, bodies)
    assert not any("taking over" in worker.log for worker in workers)


def test_a_reply_waits_for_the_only_worker_to_be_replaced_far_longer_than_its_ttl(fleet):
    gateway, first = fleet.gateway(job_ttl=0.6), fleet.worker()
    streams = start(gateway, KINDS)
    first.kill()
    wait_until(lambda: not fleet.stack.status().workers)
    assert http.get(f"{gateway.url}/ready").status_code == 503
    assert [model["id"] for model in http.get(f"{gateway.url}/v1/models").json()["data"]] == ["tiny"]
    fleet.worker()
    fleet.assert_whole(streams, KINDS)
    fleet.assert_clean()


def test_a_hybrids_replies_are_the_same_after_a_takeover_greedy_or_seeded(stack, tmp_path):
    """The recurrent state dies with the worker. The next builds it again from the tokens, in steps of another size."""
    hybrid = write_tiny(tmp_path / "hybrid", "qwen3_5_text", **HYBRIDS["qwen3_5_text"])
    stack.redis()
    gateway, victim = stack.gateway(), stack.worker(hybrid, SLOW, worker_ttl=600, hang_timeout=600)
    prompt = "Once upon a time, " * 4
    bodies = [story(prompt, 120, temperature=0), story(prompt, 120), story(f"{prompt}a ferry", 120, n=2, top_p=0.9)]
    expected = [stream.outcome for stream in start(gateway, bodies)]
    streams = [stream.started(10) for stream in start(gateway, bodies)]
    victim.signal(signal.SIGUSR1)  # It makes no more tokens, however long the survivor takes to start.
    survivor = stack.worker(hybrid, worker_ttl=600, max_step_tokens=24)
    assert {(worker.engine, worker.path) for worker in stack.status().workers} == {("batching", "fused")}
    victim.kill()
    assert [stream.outcome for stream in streams] == expected
    assert survivor.log.count("taking over") == len(bodies)


def test_a_real_models_reply_is_the_same_after_a_takeover_even_in_bfloat16(stack, smol):
    stack.redis()
    workers = [stack.worker(smol, dtype="bfloat16", worker_ttl=3) for _ in range(2)]
    gateway = stack.gateway()
    body = story(None, 80, messages=[{"role": "user", "content": "Tell me a story."}], temperature=0.9)
    expected = Stream(gateway, body).outcome
    stream = Stream(gateway, body).started(10)
    max(workers, key=lambda worker: stack.status_of(worker).running).kill()
    assert stream.outcome == expected
    assert sum(worker.log.count("taking over") for worker in workers) == 1


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_no_job_is_orphaned_by_a_worker_that_stops_just_as_it_takes_them(fleet, how):
    gateway, workers = fleet.gateway(), fleet.workers(2, max_batch=4)
    bodies = [story(f"job {number}", 20) for number in range(20)]
    streams = [Stream(gateway, body) for body in bodies]
    wait_until(lambda: fleet.stack.status_of(workers[0]).running)
    workers[0].signal(how)
    fleet.assert_whole(streams, bodies)
    fleet.assert_clean()


@pytest.mark.parametrize("how", ["SIGTERM", "baton drain"])
def test_a_draining_worker_hands_over_within_a_second_and_exits(fleet, how):
    gateway, leaver = fleet.gateway(), fleet.worker(worker_ttl=30)
    bodies = [body | {"max_tokens": 200} for body in KINDS[:2]]
    streams = start(gateway, bodies)
    successor = fleet.worker(worker_ttl=30, max_batch=1)
    if how == "SIGTERM":
        leaver.signal(signal.SIGTERM)
    else:
        assert fleet.stack.baton("drain", fleet.stack.status_of(leaver).id, redis_url=fleet.redis.url).wait() == 0
    assert leaver.wait() == 0
    assert [worker.pid for worker in fleet.stack.status().workers] == [successor.pid]
    assert fleet.redis.client.hget(f"baton:{{tiny}}:job:{streams[0].job_id}", "strikes") == "0"
    fleet.assert_whole(streams, bodies)
    assert successor.log.count("taking over") == 2
    assert max(stream.longest_pause for stream in streams) < 1


def test_a_draining_worker_without_a_peer_finishes_its_jobs_and_takes_no_more(fleet):
    gateway, worker = fleet.gateway(), fleet.worker()
    streams = start(gateway, KINDS)
    worker.signal(signal.SIGTERM)
    worker.wait_for_log("Draining")
    late = Stream(gateway, story())
    fleet.assert_whole(streams, KINDS)
    assert worker.wait() == 0
    assert not late.events
    fleet.worker()
    fleet.assert_whole([late], [story()])


def test_a_drain_ends_at_its_deadline_and_leaves_the_job_for_a_later_worker(fleet):
    gateway, worker = fleet.gateway(), fleet.worker(drain_timeout=0.2)
    stream = Stream(gateway, story(tokens=150)).started()
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert fleet.stack.status().waiting == 1
    fleet.worker()
    fleet.assert_whole([stream], [story(tokens=150)])


def test_a_worker_that_wakes_from_a_pause_writes_nothing_to_the_jobs_it_lost_and_rejoins(fleet):
    gateway, sleeper = fleet.gateway(), fleet.worker(hang_timeout=1)
    bodies = [body | {"max_tokens": 200} for body in KINDS[:2]]
    streams = start(gateway, bodies)
    other = fleet.worker()
    sleeper.signal(signal.SIGSTOP)
    wait_until(lambda: other.log.count("taking over") == 2)
    assert fleet.stack.status_of(sleeper) is None
    sleeper.signal(signal.SIGCONT)
    fleet.assert_whole(streams, bodies)
    assert (fleet.stack.status_of(sleeper).served, fleet.stack.status_of(other).served) == (0, 2)
    fleet.assert_clean()
    other.kill()
    fleet.assert_whole([Stream(gateway, story(tokens=5))], [story(tokens=5)])


def test_a_hung_engine_loses_its_key_and_its_jobs_and_exits(fleet):
    gateway, hung = fleet.gateway(), fleet.worker(hang_timeout=1)
    streams = start(gateway, KINDS)
    hung.signal(signal.SIGUSR1)
    fleet.worker()
    assert hung.wait() == 1
    assert "made no progress for 1 s" in hung.log
    fleet.assert_whole(streams, KINDS)
    assert fleet.stack.status_of(hung) is None


def test_a_hang_that_stops_every_thread_still_ends_the_process(fleet):
    gateway, worker = fleet.gateway(), fleet.worker(hang_timeout=1)
    Stream(gateway, story("!spin@0"))
    assert worker.wait() == -signal.SIGVTALRM
    assert "in step" in worker.log


def test_a_long_load_and_a_long_prefill_are_no_hang_and_no_timeout(stack, smol):
    stack.redis()
    gateway = stack.gateway(queue_timeout=0.8)
    worker = stack.worker(smol, Quirks(load_seconds=2), wait=False, hang_timeout=1, max_step_tokens=4096, worker_ttl=3)
    wait_until(lambda: stack.status().count("loading"))
    assert stack.status().workers[0].progress
    started = time.monotonic()
    stream = Stream(gateway, story(list(range(100, 1100)), 2))
    stack.wait_until_ready(worker)
    ready = time.monotonic()
    assert stream.outcome[1:] == (1000, 2)
    assert min(ready - started, stream.times[0] - ready) > 1, "load and prefill must each outlast the timeouts"


@pytest.mark.parametrize(("fault", "cause"), [("!raise@0", "a kernel failed"), ("!oom@9", "out of memory")])
def test_a_step_that_raises_fails_only_the_request_at_fault(fleet, fault, cause):
    gateway, worker = fleet.gateway(), fleet.worker()
    streams = start(gateway, KINDS)
    error = Stream(gateway, story(fault)).error
    assert (error["code"], cause in error["message"]) == ("generation_failed", True)
    fleet.assert_whole([*streams, Stream(gateway, story(tokens=5))], [*KINDS, story(tokens=5)])
    assert worker.poll() is None
    fleet.assert_clean()


def test_a_worker_whose_every_step_raises_exits_and_blames_no_request(fleet):
    gateway, broken = fleet.gateway(), fleet.worker()
    streams = start(gateway, KINDS)
    broken.signal(signal.SIGUSR2)
    assert broken.wait() == 1
    assert fleet.stack.status_of(broken).error == "The model cannot generate: the device is lost."
    fleet.worker()
    fleet.assert_whole(streams, KINDS)


def test_a_job_that_kills_each_worker_ends_in_dead_and_its_batch_mates_finish(fleet):
    gateway, worker = fleet.gateway(), fleet.worker(worker_ttl=0.8)
    streams = start(gateway, KINDS)
    poison, deaths = Stream(gateway, story("!crash@0")), 0
    while wait_until(lambda: worker.poll() or poison.is_complete or poison.refusal) == -signal.SIGKILL:  # noqa: B023
        deaths += 1
        worker = fleet.worker(worker_ttl=0.8, wait=False)
    assert (poison.error["code"], deaths) == ("job_killed_workers", 3)
    [(_, letter)] = fleet.redis.client.xrange("baton:{tiny}:dead")
    assert letter["job"] == poison.job_id
    fleet.assert_whole(streams, KINDS)
    fleet.assert_clean()


def test_no_reply_mixes_two_models(fleet, tmp_path):
    gateway, old = fleet.gateway(queue_timeout=3), fleet.worker()
    stream = Stream(gateway, story(tokens=300)).started()
    fleet.stack.worker(write_tiny(tmp_path / "retrained", seed=1), SLOW)
    old.kill()
    assert stream.error["code"] == "model_changed"
    [(expected, _)], *_ = fleet.undisturbed(story(tokens=300))
    assert expected.startswith("".join(event["choices"][0]["text"] for event in stream.events[:-1]))
    assert post(gateway, story(tokens=5)).status_code == 200


def test_during_a_change_of_weights_a_reply_moves_to_a_worker_that_has_the_old_ones(fleet, tmp_path):
    gateway, leaver = fleet.gateway(), fleet.worker()
    stream = Stream(gateway, story(tokens=250)).started()
    new = fleet.stack.worker(write_tiny(tmp_path / "retrained", seed=1), SLOW)
    leaver.signal(signal.SIGTERM)
    leaver.wait_for_log("Draining")
    twin = fleet.worker()
    fleet.assert_whole([stream], [story(tokens=250)])
    assert ("taking over" in twin.log, "taking over" in new.log) == (True, False)


def test_a_request_sent_before_any_worker_exists_is_served_when_one_comes(fleet):
    stream = Stream(fleet.gateway(), story(tokens=5))
    fleet.worker()
    fleet.assert_whole([stream], [story(tokens=5)])


def test_a_killed_worker_is_not_called_busy_while_its_key_lasts(fleet):
    gateway, worker = fleet.gateway(queue_timeout=0.7), fleet.worker(worker_ttl=600)
    wait_until(lambda: fleet.redis.client.exists("baton:{tiny}:ready"))
    channel = f"baton:{{tiny}}:doorbell:{fleet.stack.status_of(worker).id}"
    worker.kill()
    wait_until(lambda: not fleet.redis.client.pubsub_channels(channel))
    assert post(gateway, story()).json()["error"]["code"] == "no_worker"
    assert fleet.stack.status_of(worker).state == "ready"


def test_without_a_worker_a_request_ends_at_the_queue_timeout_with_a_503_that_says_so(fleet):
    gateway = fleet.gateway(queue_timeout=0.7)

    def assert_refused():
        started = time.monotonic()
        response = post(gateway, story(stream=True))
        assert (response.status_code, response.json()["error"]["code"]) == (503, "no_worker")
        assert "No worker for tiny" in response.text
        assert time.monotonic() - started >= 0.7

    assert_refused()
    worker = fleet.worker()
    stream = Stream(gateway, story(tokens=300)).started()
    worker.signal(signal.SIGSTOP)
    assert stream.error["code"] == "no_worker"
    assert stream.is_complete
    assert_refused()
    fleet.assert_clean()
