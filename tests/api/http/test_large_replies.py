"""A reply that is rendered in pieces is the one that would have been rendered at once."""

import asyncio
import struct

import pytest

from api import results
from api.dialects import dialects
from api.http.large_replies import encodable, reply_response
from api.results import Result
from bench.harness.processes import wait_until
from shared.chunks import Candidate, Chunk, Delta, TokenScore, encode, merge
from shared.jobs import EmbedJob, GenerateJob
from tests.client import http, post, story

ENVELOPE = {"model": "m", "dialect": "", "created": 1, "seed": 1}


def scored(index, start):
    top = [Candidate(bytes([byte]), -byte / 7) for byte in range(120, 140)]
    scores = [TokenScore(Candidate(b"%d" % at, -at / 3), top, at) for at in range(start, start + 300)]
    return Delta(index, list(range(300)), f"{index} {start}", scores)


SCORED = GenerateJob(**ENVELOPE, n=2), [scored(index, start) for start in (0, 300) for index in (0, 1)]
VECTORS = (
    EmbedJob(**ENVELOPE, rendering={"encoding_format": "float"}),
    [Delta(index, vector=struct.pack("<700f", *(n / (index + 3) for n in range(700)))) for index in range(40)],
)


def gathered(job, deltas):
    result = Result(job)
    for delta in deltas:
        result.extend([Chunk(0, 0, choices=[delta])])
    return result


@pytest.mark.parametrize(
    ("dialect", "given"),
    [
        ("chat", SCORED),
        ("completions", SCORED),
        ("fastchat", SCORED),
        ("embeddings", VECTORS),
        ("fastchat_embeddings", VECTORS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_large_reply_is_the_same_in_pieces_and_others_run_between_them(dialect, given, monkeypatch):
    def rendered():
        return dialects()[dialect].reply("id", given[0], None).whole(gathered(*given))

    in_pieces = [piece async for piece in reply_response(rendered()).body_iterator]
    other = asyncio.create_task(asyncio.sleep(0))
    for_a_batch = encode(await encodable(rendered()))
    assert other.done()
    monkeypatch.setattr(results, "LARGE_NUMBERS", 10**9)
    assert b"".join(in_pieces) == for_a_batch == encode(rendered())
    assert max(map(len, in_pieces)) < len(for_a_batch) / 1.5


def test_packing_and_merging_on_the_way_lose_nothing(monkeypatch):
    monkeypatch.setattr(results, "LARGE_NUMBERS", 10**9)
    monkeypatch.setattr(results, "_MERGE_EVERY", 1)
    assert gathered(*SCORED).choices == merge(SCORED[1])


def test_a_large_result_is_the_same_from_its_request_and_from_its_job(stack, tiny):
    stack.redis()
    stack.worker(tiny, worker_ttl=20)
    gateway = stack.gateway()
    reply = post(gateway, story(tokens=300, n=4, logprobs=20), {"idempotency-key": "a"})
    job = wait_until(lambda: http.get(f"{gateway.url}/v1/jobs/{reply.headers['x-request-id']}").json()["result"])
    assert "content-length" not in reply.headers
    assert [len(choice["logprobs"]["top_logprobs"]) for choice in job["choices"]] == [300] * 4
    assert job == reply.json()
