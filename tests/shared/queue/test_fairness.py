"""Whose job goes next."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from bench.harness.processes import wait_until
from tests.client import Stream, http, post, story
from tests.team import bearer

ASYNC = {"prefer": "respond-async"}


@pytest.fixture(autouse=True)
def known_model(team):
    """Jobs can then queue before there is a worker."""
    worker = team.worker()
    worker.signal(signal.SIGTERM)
    worker.wait()


def queue(gateway, count, headers, **fields):
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda _: post(gateway, story(tokens=25, **fields), ASYNC | headers), range(count))
        return [reply.json()["url"] for reply in replies]


@pytest.mark.parametrize("told_apart_by", ["key", "user", "header"])
def test_behind_another_users_500_requests_a_first_token_waits_for_one_of_them_to_end(team, told_apart_by):
    gateway = team.stack.gateway(api_keys="one,two")
    queue(gateway, 500 if told_apart_by == "key" else 50, bearer("one"))
    assert team.redis.client.xlen("baton:{tiny}:jobs") == (500 if told_apart_by == "key" else 50)
    team.slow_worker(max_batch=2, worker_ttl=10)

    def num_ended():
        return int(team.redis.client.hget("baton:{tiny}:stats", "ended:completed") or 0)

    before = wait_until(num_ended)
    headers = {"key": bearer("two"), "header": {"x-openwebui-user-id": "ada"}}.get(told_apart_by, {})
    fields = {"user": "ada"} if told_apart_by == "user" else {}
    Stream(gateway, story(tokens=1000, **fields), bearer("one") | headers).started(1)
    # Each of the two places ends one request in the time that a request takes.
    assert num_ended() - before <= 2 * 2


def test_users_take_turns_and_a_higher_priority_goes_before_all(team):
    gateway = team.stack.gateway(auth=True)
    keys = {"a": team.key("a", gateway), "b": team.key("b", gateway), "!": team.key("c", gateway, priority=1)}
    owners = {url.rpartition("/")[2]: name for name, key in keys.items() for url in queue(gateway, 3, bearer(key))}
    with team.redis.client.pubsub(ignore_subscribe_messages=True) as chunks:
        chunks.psubscribe("baton:{tiny}:chunks:*")
        team.worker(max_batch=1, worker_ttl=10)
        order = {}
        for message in chunks.listen():
            job_id = message["channel"].rpartition(":")[2]
            if len(order := order | {job_id: owners[job_id]}) == len(owners):
                break
    assert "".join(order.values()) == "!!!ababab"
    assert http.get(f"{gateway.url}/v1/jobs/{next(iter(order))}", headers=bearer(keys["!"])).json()["result"]


def test_requests_that_were_cancelled_cost_their_user_no_turns(team):
    gateway = team.stack.gateway(api_keys="one,two")
    queue(gateway, 10, bearer("two"))
    for url in queue(gateway, 10, bearer("one")):
        http.delete(gateway.url + url, headers=bearer("one"))
    [url] = queue(gateway, 1, bearer("one"))
    entry = team.redis.client.hget(f"baton:{{tiny}}:job:{url.rpartition('/')[2]}", "entry")
    assert team.redis.client.zrank("baton:{tiny}:waiting", entry) <= 1
