"""What the release stored opens whole."""

import re

from bench.harness.processes import wait_until
from bench.harness.workers import Quirks
from tests.api.batches.test_batches import line, results, submit, wait_for
from tests.client import http, outcome, post, story
from tests.team import bearer

LATER = {"prefer": "respond-async"}


def test_keys_usage_files_batches_responses_and_jobs_of_the_release_open_whole(release, stack, team, tiny):
    def command(*words, **flags):
        process = release.baton(stack, *words, **flags)
        assert process.wait() == 0, process.log
        return process.log

    def job(gateway, accepted):
        return http.get(gateway.url + accepted.headers["location"], headers=bearer(secret)).json()

    def everything(client):
        kept, file = client.responses.retrieve(response.id), client.files.content(batch.input_file_id)
        return kept, file.content, list(client.files.list()), list(client.batches.list())

    worker = release.worker(stack, tiny, Quirks(0.02), max_batch=2, speculate=False, worker_ttl=1.5)
    secret, revoked = (command("keys", "add", name, rpm=999, priority=2).split()[0] for name in ("ann", "bob"))
    command("keys", "revoke", "bob")
    old = release.gateway(stack, auth=True)
    stack.wait_until_ready(worker)
    client = team.client(old, secret)
    asking = {"model": "tiny", "max_output_tokens": 5, "temperature": 0}
    response = client.responses.create(input="One", **asking)
    sequel = client.responses.create(input="Two", previous_response_id=response.id, store=False, **asking)
    finished = post(old, story(tokens=5), bearer(secret) | LATER)
    result = wait_until(lambda: job(old, finished)["result"])
    runner, batch = release.baton(stack, "batch-worker"), submit(client, [line(number, 20) for number in range(24)])
    wait_for(client, batch, lambda batch: batch.request_counts.completed >= 2)
    runner.kill(), worker.kill()
    bodies = [story("queued", 9, n=2), story(None, 9, messages=[{"role": "user", "content": "queued"}])]
    queued = [post(old, body, bearer(secret) | LATER) for body in bodies]
    stored, keys, usage = everything(client), command("keys", "list", json=True), command("usage", json=True)
    assert 2 <= client.batches.retrieve(batch.id).request_counts.completed < 24
    old.process.kill()
    team.redis.stop(keep_data=True)
    team.redis.start()
    assert (team.command("keys", "list", json=True), team.command("usage", json=True)) == (keys, usage)
    team.command("backup", backup := str(stack.folder / "release.backup"))
    copy = stack.redis()
    assert stack.baton("restore", backup, redis_url=copy.url).wait() == 0
    restored = team.client(stack.gateway(auth=True, redis_url=copy.url), secret)
    assert (restored.files.content(batch.input_file_id).content, list(restored.batches.list())) == stored[1::2]

    client = team.client(new := stack.gateway(auth=True), secret)
    assert (everything(client), job(new, finished)["result"]) == (stored, result)
    assert http.get(f"{new.url}/v1/models", headers=bearer(revoked)).status_code == 401

    team.worker(), team.batch_worker()
    lines = results(client, wait_for(client, batch).output_file_id)
    waited = [wait_until(lambda accepted=accepted: job(new, accepted)["result"]) for accepted in queued]
    tokens = sum(one.usage.output_tokens for one in (response, sequel)) + 5 + 24 * 20 + 3 * 9
    assert team.usage()["ann", "tiny"][::2] == (3 + 24 + 2, tokens)
    assert sorted((int(one["custom_id"]), outcome(one["response"]["body"])) for one in lines) == [
        (number, outcome(post(new, story(f"é {number}", 20), bearer(secret)).json())) for number in range(24)
    ]
    assert list(map(outcome, waited)) == [outcome(post(new, body, bearer(secret)).json()) for body in bodies]
    again = client.responses.create(input="Two", previous_response_id=response.id, **asking)
    assert (again.output_text, again.usage.input_tokens) == (sequel.output_text, sequel.usage.input_tokens)


def test_a_gateway_and_the_command_of_the_release_work_with_a_rotated_key(release, stack, team):
    def statuses(gateway, *secrets):
        return [http.get(f"{gateway.url}/v1/models", headers=bearer(one)).status_code for one in secrets]

    def rotate(overlap):
        return re.search(r"sk-\S+", team.command("keys", "rotate", "ann", overlap=overlap))[0]

    old, new = release.gateway(stack, auth=True), stack.gateway(auth=True)
    first = team.key("ann", old, new, tokens_per_day=5, expires="1d")
    second, third = rotate("1s"), rotate("1h")
    wait_until(
        lambda: statuses(old, first, second, third) == statuses(new, first, second, third) == [401, 200, 200], 10
    )
    assert release.baton(stack, "keys", "revoke", "ann").wait() == 0
    wait_until(lambda: statuses(new, second, third) == [401, 401], 5)


def test_batch_workers_of_both_versions_share_a_batch_and_count_each_line_once(release, stack, team):
    team.slow_worker(max_batch=4, worker_ttl=10)
    client = team.client(stack.gateway())
    runners = [release.baton(stack, "batch-worker"), team.batch_worker()]
    for runner in runners:
        runner.wait_for_log("Running batches")
    batches = [submit(client, [line(number, 10) for number in range(16)]) for _ in range(3)]
    for batch in batches:
        lines = results(client, wait_for(client, batch).output_file_id)
        assert sorted(int(one["custom_id"]) for one in lines) == list(range(16))
    assert team.usage()["anyone", "tiny"][::2] == (48, 480)
