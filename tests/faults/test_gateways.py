"""A gateway dies or a connection drops; and jobs that are read later."""

import signal

import pytest

from bench.harness.processes import wait_until
from tests.client import Stream, http, joined, outcome, post, story
from tests.faults.conftest import KINDS
from tests.team import bearer

KEY = {"Idempotency-Key": "order-17"}
LATER = {"Prefer": "respond-async"}


def served(fleet):
    return sum(worker.served for worker in fleet.stack.status().workers)


def test_streams_resume_on_another_gateway_after_theirs_is_killed_and_are_generated_once(fleet):
    first, second, _ = fleet.gateway(), fleet.gateway(), fleet.worker()
    keys = [{"Idempotency-Key": f"key {number}"} for number in range(len(KINDS))]
    before = [Stream(first, body, key) for body, key in zip(KINDS, keys, strict=True)]
    for stream in before:
        stream.started()
    first.process.kill()
    for body, key, stream in zip(KINDS, keys, before, strict=True):
        assert not stream.finished().is_complete
        rest = Stream(second, body, key | {"Last-Event-ID": stream.ids[-1]}).finished()
        assert joined(stream.events + rest.events) == fleet.undisturbed(body)
    assert served(fleet) == len(KINDS)


def test_a_stream_resumes_after_any_one_of_its_events(fleet):
    gateway, _ = fleet.gateway(), fleet.worker()
    body = story(None, 4, messages=[{"role": "user", "content": "Hi"}], n=2, seed=None, logprobs=True)
    whole = Stream(gateway, body, KEY).finished()
    assert len(set(whole.ids)) == len(whole.events) > 6
    for position, event_id in enumerate(whole.ids):
        rest = Stream(gateway, body, KEY | {"Last-Event-ID": event_id}).finished()
        assert (rest.events, rest.is_complete) == (whole.events[position + 1 :], True)
    assert served(fleet) == 1


def test_an_unseeded_request_sent_twice_gives_one_reply_but_not_to_another_api_key(fleet):
    gateway, _ = fleet.gateway(), fleet.worker()
    body = story(tokens=30, seed=None)
    left = Stream(gateway, body, KEY, leave_after=2).finished()
    twins = [Stream(gateway, body, KEY) for _ in range(2)]
    assert twins[0].finished().events == twins[1].finished().events
    assert twins[0].events[:2] == left.events
    assert Stream(gateway, body, KEY | {"Authorization": "Bearer other"}).outcome != twins[0].outcome
    again = {"Idempotency-Key": "unstreamed"}
    assert post(gateway, body, again).json() == post(gateway, body, again).json()
    assert served(fleet) == 3


def test_a_key_with_another_body_gets_422_and_an_event_that_the_log_lacks_410(fleet):
    gateway, _, _ = fleet.gateway(), fleet.worker(), fleet.worker(name="other")
    body = story(tokens=5)
    last_id = Stream(gateway, body, KEY).finished().ids[-1]
    for changed in (story(tokens=6), story(tokens=5, model="other")):
        assert Stream(gateway, changed, KEY).finished().response.status_code == 422
    for key, event_id in [
        (KEY, "2-00000bad-0"),
        (KEY, "99-00000000-0"),
        (KEY, "?"),
        ({"Idempotency-Key": "new"}, last_id),
    ]:
        assert Stream(gateway, body, key | {"Last-Event-ID": event_id}).finished().response.status_code == 410
    assert served(fleet) == 1


def test_a_request_that_timed_out_in_the_queue_can_be_tried_again_under_its_key(fleet):
    gateway, worker = fleet.gateway(queue_timeout=0.5), fleet.worker()
    worker.signal(signal.SIGTERM)
    worker.wait()
    assert post(gateway, story(tokens=5), KEY).status_code == 503
    fleet.worker()
    assert outcome(post(gateway, story(tokens=5), KEY).json()) == fleet.undisturbed(story(tokens=5))


@pytest.mark.parametrize("headers", [None, KEY])
def test_the_jobs_of_a_killed_gateway_lapse_whether_running_or_waiting(fleet, headers):
    gateway, _ = fleet.gateway(job_ttl=0.6, resume_grace=0.6), fleet.worker(max_batch=1)
    Stream(gateway, story(tokens=1500), headers).started()
    Stream(gateway, story(tokens=1500))
    wait_until(lambda: fleet.stack.status().waiting)
    gateway.process.kill()
    fleet.assert_clean()


def test_a_stopping_gateway_finishes_short_replies_and_ends_long_ones_with_an_error(fleet):
    gateway, _ = fleet.gateway(shutdown_grace=2), fleet.worker()
    long, short = Stream(gateway, story(tokens=1500)).started(), Stream(gateway, story(tokens=25)).started(1)
    gateway.process.signal(signal.SIGTERM)
    fleet.assert_whole([short], [story(tokens=25)])
    assert long.error["code"] == "shutting_down"
    assert gateway.process.wait() == 0
    assert "Traceback" not in gateway.process.log
    fleet.assert_clean()


