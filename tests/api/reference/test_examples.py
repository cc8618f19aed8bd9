"""The reference's examples, sent as they stand to a real fleet."""

import base64
import json

from bench.harness.processes import wait_until
from tests.api.reference.test_document import operations_of
from tests.client import http
from tests.team import bearer

# Its example removes what an admin route's has made.
LAST = "DELETE /api/delete"


def read(fleet, key):
    return operations_of(http.get(f"{fleet.url}/openapi.json", headers=bearer(key)).json())


def examples_of(operation):
    [content] = operation["requestBody"]["content"].values()
    return list(content["examples"].values())


def send(fleet, route, operation, example):
    method, path = route.split()
    path = path.format(**{one["name"]: one["example"] for one in operation.get("parameters", []) if "example" in one})
    files = {name: (one["name"], base64.b64decode(one["base64"])) for name, one in example.get("x-files", {}).items()}
    body = {"data": example["value"], "files": files} if files else {"json": example["value"]}
    return http.request(method, fleet.url + path, headers=bearer(fleet.key), timeout=120, **body)


def has_failed(response):
    """A stream's error, and FastChat's, come under status 200."""
    signs = (
        b'data: {"error"',
        b'\n{"error"',
        b"event: error",
        b"response.failed",
        b'"error_code":4',
        b'"error_code":5',
    )
    return not response.is_success or any(sign in b"\n" + response.content for sign in signs)


def test_every_example_works_as_it_stands(fleet):
    routes = [route for route, one in read(fleet, fleet.key).items() if "requestBody" in one]
    assert len(routes) > 40
    replies = {}
    for route in sorted(routes, key=lambda route: route == LAST):
        operation = read(fleet, fleet.key)[route]  # The batch's example names the file that an earlier one sent.
        for example in examples_of(operation):
            replies[route, example["summary"]] = send(fleet, route, operation, example)
    assert {name: reply.text[:300] for name, reply in replies.items() if has_failed(reply)} == {}

    fleet.team.batch_worker()
    url = f"{fleet.url}/v1/batches/{replies['POST /v1/batches', 'Example'].json()['id']}"
    wait_until(lambda: http.get(url, headers=bearer(fleet.key)).json()["status"] in ("completed", "failed"), 60)
    assert http.get(url, headers=bearer(fleet.key)).json()["request_counts"]["completed"] == 1


def test_an_example_names_only_a_model_that_the_caller_may_use(fleet):
    operations = read(fleet, fleet.team.key("ada", fleet.gateway, models="private-llava"))
    assert json.dumps(operations).count("private-") == json.dumps(operations).count("private-llava")
    assert examples_of(operations["POST /v1/chat/completions"])[0]["value"]["model"] == "private-llava"
    [embedding] = examples_of(operations["POST /v1/embeddings"])
    assert (embedding["value"]["model"], "an embedding model" in embedding["description"]) == ("MODEL", True)


def test_an_example_prefers_a_model_that_has_a_worker(fleet):
    redis = fleet.team.redis.client
    redis.hset("baton:{private-asleep}:card", mapping=redis.hgetall("baton:{private-embedder}:card"))
    redis.sadd("baton:models", "private-asleep")
    assert "private-asleep" in http.get(f"{fleet.url}/v1/models", headers=bearer(fleet.key)).text
    assert examples_of(read(fleet, fleet.key)["POST /v1/embeddings"])[0]["value"]["model"] == "private-embedder"


def test_without_a_key_the_reference_opens_and_names_no_model(fleet):
    assert "private-coder" in json.dumps(read(fleet, fleet.key))
    public = http.get(f"{fleet.url}/docs/openapi.json")
    assert operations_of(public.json()).keys() == read(fleet, fleet.key).keys()
    assert "private-" not in public.text
    assert http.get(f"{fleet.url}/openapi.json").status_code == 401
    page = http.get(f"{fleet.url}/docs/", follow_redirects=True)
    assert "default-src 'self'" in page.headers["content-security-policy"]
    assert http.get(f"{fleet.url}/docs/routes.py").status_code == 404
