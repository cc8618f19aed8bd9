"""Keys, limits and takeover hold on Ollama's routes."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from bench.harness.processes import wait_until
from bench.harness.stack import Stack
from bench.harness.workers import Quirks
from tests.api.dialects.ollama.support import JOBS, by_name, lines, send, text_of, whole
from tests.client import http
from tests.team import Team, bearer


@pytest.fixture(scope="module")
def guarded(tmp_path_factory, tiny, minilm):
    with Stack(tmp_path_factory.mktemp("guarded")) as stack:
        team = Team(stack, tiny)
        team.worker(aliases="small", worker_ttl=20)
        stack.worker(minilm, name="minilm", worker_ttl=20)
        yield team, stack.gateway(auth=True)


def test_without_a_key_every_route_gives_a_401_in_ollamas_shape(guarded):
    _, gateway = guarded
    responses = [send(gateway, route, JOBS.get(route, {})) for route in (*JOBS, "show", "pull")]
    responses += [http.get(f"{gateway.url}/api/{route}") for route in ("tags", "ps", "version")]
    assert {(one.status_code, "needs one of its API keys" in one.json()["error"]) for one in responses} == {(401, True)}


def test_a_key_sees_and_uses_only_its_models_however_their_names_are_spelled(guarded):
    team, gateway = guarded
    for own, listed in (("tiny", {"tiny:latest", "small:latest"}), ("minilm", {"minilm:latest"})):
        key = bearer(team.key(own, gateway, models=own))
        assert set(by_name(gateway, "tags", key)) == set(by_name(gateway, "ps", key)) == listed
        for route, body in JOBS.items():
            name = {"model": f"{body['model'].upper()}:latest"}
            asked = [(route, body | name), (route, name), ("show", name), (route, name | {"keep_alive": 0})]
            statuses = [send(gateway, *one, key).status_code for one in asked]
            assert statuses == ([200] * 4 if body["model"] == own else [403, 403, 404, 404])


@pytest.mark.parametrize("route", JOBS)
def test_a_keys_limit_holds_and_its_tokens_are_counted(guarded, route):
    team, gateway = guarded
    key = bearer(team.key(f"for-{route}", gateway, rpm=1))
    first, second = (send(gateway, route, JOBS[route], key) for _ in "ab")
    assert (first.status_code, second.status_code, "retry-after" in second.headers) == (200, 429, True)
    assert "1 requests a minute" in second.json()["error"]
    requests, prompt_tokens, _ = team.usage()[f"for-{route}", JOBS[route]["model"]]
    assert (requests, prompt_tokens > 0) == (1, True)


@pytest.mark.parametrize("route", ["chat", "generate"])
def test_a_stream_is_the_same_after_a_takeover_and_its_time_is_that_of_both_workers(team, route):
    victim, gateway = team.slow_worker(), team.stack.gateway()
    body, streamed = JOBS[route] | {"options": {"temperature": 0, "num_predict": 60}}, []
    with http.stream("POST", f"{gateway.url}/api/{route}", json=body) as response:
        for line in response.iter_lines():
            streamed.append(json.loads(line))
            if len(streamed) == 10:
                victim.kill()
                team.slow_worker()
    again = lines(gateway, route, **body)
    assert len(streamed) > 11
    assert "".join(map(text_of, streamed)) == "".join(map(text_of, again))
    assert streamed[-1]["eval_count"] == 60
    assert streamed[-1]["eval_duration"] >= 58 * 20_000_000  # Each worker's first step counts as the prompt's.


@pytest.mark.parametrize("route", ["embed", "embeddings"])
def test_an_embedding_outlives_its_worker(team, minilm, route):
    victim, gateway = team.stack.worker(minilm, Quirks(step_seconds=1), name="minilm"), team.stack.gateway()
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(whole, gateway, route, **JOBS[route])
        wait_until(lambda: team.stack.status("minilm").running)
        victim.kill()
        assert not reply.done()
        team.stack.worker(minilm, name="minilm")
    field = "embeddings" if route == "embed" else "embedding"
    assert reply.result()[field] == whole(gateway, route, **JOBS[route])[field]


def test_a_full_queue_is_a_503(team):
    team.worker().kill()
    gateway = team.stack.gateway(max_queue=1)
    body = JOBS["generate"] | {"stream": False}
    assert send(gateway, "generate", body, {"prefer": "respond-async"}).status_code == 202
    response = send(gateway, "generate", body)
    assert (response.status_code, "is full" in response.json()["error"]) == (503, True)
