"""Usage by day, key, model and end user, from the command and from the route."""

import csv
import io
import json
from datetime import UTC, date, datetime, timedelta

import pytest

from bench.harness.processes import wait_until
from shared.chunks import Acceptance, Chunk, Head
from shared.jobs import GenerateJob
from shared.queue.job_queue import MOST_END_USERS, USAGE_DAYS, Claimant, Commit, JobQueue, Retention, Room, Usage
from shared.redis.link import Link
from shared.redis.names import MODELS, ModelKeys
from shared.redis.scripts import read_lua
from shared.spreadsheet import as_text
from shared.usage import LONGEST_END_USER, Query, end_user_of, read_usage
from tests.client import Stream, http, post, story
from tests.team import bearer

KEYS = ModelKeys("tiny")


def today():
    return datetime.now(UTC).date()


def report(team, **flags):
    return json.loads(team.command("usage", json=True, **flags))


def tokens_by(rows, *labels):
    return {tuple(row[label] for label in labels): (row["requests"], row["completion_tokens"]) for row in rows}


def test_usage_is_counted_once_across_a_takeover_under_its_key_model_and_end_user(team):
    victim, gateway = team.slow_worker(), team.stack.gateway(auth=True)
    ann, admin = team.key("ann", gateway), team.key("root", gateway, admin=True)
    stream = Stream(gateway, story(tokens=100, user="zoë:1"), bearer(ann)).started()
    victim.kill()
    team.worker(), team.worker(name="other")
    assert stream.outcome[2] == 100
    post(gateway, story(tokens=3), bearer(ann))
    post(gateway, story(tokens=5, model="other"), bearer(ann) | {"x-openwebui-user-id": "zoë:1".encode()})
    message = {"model": "tiny", "max_tokens": 1, "messages": [{"role": "user", "content": "Hi"}]}
    http.post(f"{gateway.url}/v1/messages", json=message | {"metadata": {"user_id": "=1+1"}}, headers=bearer(admin))

    def ask(**query):
        return http.get(f"{gateway.url}/v1/admin/usage", params=query, headers=bearer(admin))

    rows = report(team, by="key,model,user")
    assert ask(by="key,model,user").json()["data"] == rows
    assert tokens_by(rows, "name", "model", "user") == {
        ("ann", "other", "zoë:1"): (1, 5),
        ("ann", "tiny", None): (1, 3),
        ("ann", "tiny", "zoë:1"): (1, 100),
        ("root", "tiny", "=1+1"): (1, 1),
    }
    assert {row["day"] for row in ask(by="day").json()["data"]} <= {str(today()), str(today() - timedelta(1))}
    assert tokens_by(report(team, by="user", key="ann", model="tiny", user="zoë:1"), "user") == {("zoë:1",): (1, 100)}
    assert tokens_by(ask(by="model", key=rows[-1]["key"]).json()["data"], "model") == {("tiny",): (1, 1)}

    sheet = ask(by="user", format="csv")
    assert (sheet.headers["content-type"], sheet.content[:3]) == ("text/csv; charset=utf-8", b"\xef\xbb\xbf")
    assert team.command("usage", by="user", csv=True).splitlines() == sheet.content.decode().splitlines()
    assert [row["user"] for row in csv.DictReader(io.StringIO(sheet.content.decode("utf-8-sig")))] == [
        "",
        "'=1+1",
        "zoë:1",
    ]
    assert team.command("usage", by="user").splitlines()[-1].split()[:2] == ["zoë:1", "2"]

    assert http.get(f"{gateway.url}/v1/admin/usage", headers=bearer(ann)).status_code == 403
    bad = {
        "by": "colour",
        "since": "2026-02-30",
        "until": "monday",
        "key": "bob",
        "model": "x",
        "format": "x",
        "usr": "",
    }
    for name, value in bad.items():
        assert (ask(**{name: value}).status_code, ask(**{name: value}).json()["error"]["param"]) == (400, name)
    refused = team.stack.baton("usage", redis_url=team.stack.redis_url, since="2026-02-02", until="2026-02-01")
    assert (refused.wait(), refused.log) == (1, "baton usage: --since: 2026-02-02 is after the last day, 2026-02-01.\n")


