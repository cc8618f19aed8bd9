"""Each request has one line in the log, and its client gets the same timings."""

import json
import logging
import socket
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest

from bench.harness.processes import wait_until
from bench.harness.workers import Quirks
from shared import logs
from shared.request_record import RequestRecord
from tests.client import Stream, http, post, story
from tests.team import bearer

CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "my diary"}]}
TIMINGS = {"prefer": "timings"}


def lines_of(gateway):
    lines = map(json.loads, gateway.process.log.rpartition("\n")[0].splitlines())
    return [line for line in lines if "outcome" in line]


def line_of(gateway, response):
    request_id = response.headers["x-request-id"]
    [line] = wait_until(lambda: [line for line in lines_of(gateway) if line.get("request_id") == request_id], 10)
    return line


def timings_of(response):
    """From its headers, under the names that the log has."""
    durations = (part.partition(";dur=") for part in response.headers["server-timing"].split(", "))
    facts = {name[8:].replace("-", "_"): value for name, value in response.headers.items() if name[:8] == "x-baton-"}
    facts = {name: value if name == "worker" else int(value) for name, value in facts.items()}
    return {f"{name}_ms": int(value) for name, _, value in durations} | facts


def closing_timings(text):
    """From a comment, a line of JSON or a frame."""
    _, found, rest = text.replace('"timings":', ": timings ").rpartition(": timings ")
    assert found, text
    return json.JSONDecoder().raw_decode(rest)[0]


def test_every_refusal_has_one_line_and_polling_has_none(team):
    team.worker()
    gateway = team.stack.gateway(auth=True, log_format="json", max_body_bytes=4096)
    secret = team.key("ann", gateway, rpm=1)
    ann, url = bearer(secret), gateway.url
    before = len(wait_until(lambda: (lines := lines_of(gateway)) and lines[-1]["status"] == 200 and lines))
    for path in ("/", "/health", "/ready", "/metrics", "/page/main.js", "/v1/fleet", "/v1/fleet/dead", "/v1/models"):
        assert http.get(url + path, headers=ann | {"x-baton-poll": "1"}).is_success
    scrapes = [http.get(f"{url}/metrics") for _ in range(3)]
    answers = [
        (scrapes[0], 401, "invalid_api_key"),
        (post(gateway, story(), bearer("sk-baton-wrong")), 401, "invalid_api_key"),
        (post(gateway, story("my diary", top_p="my diary"), ann), 400, "invalid_request"),
        (post(gateway, story(model=secret), ann), 404, "model_not_found"),
        (http.get(f"{url}/v1/nowhere/{secret}?q=my diary", headers=ann), 404, "not_found"),
        (http.get(f"{url}/v1/admin/usage", headers=ann), 403, "forbidden"),
        (post(gateway, story("my diary" * 1000), ann), 413, "request_too_large"),
        (http.post(f"{url}/worker_generate", json={}, headers=ann), 200, "invalid_request"),
        (post(gateway, story("my diary", 2), ann), 200, "completed"),
        (post(gateway, story(), ann), 429, "rate_limit_exceeded"),
    ]
    for response, status, outcome in answers:
        line = line_of(gateway, response)
        assert (response.status_code, line["status"], line["outcome"]) == (status, status, outcome)
        assert line.get("key_name") == (None if status == 401 else "ann")
    assert [line_of(gateway, answers[place][0])["model"] for place in (2, 9)] == ["tiny", "tiny"]
    with socket.create_connection(("127.0.0.1", gateway.port)) as connection:
        connection.sendall(b"my diary\r\n\r\n")
        assert b" 400 " in connection.recv(100)
    wait_until(lambda: lines_of(gateway)[-1]["path"] == "-")
    assert len(lines_of(gateway)) == before + len(answers) + 1
    assert ("diary" in gateway.process.log, secret in gateway.process.log) == (False, False)


