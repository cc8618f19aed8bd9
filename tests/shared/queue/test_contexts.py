"""Which of a model's workers a job waits for."""

from types import SimpleNamespace

import pytest

from shared.jobs import GenerateJob
from shared.queue.contexts import ABSENCE_MS, RELOAD_MS, Contexts
from shared.queue.job_queue import JobQueue, Retention
from shared.redis.link import Link, RedisUnavailableError

LONG, SHORT = "2048 weights ", "150 other tuned"


def test_a_sort_is_awaited_for_a_minute_or_for_ten_while_a_worker_loads_even_if_redis_forgets_it():
    contexts = Contexts()
    contexts.learn(1000, {LONG: "2000", SHORT: "1e9"})
    assert [contexts.longest(), contexts.longest("tuned"), contexts.longest(None, "other")] == [2048, 150, 150]
    for now, found, longest in (
        (1999 + ABSENCE_MS, {}, 2048),
        (2000 + ABSENCE_MS, {LONG: "1500"}, 150),
        (1999 + RELOAD_MS, {"loading": "1e9"}, 2048),
        (2000 + RELOAD_MS, {}, 150),
    ):
        contexts.learn(now, found)
        assert contexts.longest() == longest
    assert contexts.lapses_at.keys() == {SHORT, "loading"}


async def test_the_time_that_redis_is_away_does_not_count_as_a_workers_absence(stack, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("shared.queue.contexts.time", clock)
    queue = JobQueue(link := Link((redis := stack.redis()).url), "m")
    now = redis.client.time()[0] * 1000
    redis.client.zadd("baton:{m}:contexts", {LONG: now, "4096 gone ": now - ABSENCE_MS})
    await queue.sync_contexts()
    redis.stop(keep_data=False)
    clock.monotonic = lambda: 3600
    with pytest.raises(RedisUnavailableError):
        await queue.sync_contexts()
    await link.close()
    assert queue.contexts.longest() == 2048
    for later, longest in ((ABSENCE_MS - 1, 2048), (ABSENCE_MS, 0)):
        queue.contexts.learn(now + 3_600_000 + later, {})
        assert queue.contexts.longest() == longest


@pytest.mark.parametrize("with_job", [False, True])
async def test_a_gateway_gives_an_emptied_redis_the_contexts_back_on_its_own_or_with_a_job(stack, with_job):
    queue = JobQueue(link := Link((redis := stack.redis()).url), "m")
    redis.client.zadd("baton:{m}:contexts", {LONG: (now := redis.client.time()[0] * 1000)})
    await queue.sync_contexts()
    redis.client.flushall()
    job = GenerateJob(model="m", dialect="completions", created=0, seed=0, prompts=["Hello"])
    await (queue.submit("id", job, Retention(60_000), 1) if with_job else queue.sync_contexts())
    await link.close()
    assert redis.client.zrange("baton:{m}:contexts", 0, -1, withscores=True) == [(LONG, now)]
