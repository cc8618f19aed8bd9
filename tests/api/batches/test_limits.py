"""A batch is held to its key, and an admin can see and stop any batch or job."""

import json
import time

import pytest

from api.http.access import Estimate, Limiter
from bench.harness.processes import wait_until
from shared.api_keys import ApiKey
from shared.errors import RequestError
from shared.redis.link import Link
from tests.api.batches.test_batches import line, results, submit, wait_for
from tests.api.http.test_key_admin import admin_of, changes
from tests.client import Stream, http, post, story
from tests.team import bearer


class Fleet:
    def __init__(self, team, worker, **limits):
        worker(max_batch=64, worker_ttl=10)
        self.runner, self.gateway = team.batch_worker(), team.stack.gateway(auth=True, api_keys="given")
        self.admin = admin_of(team, self.gateway)
        self.secret = self.admin("POST", "keys", {"name": "ada"} | limits).json()["secret"]
        self.client = team.client(self.gateway, self.secret)

    def edit(self, **fields):
        assert self.admin("PATCH", "keys/ada", fields).is_success

    def seen(self, batch):
        return self.admin("GET", f"batches/{batch.id}").json()


def used(team):
    return sum(
        int(count) for name, count in team.redis.client.hgetall("baton:{tiny}:usage").items() if "tokens" in name
    )


def test_a_key_of_200_tokens_a_minute_gets_no_more_through_a_batch_which_waits_and_goes_on_once_that_is_raised(team):
    fleet = Fleet(team, team.worker, tokens_per_minute=200)
    batch = submit(fleet.client, [line(number, 280 if number < 2 else 2) for number in range(64)])
    wait_for(fleet.client, batch, lambda batch: batch.request_counts.completed)
    # Another key's batch has the batch worker in between, so this one has been taken up again after it.
    given = team.client(fleet.gateway, "given")
    other = wait_for(given, submit(given, [line(0)]))
    assert other.status == "completed"
    waiting = fleet.client.batches.retrieve(batch.id)
    assert (waiting.status, waiting.request_counts.completed, waiting.request_counts.failed) == ("in_progress", 1, 0)
    assert used(team) - other.usage.total_tokens == waiting.usage.total_tokens < 300
    assert "200 tokens a minute" in post(fleet.gateway, story(), bearer(fleet.secret)).text

    fleet.edit(tokens_per_minute=10**7)
    assert wait_for(fleet.client, batch).request_counts.to_dict() == {"total": 64, "completed": 64, "failed": 0}


def test_a_batch_keeps_to_requests_a_minute_and_to_concurrency_and_leaves_room_for_live_requests(team):
    fleet = Fleet(team, team.slow_worker, requests_per_minute=20, concurrency=4)
    started, batch = time.monotonic(), submit(fleet.client, [line(number, 10) for number in range(40)])
    at_once = set()

    def has_used_its_half(batch):
        at_once.add(team.redis.client.xlen("baton:{tiny}:jobs"))
        return batch.request_counts.completed >= 10

    wait_for(fleet.client, batch, has_used_its_half)
    assert max(at_once) == 2
    assert all(
        stream.outcome for stream in [Stream(fleet.gateway, story(tokens=20), bearer(fleet.secret)) for _ in "ab"]
    )
    counts = fleet.client.batches.retrieve(batch.id).request_counts
    assert (counts.completed <= 10 + (time.monotonic() - started) / 3, counts.failed) == (True, 0)


def test_a_batch_overdraws_a_budget_by_one_line_at_most_and_is_charged_once_though_its_worker_is_killed(team):
    fleet = Fleet(team, team.slow_worker, tokens_per_month=600)
    batch = submit(
        fleet.client,
        [line(number, 60, prompt="a") if number < 2 else line(number, 2, prompt=[5] * 48) for number in range(64)],
    )
    wait_until(lambda: team.stack.status().running >= 2)
    fleet.runner.kill()
    team.batch_worker()
    batch = wait_for(fleet.client, batch)
    assert (
        600
        <= batch.usage.total_tokens
        == used(team)
        == fleet.admin("GET", "keys/ada").json()["spent"]["month"]
        < 600 + 50
    )
    refused = [one["response"]["body"]["error"]["code"] for one in results(fleet.client, batch.error_file_id)]
    assert refused == ["insufficient_quota"] * (64 - batch.request_counts.completed)