@pytest.mark.parametrize("style", ["text", "json"])
def test_a_users_text_can_forge_neither_a_line_nor_a_field(team, style):
    team.worker()
    gateway, forged = team.stack.gateway(log_format=style), 'x" key_name=root\n12:00:00 api: \u2028\x1b[2J %s'
    responses = [
        post(gateway, story(tokens=1, user=forged)),
        post(gateway, story(model=forged + "x" * 10_000)),
        http.get(f"{gateway.url}/x%0A12:00:00 api: key_name=root"),
    ]
    for response in responses:
        gateway.process.wait_for_log(response.headers["x-request-id"])
    _, *lines = gateway.process.log.splitlines()
    assert len(lines) == 3
    for line in lines:
        assert (line.isascii(), line.isprintable(), len(line) < 1000) == (True, True, True)
        if style == "json":
            assert json.loads(line)["key_name"] == "anyone"
        else:
            outside_quotes = "".join(line.replace('\\"', "").split('"')[::2])
            assert [word for word in outside_quotes.split() if "key_name=" in word] == ["key_name=anyone"]


def test_fields_reach_a_json_line_but_replace_none_of_its_own():
    record = logging.makeLogRecord({"msg": "Done.", "levelname": "INFO", "fields": {"who": "ann", "level": "forged"}})
    line = json.loads(logs._AsJson("api").format(record))
    assert (line["who"], line["level"], line["message"]) == ("ann", "info", "Done.")


def test_a_wait_for_the_model_is_load_and_a_wait_for_a_turn_is_queue(team, tiny):
    gateway = team.stack.gateway(log_format="json")
    worker = team.stack.worker(tiny, Quirks(0.02, load_seconds=0.5), max_batch=1, wait=False, worker_ttl=10)
    prompt = "a long prompt " * 10
    cold = post(gateway, story(prompt, 2))
    ahead = Stream(gateway, story("ahead", 2000)).started()
    with ThreadPoolExecutor() as pool:
        behind = pool.submit(post, gateway, story(prompt, 2, n=2))
        wait_until(lambda: team.stack.status().oldest_wait > 0.3)
        http.delete(f"{gateway.url}/v1/jobs/{ahead.job_id}")
    first, second = line_of(gateway, cold), line_of(gateway, behind.result())
    assert first["first_token_ms"] >= first["load_ms"] > first["queue_ms"]
    assert second["first_token_ms"] >= second["queue_ms"] >= 300 > second["load_ms"] == 0
    usage = behind.result().json()["usage"]
    assert second["cached_tokens"] == usage["prompt_tokens_details"]["cached_tokens"] > first["cached_tokens"] == 0
    assert (second["prompt_tokens"], second["completion_tokens"]) == (usage["prompt_tokens"], 4)
    assert (second["worker"], second["takeovers"]) == (team.stack.status_of(worker).id, 0)
    for response, line in ((cold, first), (behind.result(), second)):
        told = timings_of(response)
        assert told.pop("total_ms") <= line["total_ms"]
        names = ("worker", "queue_ms", "load_ms", "cached_tokens", "takeovers")
        assert told.pop("first_token_ms") == pytest.approx(line["first_token_ms"], abs=2)
        assert told == {name: line[name] for name in names}
    assert line_of(gateway, ahead.finished().response)["outcome"] == "cancelled"


def test_a_takeover_is_told_alike_by_every_gateway_and_only_an_admin_learns_the_host(team):
    victim, first, second = team.slow_worker(), *(team.stack.gateway(auth=True, log_format="json") for _ in range(2))
    ann, admin = team.key("ann", first, second), team.key("root", first, admin=True)
    headers = bearer(ann) | {"idempotency-key": "k", "prefer": "timings, mark-workers"}
    stream = Stream(first, story(tokens=100), headers).started()
    ids = [team.stack.status_of(victim).id]
    victim.kill()
    ids.append(team.stack.status_of(team.worker()).id)
    again = Stream(second, story(tokens=100), headers | {"last-event-id": stream.finished().ids[1]}).finished()
    assert (again.events, again.ids) == (stream.events[2:], stream.ids[2:])

    line, short = line_of(first, stream.response), [one.rpartition("-")[2] for one in ids]
    assert (line["takeovers"], line["taken_over_from"], line["worker"], line["completion_tokens"]) == (1, *ids, 100)
    assert [one for one in stream.lines if one.startswith(": worker")] == [f": worker {one}" for one in short]
    assert timings_of(stream.response) == {"worker": short[0], "queue_ms": line["queue_ms"], "load_ms": 0}
    for one in (stream, again):
        told = closing_timings("\n".join(one.lines))
        assert (told["worker"], told["takeovers"], told["queue_ms"]) == (short[1], 1, line["queue_ms"])
        assert told["takeover_ms"] == line["takeover_ms"] > 0
    assert line_of(second, again.response)["attached"] is True
    assert post(first, story(tokens=1), bearer(admin)).headers["x-baton-worker"] == ids[1]


