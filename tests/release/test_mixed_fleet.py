"""Gateways and workers of the release and of the working tree serve each other."""

import base64
import io
import random

import msgspec
from PIL import Image

from bench.harness.processes import wait_until
from bench.harness.workers import Quirks
from tests.client import Stream, http, story
from tests.faults.conftest import KINDS

FILE = """
name: filed
source: {source}
stopwords: ["zz"]
trimsuffix: ["."]
roles: {{user: "U: "}}
template: {{chat: "{{{{.Input}}}} A:"}}
parameters: {{temperature: 0.5, repeat_penalty: 0, max_tokens: -1, seed: -1}}
"""


def requests_of_every_kind():
    """Those with the picture or the long text are read from Redis in several pieces."""
    picture = io.BytesIO()
    Image.frombytes("RGB", (700, 700), random.Random(0).randbytes(3 * 700 * 700)).save(picture, "PNG")
    image = {"type": "image_url", "image_url": f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"}
    chat = {"model": "llava", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8}
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": ["yes", "no"]}}}
    return [
        ("/v1/chat/completions", chat | {"seed": 1, "n": 2, "logprobs": True, "presence_penalty": 1}),
        ("/v1/chat/completions", chat | {"seed": 1, "messages": [{"role": "user", "content": [image]}]}),
        ("/v1/chat/completions", chat | {"seed": 1, "response_format": schema}),
        ("/v1/completions", story(["a", [5, 6]], 8, model="llava", echo=True)),
        ("/v1/responses", {"model": "llava", "input": "Hello", "seed": 1, "max_output_tokens": 8}),
        ("/v1/messages", chat | {"temperature": 0}),
        ("/v1/messages/count_tokens", chat),
        ("/tokenize", {"model": "llava", "prompt": "é" * 600_000}),
        ("/detokenize", {"model": "minilm", "tokens": [7592, 2088]}),
        ("/v1/embeddings", {"model": "minilm", "input": ["one", "two"], "dimensions": 4}),
        ("/v1/rerank", {"model": "minilm", "query": "refused", "documents": ["a"]}),
        ("/worker_generate", {"model": "llava", "prompt": "Hello", "temperature": 0, "max_new_tokens": 8}),
        ("/worker_get_conv_template", {"model": "llava"}),
    ]


def comparable(value):
    """Without what differs from one request to the next: ids, times, cache hits and rounding."""
    if isinstance(value, dict):
        if cached := value.get("cache_read_input_tokens"):
            value = value | {"input_tokens": value["input_tokens"] + cached}
        varying = {"id", "created", "created_at", "completed_at", "cached_tokens", "cache_read_input_tokens"}
        return {name: comparable(one) for name, one in value.items() if name not in varying}
    if isinstance(value, list):
        return list(map(comparable, value))
    return round(value, 3) if isinstance(value, float) else value


def fields_of(value, like):
    """Without the fields that have been added since `like`."""
    if isinstance(value, dict) and isinstance(like, dict):
        return {name: fields_of(value[name], one) for name, one in like.items()}
    if isinstance(value, list) and isinstance(like, list):
        return [fields_of(one, other) for one, other in zip(value, like, strict=True)]
    return value


# The release gives null for these, which Open Responses does not allow.
CORRECTED = {"temperature": 1, "top_p": 1}


def test_either_gateway_gets_the_same_replies_from_either_worker(release, stack, tiny_llava, minilm):
    stack.redis()
    models, requests = {"llava": tiny_llava, "minilm": minilm}, requests_of_every_kind()
    workers = {name: release.worker(stack, folder, name=name, worker_ttl=30) for name, folder in models.items()}
    gateways = [release.gateway(stack), stack.gateway()]

    def replies():
        sent = [[http.post(gateway.url + path, json=body) for path, body in requests] for gateway in gateways]
        return [[(one.status_code, comparable(one.json())) for one in each] for each in sent]

    for name, worker in workers.items():
        stack.wait_until_ready(worker, name)
    for gateway in gateways:
        wait_until(lambda url=gateway.url: all(one["task"] for one in http.get(f"{url}/v1/models").json()["data"]))
    old, new = replies()
    assert [status for status, _ in old] == [400 if "rerank" in path else 200 for path, _ in requests]
    assert [(status, fields_of(body, like)) for (status, body), (_, like) in zip(new, old, strict=True)] == [
        (status, body | CORRECTED if body.get("object") == "response" else body) for status, body in old
    ]
    for name, worker in workers.items():
        worker.kill()
        stack.worker(models[name], name=name, worker_ttl=30)
    assert replies() == [old, new]


def test_replies_move_from_an_old_worker_to_a_new_one_and_back_with_the_same_text(release, stack, tiny):
    stack.redis()
    settings = {"speculate": False, "worker_ttl": 2}
    first = release.worker(stack, tiny, Quirks(0.05), **settings)
    old, new = release.gateway(stack), stack.gateway()
    stack.wait_until_ready(first)
    streams = [Stream(gateway, body) for gateway in (old, new) for body in KINDS]
    for stream in streams:
        stream.started()
    first.kill()
    second = stack.worker(tiny, Quirks(0.05), **settings)
    second.wait_for_log("taking over")
    for stream, count in [(stream, len(stream.events)) for stream in streams]:
        stream.started(count + 3)
    second.kill()
    last = release.worker(stack, tiny, **settings)
    last.wait_for_log("taking over")
    assert [stream.outcome for stream in streams] == [Stream(old, body).outcome for body in KINDS] * 2


def test_a_stream_resumes_on_a_gateway_of_the_other_version_which_stores_the_same_job(release, stack, tiny):
    redis = stack.redis()
    stack.worker(tiny, Quirks(0.01), speculate=False, worker_ttl=30)
    gateways, body, stored = [release.gateway(stack), stack.gateway()], KINDS[-1], []
    for number, (one, other) in enumerate([gateways, gateways[::-1]]):
        key = {"Idempotency-Key": str(number)}
        start = Stream(one, body, key, leave_after=5).finished()
        stored.append(redis.client.hget(f"baton:{{tiny}}:job:{start.job_id}", "request"))
        rest = Stream(other, body, key | {"Last-Event-ID": start.ids[-1]}).finished()
        assert start.events + rest.events == Stream(one, body, key).finished().events
        assert rest.is_complete
    times = [str(msgspec.json.decode(text)["created"]) for text in stored]
    assert stored[0].replace(times[0], times[1]) == stored[1]


def test_a_model_file_gives_both_versions_one_fingerprint_and_one_reply(release, stack, tiny):
    stack.redis()
    (file := stack.folder / "filed.yaml").write_text(FILE.format(source=tiny))
    gateway, settings = stack.gateway(), {"redis_url": stack.redis_url, "dtype": "float32", "threads": 1}
    body, found = story(None, 20, model="filed", messages=[{"role": "user", "content": "Hello"}]), []
    for start in (lambda *words, **flags: release.baton(stack, *words, **flags), stack.baton):
        stack.wait_until_ready(worker := start("worker", str(file), **settings), "filed")
        found.append((stack.status_of(worker, "filed").fingerprint, Stream(gateway, body).outcome))
        worker.kill()
    assert found[0] == found[1]
