"""Timings and usage in a fleet that mixes the release's processes with today's."""

from bench.harness.workers import Quirks
from tests.api.test_request_record import line_of
from tests.client import Stream, post, story
from tests.shared.test_usage import report, tokens_by


def test_a_reply_that_the_release_began_is_timed_and_what_the_release_counted_has_no_day(release, stack, team, tiny):
    old = release.worker(stack, tiny, Quirks(0.02), speculate=False, worker_ttl=1.5)
    stack.wait_until_ready(old)
    gateway, first = stack.gateway(log_format="json"), stack.status_of(old).id
    stream = Stream(gateway, story(tokens=200, user="bo")).started()
    old.kill()
    team.worker()
    line = line_of(gateway, stream.finished().response)
    assert (line["takeovers"], line["taken_over_from"], line["completion_tokens"]) == (1, first, 200)
    assert 0 <= line["queue_ms"] <= line["first_token_ms"] < line["total_ms"]

    assert post(release.gateway(stack), story(tokens=7, user="bo")).is_success
    rows = report(team, by="day,user")
    undated, *dated = rows
    assert (undated["day"], undated["user"], undated["requests"]) == (None, None, 1)
    assert tokens_by(dated, "user") == {(None,): (1, 7), ("bo",): (0, 200 - undated["completion_tokens"])}
    assert tokens_by(report(team), "name") == {("anyone",): (2, 207)}
