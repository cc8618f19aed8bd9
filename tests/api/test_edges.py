"""Requests at the edges of all the limits together."""

import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from api.http.body import MAX_NESTING
from api.http.budget import LARGE_BYTES, SMALL_BYTES
from bench.harness.processes import wait_until
from bench.harness.stack import Stack
from tests.client import http, outcome, post, story

CONTEXT, MAX_BODY = 64, 2 * LARGE_BYTES
TEMPLATE_TOKENS = len("_user\n_\n_assistant\n")
# For each limit, values that are within it, and the first that is not.
LIMITS = {
    "n": ([1, 2, 128], 129),
    "prompt_tokens": ([TEMPLATE_TOKENS + 1, CONTEXT - 2, CONTEXT - 1], CONTEXT),
    "max_tokens": ([1, CONTEXT, 2**70], -1),
    "logprobs": ([0, 20], 21),
    "stops": ([1, 64], 65),
    "stop_length": ([8, 1024], 1025),
    "stop_ids": ([0, 64], 65),
    "biased_id": ([0, 257], 258),
    "seed": ([-(2**63), 2**64 - 1], 2**64),
    "temperature": ([0, 2], 2.01),
    "nesting": ([2, MAX_NESTING], MAX_NESTING + 1),
    "bytes": ([0, SMALL_BYTES, SMALL_BYTES + 1, LARGE_BYTES, LARGE_BYTES + 1, MAX_BODY], MAX_BODY + 1),
    "key_length": ([0, 255], 256),
}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, tiny):
    with Stack(tmp_path_factory.mktemp("edges")) as stack:
        stack.redis()
        worker = stack.worker(tiny, max_model_len=CONTEXT, worker_ttl=20)
        # So small a budget that any share which is not given back stops the next request.
        gateway = stack.gateway(max_body_bytes=MAX_BODY, max_inflight_bytes=2, queue_timeout=30)
        yield SimpleNamespace(stack=stack, worker=worker, gateway=gateway, usual=outcome(post(gateway, story()).json()))


@st.composite
def requests(draw):
    random = draw(st.randoms(use_true_random=True))
    over = random.choice([None] * len(LIMITS) + list(LIMITS))
    sizes = {name: beyond if name == over else random.choice(within) for name, (within, beyond) in LIMITS.items()}
    forms = {"kind": random.choice(["chat", "text", "ids"]), "key": random.randbytes(128).hex()}
    return SimpleNamespace(
        over=over, **sizes, **forms, **{name: random.random() < 0.5 for name in ("stream", "is_dense", "is_chunked")}
    )


def send(gateway, one):
    body = {"model": "tiny", "n": one.n, "max_tokens": one.max_tokens, "seed": one.seed, "stream": one.stream}
    body |= {"temperature": one.temperature, "logit_bias": {one.biased_id: 1}, "stop_token_ids": [5] * one.stop_ids}
    body |= {"stop": [str(number).ljust(one.stop_length, "a") for number in range(one.stops)]}
    body |= {"stream_options": {"include_usage": True}}
    if one.kind == "chat":
        messages = [{"role": "user", "content": "a" * (one.prompt_tokens - TEMPLATE_TOKENS)}]
        body |= {"messages": messages, "logprobs": True, "top_logprobs": one.logprobs}
    else:
        body |= {"prompt": ("a" if one.kind == "text" else [7]) * one.prompt_tokens, "logprobs": one.logprobs}
    nested = "[" * (one.nesting - 1) + "1" + "]" * (one.nesting - 1)
    start = f'{json.dumps(body)[:-1]}, "nested": {nested}, "padding": ['
    room = one.bytes - len(start) - len("0]}")
    content = (start + ("{}," * (room // 3) * one.is_dense).ljust(room) + "0]}").encode()
    return http.post(
        f"{gateway.url}/v1/{'chat/' * (one.kind == 'chat')}completions",
        content=iter([content]) if one.is_chunked else content,
        headers={"idempotency-key": one.key[: one.key_length]},
    )


@settings(max_examples=12)
@given(st.lists(requests(), min_size=3, max_size=3))
def test_what_is_within_every_limit_is_served_and_what_is_just_over_one_is_refused(fleet, together):
    with ThreadPoolExecutor() as pool:
        replies = pool.map(lambda one: send(fleet.gateway, one), together)
        assert outcome(post(fleet.gateway, story()).json())[1:] == fleet.usual[1:]
    for one, reply in zip(together, replies, strict=True):
        assert reply.status_code == {None: 200, "bytes": 413}.get(one.over, 400), reply.text
        if one.over:
            assert reply.json()["error"]["message"]
            continue
        events = [line[6:] for line in reply.text.split("\n") if line.startswith("data: {")]
        parts = list(map(json.loads, events)) if one.stream else [reply.json()]
        ended = [choice["index"] for part in parts for choice in part["choices"] if choice["finish_reason"]]
        assert (sorted(ended), parts[-1]["usage"]["prompt_tokens"]) == (list(range(one.n)), one.prompt_tokens)
    wait_until(lambda: not fleet.stack.status().running, what="an idle worker")
    assert fleet.worker.poll() is None