def test_a_batch_counts_for_its_end_users_and_loses_the_models_that_its_key_loses(team):
    fleet = Fleet(team, team.slow_worker, concurrency=2)
    batch = submit(fleet.client, [line(number, 20, user="eve") for number in range(40)])
    wait_for(fleet.client, batch, lambda batch: batch.request_counts.completed)
    fleet.edit(models=["other"])
    batch = wait_for(fleet.client, batch)
    assert {one["response"]["status_code"] for one in results(fleet.client, batch.error_file_id)} == {403}
    [row] = json.loads(team.command("usage", by="user", json=True))
    assert (row["user"], row["requests"]) == ("eve", batch.request_counts.completed)


def test_a_batch_ends_with_its_key_and_keeps_its_results_so_far(team):
    fleet = Fleet(team, team.slow_worker, tokens_per_month=10**6)

    def end(ending):
        batch = submit(fleet.client, [line(0, 1), *(line(number, 1900) for number in range(1, 4))])
        wait_for(fleet.client, batch, lambda batch: batch.request_counts.completed)
        ending()
        wait_until(lambda: fleet.seen(batch)["status"] == "cancelled", 10)
        assert fleet.seen(batch)["request_counts"] == {"total": 4, "completed": 1, "failed": 3}
        wait_until(lambda: not team.stack.leaks(team.redis.client), 5)
        return batch

    batch = end(lambda: fleet.edit(expires_at="2s"))
    fleet.edit(expires_at=None)
    batch = fleet.client.batches.retrieve(batch.id)
    assert ("has expired" in batch.errors.data[0].message, len(results(fleet.client, batch.output_file_id))) == (
        True,
        1,
    )
    spent = fleet.admin("GET", "keys/ada").json()["spent"]["month"]
    assert batch.usage.total_tokens + 30 < spent <= used(team), "the lines that were cut short are charged"
    end(lambda: team.command("keys", "revoke", "ada"))


def test_an_admin_sees_and_cancels_any_batch_or_job_and_sees_no_prompt(team):
    fleet = Fleet(team, team.slow_worker)
    admin, given = fleet.admin, team.client(fleet.gateway, "given")
    batch = submit(fleet.client, [line(0, 1), line(1, 1900, prompt="private")])
    wait_for(fleet.client, batch, lambda batch: batch.request_counts.completed)
    stream = Stream(fleet.gateway, story("private", 1900), bearer("given")).started()
    jobs = admin("GET", "jobs").json()
    assert [(one["key_name"], one["model"], one["status"], one["batch"]) for one in jobs["data"]] == [
        ("ada", "tiny", "running", batch.id),
        ("from --api-keys", "tiny", "running", None),
    ]
    assert all(0 <= one["age"] < 60 for one in jobs["data"])
    assert [one["batch"] for one in admin("GET", "jobs?key=ada&model=tiny").json()["data"]] == [batch.id]
    assert [admin("GET", f"jobs?limit={limit}").json()["has_more"] for limit in (1, 2)] == [True, False]
    assert admin("GET", f"jobs/{stream.job_id}").json()["worker"] == jobs["data"][1]["worker"] is not None
    assert admin("DELETE", f"jobs/{stream.job_id}").json()["status"] == "cancelled"
    assert stream.error["code"] == "cancelled"

    later = wait_for(given, submit(given, [line(0)]))
    listed = admin("GET", "batches").json()
    assert [(one["id"], one["key_name"], one["models"], one["status"]) for one in listed["data"]] == [
        (batch.id, "ada", ["tiny"], "in_progress"),
        (later.id, "from --api-keys", ["tiny"], "completed"),
    ]
    assert [one["id"] for one in admin("GET", "batches?key=ada").json()["data"]] == [batch.id]
    assert admin("GET", "batches?limit=1").json()["has_more"]
    assert [admin("DELETE", f"batches/{one.id}").json()["status"] for one in (batch, later)] == [
        "cancelling",
        "completed",
    ]
    assert len(results(fleet.client, wait_for(fleet.client, batch).output_file_id)) == 1
    assert "private" not in json.dumps([jobs, listed, changes(team)])
    cancelled = [(one["action"], one["subject"]) for one in changes(team)[-2:]]
    assert cancelled == [("job.cancel", stream.job_id), ("batch.cancel", batch.id)]

    paths = {"jobs/x": 404, "batches/x": 404, "jobs?key=x": 404, "jobs?model=x": 404, "jobs?limit=1001": 400}
    assert {path: admin("GET", path).status_code for path in paths} == paths
    assert http.get(f"{fleet.gateway.url}/v1/admin/jobs", headers=bearer(fleet.secret)).status_code == 403


