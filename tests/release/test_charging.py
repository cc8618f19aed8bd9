"""A worker of the release meters nothing, so the gateway makes up for it."""

from bench.harness.processes import wait_until
from tests.api.batches.test_batches import line, submit, wait_for
from tests.api.http.test_charging import spent, used
from tests.client import post, story
from tests.team import bearer


def test_an_older_workers_tokens_are_charged_once(team, tiny, release):
    team.stack.wait_until_ready(release.worker(team.stack, tiny))
    team.batch_worker()
    gateway, redis = team.stack.gateway(auth=True), team.redis.client
    secret = team.key("ada", gateway, tokens_per_month=10**6)
    for headers in ({"idempotency-key": "k"}, {"idempotency-key": "k"}, {}):
        assert post(gateway, story(tokens=10), bearer(secret) | headers).is_success
    client = team.client(gateway, secret)
    wait_for(client, submit(client, [line(0, 10)]))
    wait_until(lambda: not redis.exists("baton:{tiny}:owed"))
    assert spent(redis) == used(redis) > 30