def test_usage_without_a_day_stays_in_the_totals_and_days_are_kept_for_a_limited_time(team):
    client, days = team.redis.client, [today() - timedelta(ago) for ago in (USAGE_DAYS + 1, 70, 35, 2)]
    client.hset(KEYS.usage, mapping={"v": 1, ":requests": 50, ":completion_tokens": 500})
    for number, day in enumerate(days):
        client.zadd(KEYS.usage_days, {str(day): (day - date(1970, 1, 1)).days})
        if number:  # The first has expired.
            client.hset(
                KEYS.usage_on(str(day)), mapping={"v": 1, ":requests": number, ":completion_tokens": 10 * number}
            )
    team.worker()
    post(team.stack.gateway(), story(tokens=7))

    *listed, newest = client.zrange(KEYS.usage_days, 0, -1)
    assert listed == list(map(str, days[1:]))
    assert (USAGE_DAYS - 2) * 86400 < client.ttl(KEYS.usage_on(newest)) <= USAGE_DAYS * 86400
    assert tokens_by(report(team), "name") == tokens_by(report(team, by="key,user"), "name") == {("anyone",): (51, 507)}
    expected = {(day,): (number, 10 * number) for number, day in enumerate(listed, 1)}
    assert tokens_by(report(team, by="day"), "day") == {(None,): (44, 440), **expected, (newest,): (1, 7)}
    between = report(team, by="month", since=days[1], until=days[2])
    assert tokens_by(between, "month") == {(listed[0][:7],): (1, 10), (listed[1][:7],): (2, 20)}
    assert team.command("usage", until="2020-01-01") == "No usage matches.\n"


async def test_end_users_past_a_keys_limit_for_the_day_are_counted_together(stack):
    link = Link(stack.redis().url)
    queue, worker = JobQueue(link, "tiny"), Claimant("w", "f")
    await link.call("SADD", MODELS, "tiny")
    await queue.heartbeat("w", 600, {"state": "ready"} | worker.fields, {}, Room())
    callers = [("a", f"user {number}") for number in (*range(MOST_END_USERS + 2), 0)] + [("b", "late")]
    for number, (key, user) in enumerate(callers):
        job = GenerateJob(model="tiny", dialect="chat", created=0, seed=0, api_key_id=key, end_user=user)
        await queue.submit(str(number), job, Retention(60_000), 9)
        await queue.claim(worker, "lease", Room())
        chunk = Chunk(*Head().after([]), Acceptance("w", "f", 1), done=True)
        await queue.commit(worker, [Commit(str(number), "lease", chunk, Usage(1, 2))], Room())
    counted = tokens_by((await read_usage(link, Query(("key", "user")))).rows, "key", "user")
    await link.close()
    assert len(counted) == MOST_END_USERS + 2
    assert (counted["a", "(others)"], counted["a", "user 0"], counted["b", "late"]) == ((2, 4), (2, 4), (1, 2))


def test_redis_knows_the_calendar(stack):
    source = read_lua("shared.queue", "lua/counting")
    date_of = source[source.index("local function date_of") : source.index("local today")]
    script = f"{date_of} local dates = {{}} for day = 0, 50000 do dates[day + 1] = date_of(day) end return dates"
    assert stack.redis().client.eval(script, 0) == [str(date(1970, 1, 1) + timedelta(day)) for day in range(50001)]


def test_an_end_users_name_is_bounded_and_printable_and_two_never_become_one():
    given = ["x" * 10**6, "x" * 200 + "a", "x" * 200 + "b", "a\nb", "a\rb", "a\x00b", "\u202eab", "👩\u200d💻", 7]
    names = [end_user_of({"user": user}, {}) for user in given]
    assert (len(set(names)), max(map(len, names)), names[-2:]) == (len(given), LONGEST_END_USER, ["👩\u200d💻", "7"])
    assert all(name.isprintable() for name in names[:-2])
    assert [end_user_of({"user": user}, {}) for user in (None, True, {"a": 1}, [1])] == [""] * 4


@pytest.mark.parametrize(
    "name",
    [
        "=1+1",
        "+1",
        "-a",
        "@SUM(A1)",
        " =a",
        "\t=a",
        "\uff1da",
        "007",
        "1e5",
        "12e3456789012345",
        "1/2",
        "Sept2",
        "TRUE",
        "#N/A",
        "'a",
    ],
)
def test_a_spreadsheet_takes_no_name_for_a_formula_a_number_or_a_date(name):
    assert as_text(name).startswith("'")
    assert as_text(name).replace("'", "") == name.replace("'", "")


@pytest.mark.parametrize("separator", [";", "\t", "\r", "\n"])
@pytest.mark.parametrize("formula", ["=1+1", '"=1+1"', ' "@A1'])
def test_a_formula_inside_a_name_stays_text_where_a_spreadsheet_would_start_a_cell(separator, formula):
    assert as_text(f"a{separator}{formula}") == f"a{separator}'{formula}"


def test_an_ordinary_name_is_written_as_it_is():
    names = ["ann", "May", "a-b@c.org", "3f9a0c", "李雷", 'a "b", c', "(others)", "sept" * 31 + "x1", ""]
    assert list(map(as_text, names)) == names
    assert as_text("a;=1+1") == "a;'=1+1"


def test_a_key_that_is_rotated_keeps_one_row_of_usage(team):
    team.worker()
    gateway = team.stack.gateway(auth=True)
    old = team.key("ann", gateway)
    post(gateway, story(tokens=2), bearer(old))
    [new] = [word for word in team.command("keys", "rotate", "ann").split() if word.startswith("sk-")]
    wait_until(lambda: post(gateway, story(tokens=3), bearer(new)).is_success)
    assert tokens_by(report(team, key="ann"), "name") == {("ann",): (2, 5)}