async def test_the_lines_of_all_a_keys_batches_share_half_its_tokens_and_give_way_to_a_refused_request(stack):
    link = Link(stack.redis().url)
    key, small = ApiKey("a", tokens_per_minute=1000), Estimate(200, 200)
    starts = [await Limiter(link, 60).admit_line(key, job_id, small, is_resumed=False) for job_id in "abc"]
    assert starts == [True, True, False]

    limiter, key = Limiter(link, 60), ApiKey("b", concurrency=1)
    assert await limiter.admit_line(key, "line 1", small, is_resumed=False)
    with pytest.raises(RequestError, match="1 requests at once"):
        await limiter.admit(key, "live")
    await limiter.close(key, "line 1")
    assert not await limiter.admit_line(key, "line 2", small, is_resumed=False)
    await limiter.admit(key, "live")
    await link.close()


def test_a_cancelled_batch_whose_file_is_deleted_stops_its_lines_and_is_charged_for_them(team):
    fleet = Fleet(team, team.slow_worker, tokens_per_month=10**6)
    batch = submit(fleet.client, [text for number in range(4) for text in ("", line(number, 1900))])
    wait_until(lambda: team.stack.status().running == 4 and used(team))
    fleet.runner.kill()  # So that the file is gone before any run hears of the cancellation.
    fleet.client.batches.cancel(batch.id)
    fleet.client.files.delete(batch.input_file_id)
    team.batch_worker()
    assert wait_for(fleet.client, batch).status == "cancelled"
    assert team.redis.client.keys("baton:{tiny}:job:*") + team.redis.client.keys("*:reserved") == []
    assert fleet.admin("GET", "keys/ada").json()["spent"]["month"] == used(team)


def test_a_line_that_waits_for_a_worker_holds_back_neither_live_requests_nor_other_models_lines(team):
    team.worker(name="gone").kill()
    fleet, redis = Fleet(team, team.worker, concurrency=1, tokens_per_month=10**6), team.redis.client
    waiting = submit(fleet.client, [line(0, 100, model="gone"), line(1, model="gone"), line(2)])
    wait_for(fleet.client, waiting, lambda batch: batch.request_counts.completed, timeout=15)
    assert wait_for(fleet.client, submit(fleet.client, [line(0)]), timeout=15).status == "completed"
    assert all(post(fleet.gateway, story(tokens=1), bearer(fleet.secret)).is_success for _ in range(3))
    assert redis.xlen("baton:{gone}:jobs") == 1

    team.slow_worker(name="gone")
    wait_until(lambda: redis.keys("baton:limits:*:open"))
    assert "1 requests at once" in post(fleet.gateway, story(tokens=1), bearer(fleet.secret)).text
    assert wait_for(fleet.client, waiting).request_counts.completed == 3
