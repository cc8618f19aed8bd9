"""Keys change while the fleet runs: by command and by admin route."""

import asyncio
import json
import time
from datetime import UTC, datetime
from functools import partial

import pytest

from api.http.access import Limiter
from bench.harness.processes import wait_until
from shared import budgets, key_admin
from shared.api_keys import ApiKey, hashed, read_stored
from shared.errors import RequestError
from shared.key_admin import KeyAdmin, KeyFields, Rotation
from shared.queue.job_queue import Bill
from shared.redis.link import Link
from shared.redis.names import spent_key
from tests.client import http, post, story
from tests.team import bearer


def admin_of(team, gateway):
    """Calls a route under /v1/admin, with an admin key."""
    headers = bearer(team.key("root", gateway, admin=True))
    return lambda method, path, body=None: http.request(
        method, f"{gateway.url}/v1/admin/{path}", json=body, headers=headers
    )


def status_with(gateway, secret):
    return http.get(f"{gateway.url}/v1/models", headers=bearer(secret)).status_code


def changes(team):
    return [
        fields for _, fields in team.redis.client.xrange("baton:changes") if not fields["action"].startswith("model")
    ]


@pytest.fixture
async def link(stack):
    yield (link := Link(stack.redis().url))
    await link.close()


def test_the_routes_make_show_change_and_revoke_a_key_at_once_and_record_who_did(team):
    team.worker()
    admin = admin_of(team, gateway := team.stack.gateway(auth=True))
    made = admin("POST", "keys", {"name": "ada", "models": ["other"], "tokens_per_minute": 5000})
    key = made.json()
    secret = key.pop("secret")
    assert (made.status_code, post(gateway, story(tokens=1), bearer(secret)).status_code) == (201, 403)
    assert admin("GET", "keys/ada").json() == admin("GET", f"keys/{key['id']}").json() == key
    assert admin("GET", "keys").json()["data"] == json.loads(team.command("keys", "list", json=True))

    edited = admin("PATCH", "keys/ada", {"models": None, "name": "ada l"}).json()
    assert edited == key | {"models": None, "name": "ada l"}
    assert post(gateway, story(tokens=1), bearer(secret)).is_success
    assert admin("PUT", "keys/ada l", edited).json() == edited
    assert admin("PUT", "keys/ada l", {"priority": 2}).json() == edited | {"tokens_per_minute": None, "priority": 2}
    assert [admin("PUT", "keys/bob", {}).status_code for _ in range(2)] == [201, 200]

    assert admin("DELETE", "keys/ada l").json()["is_revoked"]
    assert status_with(gateway, secret) == 401
    for method, path in (("PUT", ""), ("PATCH", ""), ("POST", "/rotate")):
        assert "has been revoked" in admin(method, f"keys/{key['id']}{path}", {}).text
    recorded = [one for one in changes(team) if key["id"] in one["subject"]]
    assert [one["action"] for one in recorded] == ["key.add", *["key.edit"] * 3, "key.revoke"]
    assert all(one["who"].startswith("key root") for one in recorded)
    assert secret not in str(changes(team)) + gateway.process.log


def test_a_bad_change_is_refused_by_its_field_and_changes_nothing(team):
    admin = admin_of(team, team.stack.gateway(auth=True))
    before = admin("POST", "keys", {"name": "ada"}).json()
    secret = before.pop("secret")
    for body in (
        {"tokens_per_dya": 5},
        {"tokens_per_day": 0},
        {"concurrency": 10**12},
        {"requests_per_minute": "5"},
        {"priority": 10},
        {"is_admin": "yes"},
        {"is_revoked": True},
        {"name": "root"},
        {"name": "a\nb"},
        {"name": secret},
        {"models": "tiny"},
        {"expires_at": "2001-01-01"},
        {"expires_at": "soon"},
        {"expires_at": int(time.time() * 1000)},
    ):
        for method, path in (("PATCH", "keys/ada"), ("POST", "keys")):
            reply = admin(method, path, body if method == "PATCH" else {"name": "new"} | body)
            assert (reply.status_code, reply.json()["error"]["param"]) == (400, *body), reply.text
    assert admin("POST", "keys", {}).json()["error"]["param"] == "name"
    assert admin("POST", "keys/ada/rotate", {"overlap": -1}).json()["error"]["param"] == "overlap"
    assert [admin(method, f"keys/{'0' * 16}", {}).status_code for method in ("GET", "PUT", "DELETE")] == [404] * 3
    for words, cause in (
        (["edit", "ada"], "Say what to change"),
        (["edit", "ada", "--tpm=0"], "--tokens-per-minute will not do: a limit must be a positive"),
        (["edit", "ada", "--expires=30"], "has passed"),
        (["edit", "bob", "--rpm=1"], "no such key"),
        (["rotate", "ada", "--overlap=soon"], "--overlap will not do"),
        (["add", "ada"], "already a key called ada"),
    ):
        process = team.stack.baton("keys", *words, redis_url=team.stack.redis_url)
        assert (process.wait(), cause in process.log) == (1, True), process.log
    assert admin("GET", "keys").json()["data"][:-1] == [before]