def test_an_asynchronous_job_outlives_its_gateway_and_its_result_is_kept_for_the_stated_time(fleet):
    first, second, _ = fleet.gateway(result_ttl=3), fleet.gateway(), fleet.worker()
    accepted = post(first, story(), LATER)
    assert (accepted.status_code, accepted.json()["status"]) == (202, "queued")
    first.process.kill()
    address = second.url + accepted.headers["location"]
    wait_until(lambda: http.get(address).json()["status"] == "running")
    wait_until(lambda: http.get(address).json()["status"] == "completed")
    assert outcome(http.delete(address).json()["result"]) == fleet.undisturbed(story())
    assert 0 < fleet.redis.client.pttl(f"baton:{{tiny}}:job:{accepted.json()['id']}") <= 3000
    fleet.assert_clean()
    assert http.get(address).status_code == 404


def test_a_repeated_asynchronous_request_tells_how_its_job_stands(fleet):
    def repeat(key, tokens):
        answer = post(gateway, story(tokens=tokens), LATER | {"Idempotency-Key": key})
        assert (answer.status_code, answer.headers["location"]) == (202, answer.json()["url"])
        return answer.json()

    gateway, _ = fleet.gateway(), fleet.worker()
    assert repeat("long", 2000)["status"] == "queued"
    wait_until(lambda: repeat("long", 2000)["status"] == "running")
    http.delete(f"{gateway.url}/v1/jobs", headers={"Idempotency-Key": "long"})
    assert repeat("long", 2000)["status"] == "cancelled"
    assert outcome(wait_until(lambda: repeat("short", 3)["result"])) == fleet.undisturbed(story(tokens=3))


def test_a_repeated_asynchronous_request_gets_its_address_though_its_job_cannot_be_read(fleet):
    proxy, headers = fleet.stack.proxy(fleet.redis.port), LATER | {"Idempotency-Key": "long"}
    gateway, _ = fleet.gateway(redis_url=proxy.url), fleet.worker()
    first = post(gateway, story(tokens=2000), headers)
    proxy.drop_reply_to(b"wants_request")
    again = post(gateway, story(tokens=2000), headers)
    assert (again.status_code, again.headers["location"], proxy.num_dropped) == (202, first.headers["location"], 1)


def test_an_asynchronous_job_reports_its_failure_and_survives_an_emptied_redis(fleet):
    gateway, _ = fleet.gateway(), fleet.worker()
    failing, good = (gateway.url + post(gateway, body, LATER).json()["url"] for body in (story("x" * 3000), story()))
    error = wait_until(lambda: http.get(failing).json()["error"])
    assert (error["code"], http.get(failing).json()["status"]) == ("context_length_exceeded", "failed")
    fleet.redis.stop(keep_data=False)
    fleet.redis.start()
    assert outcome(wait_until(lambda: http.get(good).json().get("result"))) == fleet.undisturbed(story())


def test_deleting_a_job_cancels_it_and_tells_its_reader(fleet):
    gateway, _ = fleet.gateway(), fleet.worker()
    stream = Stream(gateway, story(tokens=1500)).started()
    later = post(gateway, story(tokens=1500), LATER).json()["id"]
    for job_id in (stream.job_id, later):
        assert http.delete(f"{gateway.url}/v1/jobs/{job_id}").json()["status"] == "cancelled"
    assert stream.error["code"] == "cancelled"
    assert http.get(f"{gateway.url}/v1/jobs/{later}").json()["status"] == "cancelled"
    wait_until(lambda: not fleet.stack.status().workers[0].kv_pages_used, timeout=2)
    assert fleet.redis.client.xlen("baton:{tiny}:jobs") == 0


@pytest.mark.parametrize("keys", [{}, {"api_keys": "ada,bob"}], ids=["unchecked", "checked"])
def test_a_job_that_no_worker_has_taken_is_cancelled_by_its_idempotency_key_but_only_by_its_own_caller(fleet, keys):
    first, second = fleet.gateway(**keys), fleet.gateway(**keys)
    fleet.worker().signal(signal.SIGSTOP)
    stream, url = Stream(first, story(), KEY | bearer("ada")), f"{second.url}/v1/jobs"
    wait_until(lambda: fleet.redis.client.xlen("baton:{tiny}:jobs"))
    refused = http.delete(url, headers=KEY | bearer("bob"))
    assert (refused.status_code, "may not be queued yet" in refused.text) == (404, True)
    assert "Idempotency-Key" in http.delete(url, headers=bearer("ada")).json()["error"]["message"]
    assert http.delete(url, headers=KEY | bearer("ada")).json()["status"] == "cancelled"
    assert stream.finished().refusal["code"] == "cancelled"
    assert fleet.redis.client.xlen("baton:{tiny}:jobs") == 0


def test_a_stopping_gateway_answers_a_request_that_waits_for_the_first_model(fleet):
    gateway = fleet.gateway(shutdown_grace=0.1)
    stream = Stream(gateway, story())
    # The gateway reads the models once a second, and five times a second more for each request that waits.
    wait_until(lambda: fleet.redis.client.info("commandstats").get("cmdstat_smembers", {"calls": 0})["calls"] > 3)
    gateway.process.signal(signal.SIGTERM)
    assert stream.error["code"] == "shutting_down"


def test_a_stream_can_be_resumed_while_redis_is_full(fleet):
    gateway, _ = fleet.gateway(), fleet.worker()
    before = Stream(gateway, story(), KEY, leave_after=3).finished()
    fleet.redis.client.config_set("maxmemory", 1)
    rest = Stream(gateway, story(), KEY | {"Last-Event-ID": before.ids[-1]}).finished()
    assert joined(before.events + rest.events) == fleet.undisturbed(story())