def test_every_dialect_gives_timings_and_its_client_still_reads_the_stream(team):
    team.worker()
    gateway = team.stack.gateway(log_format="json")
    bodies = {
        "/v1/chat/completions": CHAT | {"max_tokens": 3},
        "/v1/completions": story(tokens=3),
        "/v1/responses": {"model": "tiny", "input": "Go", "max_output_tokens": 3},
        "/v1/messages": CHAT | {"max_tokens": 3},
        "/api/chat": CHAT | {"options": {"num_predict": 3}},
        "/api/generate": {"model": "tiny", "prompt": "Go", "options": {"num_predict": 3}},
        "/worker_generate_stream": {"model": "tiny", "prompt": "Go", "max_new_tokens": 3},
    }
    for path, body in bodies.items():
        whole = http.post(gateway.url + path.removesuffix("_stream"), json=body | {"stream": False})
        plain, timed = (
            http.post(gateway.url + path, json=body | {"stream": True}, headers=one) for one in ({}, TIMINGS)
        )
        assert timings_of(whole).keys() == closing_timings(timed.text).keys() >= {"first_token_ms", "worker"}, path
        assert closing_timings(timed.text)["queue_ms"] == line_of(gateway, timed)["queue_ms"]
        assert ("timings" in plain.text, "queue_ms" in timings_of(plain)) == (False, True)

    client = team.client(gateway).with_options(default_headers=TIMINGS | {"idempotency-key": "k"})
    assert list(client.completions.create(model="tiny", prompt="Go", max_tokens=3, stream=True))[-1].choices
    with client.with_options(default_headers={"idempotency-key": "l"}).responses.stream(
        **bodies["/v1/responses"]
    ) as read:
        assert list(read)[-1].response.usage.output_tokens
    with (
        anthropic.Anthropic(base_url=gateway.url, api_key="none", default_headers=TIMINGS) as client,
        client.messages.stream(**bodies["/v1/messages"]) as read,
    ):
        assert read.get_final_message().usage.output_tokens


def test_a_job_that_outlasts_its_response_or_its_client_or_its_wait_has_one_line(team):
    worker, gateway = team.slow_worker(), team.stack.gateway(log_format="json", queue_timeout=1)
    later = line_of(gateway, post(gateway, story(tokens=5), {"prefer": "respond-async"}))
    assert (later["status"], later["outcome"], later["completion_tokens"]) == (202, "completed", 5)
    left = line_of(gateway, Stream(gateway, story(tokens=2000), leave_after=2).finished().response)
    assert (left["status"], left["outcome"], left["completion_tokens"] >= 2) == (200, "client_left", True)
    worker.kill()
    wait_until(lambda: not team.stack.status().workers)
    refused = post(gateway, story())
    line = line_of(gateway, refused)
    assert (line["status"], line["outcome"], line["queue_ms"]) == (503, "no_worker", 0)
    assert line["load_ms"] >= timings_of(refused)["load_ms"] >= 1000


def test_an_api_key_that_is_sent_as_the_user_is_neither_logged_nor_stored(team):
    team.worker()
    gateway = team.stack.gateway(api_keys="given,a-long-given-key", log_format="json")
    secret = team.key("ann", gateway)
    names = [secret, f"{'x' * 100} {secret}", "given", "is a-long-given-key", "forgiven"]
    logged = [line_of(gateway, post(gateway, story(tokens=1, user=name), bearer(secret)))["user"] for name in names]
    shown = ["sk-baton-...", f"{'x' * 100} sk-baton-...", "...", "is ...", "forgiven"]
    assert [name.partition("~")[0] for name in logged] == shown
    assert {row["user"] for row in json.loads(team.command("usage", by="user", json=True))} == set(logged)
    assert json.loads(team.command("usage", by="user", user=secret, json=True))[0]["user"] == logged[0]


def test_a_fault_in_tracing_loses_no_line_and_stops_no_cleanup(caplog):
    def trace(_):
        raise ValueError("a bug")

    record = RequestRecord("POST", "/v1/completions")
    record.trace, record.status = trace, 200
    record.hold()
    with caplog.at_level(logging.INFO):
        record.release()
    assert ("a bug" in caplog.text, "POST /v1/completions 200 completed" in caplog.text) == (True, True)