def test_a_rotated_key_keeps_its_files_limits_and_usage_and_its_old_secret_ends_with_the_overlap(team):
    team.worker()
    admin = admin_of(team, gateway := team.stack.gateway(auth=True))
    first = team.key("ada", gateway, rpm=3)
    file = team.client(gateway, first).files.create(file=("a.jsonl", b"{}"), purpose="batch")
    second = team.command("keys", "rotate", "ada").split()
    [second] = [word for word in second if word.startswith("sk-")]
    third = admin("POST", "keys/ada/rotate").json()["secret"]
    secrets = [first, second, third]
    assert [post(gateway, story(tokens=1), bearer(one)).status_code for one in (*secrets, first)] == [
        200,
        200,
        200,
        429,
    ]
    assert (team.client(gateway, third).files.content(file.id).text, team.usage()["ada", "tiny"][0]) == ("{}", 3)
    assert "old secret" in team.command("keys", "edit", first, models="other")
    wait_until(lambda: {post(gateway, story(), bearer(one)).status_code for one in secrets} == {403}, 3)

    fourth = admin("POST", "keys/ada/rotate", {"overlap": 2}).json()["secret"]
    assert status_with(gateway, first) == 200
    wait_until(lambda: team.redis.client.hlen("baton:keys") == 2, 10)
    assert [status_with(gateway, one) for one in (*secrets, fourth)] == [401, 401, 401, 200]
    fifth = admin("POST", "keys/ada/rotate", {"overlap": 0}).json()["secret"]
    assert [status_with(gateway, one) for one in (fourth, fifth)] == [401, 200]
    sixth = admin("POST", "keys/ada/rotate").json()["secret"]
    team.command("keys", "revoke", fifth)
    wait_until(lambda: {status_with(gateway, one) for one in (fifth, sixth)} == {401}, 3)


async def test_a_later_rotation_gives_an_earlier_secret_no_more_time(link):
    admin = KeyAdmin(link, "test")
    first = await admin.add(KeyFields(name="ada"))
    second = await admin.rotate(first["id"], Rotation(overlap="1h"))
    third = await admin.rotate(first["id"], Rotation(overlap="30d"))
    entries = (await read_stored(link)).keys
    ends = [entries[hashed(one["secret"])].secret_expires_at for one in (first, second, third)]
    assert ends == [second["overlap_ends_at"], third["overlap_ends_at"], None]


def test_a_key_expires_even_while_redis_is_down_and_works_again_once_it_is_extended(team):
    gateway = team.stack.gateway(auth=True)
    secret = team.key("ada", gateway, expires="4s")
    team.redis.process.kill()
    url = f"{gateway.url}/v1/models"
    wait_until(lambda: "This key expired at" in http.get(url, headers=bearer(secret)).text, 10)
    team.redis.start()
    assert "expired" in team.command("keys", "edit", "ada", rpm=5)
    team.command("keys", "edit", "ada", expires="never")
    wait_until(lambda: status_with(gateway, secret) == 200, 5)


def test_a_budget_holds_across_gateways_and_secrets_and_shows_what_is_spent(team):
    team.worker()
    first, second = team.stack.gateway(auth=True), team.stack.gateway(auth=True)
    admin, secret = admin_of(team, first), team.key("ada", first, second, tokens_per_month=30)
    spent = post(second, story(tokens=40), bearer(secret)).json()["usage"]["total_tokens"]
    wait_until(lambda: admin("GET", "keys/ada").json()["spent"]["month"] == spent, 3)
    assert f"{spent} of 30 this month" in team.command("keys", "list")
    secret = admin("POST", "keys/ada/rotate").json()["secret"]
    refused = post(first, story(tokens=1), bearer(secret))
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "insufficient_quota")
    assert ("30 tokens a month" in refused.text, refused.headers["x-should-retry"]) == (True, "false")
    admin("PATCH", "keys/ada", {"tokens_per_month": spent + 1})
    assert post(first, story(tokens=1), bearer(secret)).is_success


async def test_a_budget_starts_again_with_its_period_and_charges_a_resumed_reply_once(link, monkeypatch):
    limiter, key = Limiter(link, 60), ApiKey("id", tokens_per_day=10, tokens_per_month=25)

    def move_to(*day):
        monkeypatch.setattr(budgets, "time", type("Clock", (), {"time": datetime(*day, tzinfo=UTC).timestamp}))

    async def spend(job_id, *tokens, **options):
        await limiter.admit(key, job_id, **options)
        await limiter.pay(key, [Bill("id", f"{job_id} {number}", amount) for number, amount in enumerate(tokens)])
        await limiter.close(key, job_id)

    move_to(2099, 12, 30, 23, 59, 59)
    await spend("a", 10)
    await spend("a", 10, 2, is_resumed=True)
    with pytest.raises(RequestError, match=r"10 tokens a day.*2099-12-31 00:00:00 UTC"):
        await spend("b", 1)
    move_to(2099, 12, 31)
    await spend("b", 13)
    assert await budgets.read_spent(link, "id") == {"day": 13, "month": 25}
    with pytest.raises(RequestError, match=r"25 tokens a month.*2100-01-01"):
        await spend("c", 1)
    move_to(2100, 1, 1)
    await spend("c", 1)
    assert await budgets.read_spent(link, "id") == {"day": 1, "month": 1}


async def test_what_a_key_has_spent_is_kept_to_the_end_of_its_day_and_of_its_month(link, monkeypatch):
    monkeypatch.setattr(budgets, "time", type("Clock", (), {"time": datetime(2099, 12, 10, tzinfo=UTC).timestamp}))
    await Limiter(link, 60).pay(ApiKey("id", tokens_per_month=25), [Bill("id", "bill", 5)])
    for period, end in (("2099-12-10", (2099, 12, 11)), ("2099-12", (2100, 1, 1))):
        assert await link.call("EXPIRETIME", spent_key("id", period)) >= datetime(*end, tzinfo=UTC).timestamp()


async def test_a_limit_that_is_added_to_a_busy_key_starts_full_and_one_that_is_raised_gains_the_difference(link):
    limiter = Limiter(link, 60)
    await limiter.admit(ApiKey("id", concurrency=5), "a")
    headers = await limiter.admit(ApiKey("id", concurrency=5, requests_per_minute=10, tokens_per_minute=99), "b")
    assert [headers[f"x-ratelimit-remaining-{kind}"] for kind in ("requests", "tokens")] == ["9", "99"]
    headers = await limiter.admit(ApiKey("id", concurrency=5, requests_per_minute=20), "c")
    assert headers["x-ratelimit-remaining-requests"] == "18"


@pytest.mark.parametrize(
    "change",
    [partial(KeyAdmin.edit, fields=KeyFields(priority=1)), partial(KeyAdmin.rotate, rotation=Rotation())],
    ids=["edit", "rotate"],
)
async def test_a_change_that_read_the_key_before_its_revocation_does_not_undo_it(link, monkeypatch, change):
    admin = KeyAdmin(link, "test")
    key = await admin.add(KeyFields(name="ada"))

    async def read_and_be_overtaken(link):
        stored = await read_stored(link)
        monkeypatch.undo()
        await admin.revoke(key["id"])
        return stored

    monkeypatch.setattr(key_admin, "read_stored", read_and_be_overtaken)
    with pytest.raises(RequestError, match="has been revoked"):
        await change(admin, key["id"])
    [(digest, text)] = (await link.call("HGETALL", "baton:keys")).items()
    assert (digest.decode(), json.loads(text)["is_revoked"]) == (hashed(key["secret"]), True)


async def test_changes_made_at_once_all_hold_and_a_name_goes_to_one_key(link):
    admin = KeyAdmin(link, "test")
    made = await asyncio.gather(*(admin.add(KeyFields(name="ada")) for _ in range(5)), return_exceptions=True)
    [key] = [one for one in made if not isinstance(one, RequestError)]
    limits = {"concurrency": 1, "tokens_per_day": 2, "requests_per_minute": 3}
    edits = [admin.edit(key["id"], KeyFields(**{name: limit})) for name, limit in limits.items()]
    await asyncio.gather(*edits, *(admin.rotate(key["id"], Rotation()) for _ in range(3)))
    entries = (await read_stored(link)).keys.values()
    assert [{name: getattr(one, name) for name in limits} for one in entries] == [limits] * 4
    assert sum(one.secret_expires_at is None for one in entries) == 1
