import asyncio
import json
from types import SimpleNamespace

import anthropic
import httpx2
import openai
import pytest
from starlette.datastructures import Headers

from api.dialects.anthropic.messages_reply import MessageReply
from api.dialects.openai.completions import CompletionReply
from api.dialects.openai.responses import ResponseRequest
from api.dialects.openai.responses_reply import ResponseReply
from api.http import exchange
from shared.api_keys import ANYONE
from shared.chunks import Acceptance, Chunk, Delta
from shared.errors import Failure
from shared.jobs import GenerateJob
from shared.request_record import RequestRecord

JOB = GenerateJob(model="m", dialect="completions", created=0, seed=0)


async def stream(send, reply, reader, headers):
    delivery = exchange.Delivery.of(Headers(headers), "", {}, is_streamed=True)
    await exchange.EventStream(send, {}, reply, delivery, RequestRecord("POST", "/", api_key=ANYONE)).run(
        SimpleNamespace(reader=reader, context=None)
    )


async def test_a_stream_that_waits_starts_with_keep_alives_and_gets_its_error_in_band(monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE", 0.01)
    sent, has_pinged = [], asyncio.Event()

    async def send(message):
        sent.append(message.get("status") or message["body"])
        if len(sent) == 2:
            has_pinged.set()

    class Waiting:
        async def read(self):
            await has_pinged.wait()
            return [Chunk(1, 0, error=Failure("no_worker", "None came."), done=True)]

    reply = CompletionReply("id", JOB, None)
    await stream(send, reply, Waiting(), {})
    assert sent[:2] == [200, b": keep-alive\n"]
    assert sent[-1].startswith(b'data: {"error":{"message":"None came."')
    assert sent[-1].endswith(b"data: [DONE]\n\n")


def test_no_character_in_a_reply_can_break_an_event_into_lines():
    [event] = CompletionReply("id", JOB, None).events(
        Chunk(1, 0, choices=[Delta(0, text="a\n\r\x85\u2028\u2029\x1cb")])
    )
    assert len(event.decode().strip().splitlines()) == 1


async def test_openais_client_reads_a_resumable_stream_through_keep_alives_and_worker_marks(monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE", 0.01)
    sent, has_pinged = [], asyncio.Event()

    async def send(message):
        sent.append(message.get("body", b""))
        if sent[-1].startswith(b": keep-alive"):
            has_pinged.set()

    async def read():
        for seq, worker in enumerate("ab", 1):
            yield [Chunk(seq, 0, Acceptance(worker, "f", 1), [Delta(0, text=worker)], done=worker == "b")]
            await has_pinged.wait()

    headers = {"idempotency-key": "k", "prefer": "mark-workers"}
    await stream(send, CompletionReply("id", JOB, None), SimpleNamespace(read=read().__anext__), headers)
    body = b"".join(sent)
    assert b": worker b" in body
    with openai.OpenAI(base_url="http://127.0.0.1", api_key="none") as client:
        response = httpx2.Response(200, content=body, request=httpx2.Request("POST", client.base_url))
        events = openai.Stream(cast_to=openai.types.Completion, response=response, client=client)
        assert [event.choices[0].text for event in events] == ["a", "b"]


async def slowly(monkeypatch, reply, headers=None):
    """A stream that gets two keep-alives in the queue, two in prefill and two between its tokens."""
    monkeypatch.setattr(exchange, "KEEP_ALIVE", 0.005)
    sent, writes = [], asyncio.Queue()

    async def send(message):
        sent.append(message.get("body", b""))
        if sent[-1]:
            writes.put_nowait(None)

    async def read():
        deltas = [[], [Delta(0, text="a")], [Delta(0, text="b", finish_reason="stop")]]
        for seq, choices in enumerate(deltas, 1):
            for _ in range(3 if seq == 3 else 2):
                await writes.get()
            yield [Chunk(seq, 0, Acceptance("w", "f", 1) if seq == 1 else None, choices, done=seq == 3)]

    await stream(send, reply, SimpleNamespace(read=read().__anext__), headers or {})
    return b"".join(sent)


def answering(body):
    return httpx2.Client(transport=httpx2.MockTransport(lambda _: httpx2.Response(200, content=body)))


@pytest.mark.parametrize("headers", [{}, {"idempotency-key": "k"}])
async def test_responses_waits_with_numbered_events_unless_it_may_be_resumed(monkeypatch, headers):
    job = ResponseRequest(model="m", input="Go", store=False).to_job("responses")
    body = await slowly(monkeypatch, ResponseReply("id", job, None), headers)
    events = [json.loads(line[6:]) for line in body.splitlines() if line.startswith(b"data: ")]
    kinds = [event["type"] for event in events]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (kinds.count("response.created"), kinds[0], kinds[-1]) == (1, "response.created", "response.completed")
    assert kinds.count("response.in_progress") == 1 if headers else kinds.count("response.in_progress") >= 6
    client = openai.OpenAI(base_url="http://127.0.0.1", api_key="none", http_client=answering(body))
    with client.responses.stream(model="m", input="Go") as read:
        assert read.get_final_response().output_text == "ab"


@pytest.mark.parametrize("headers", [{}, {"idempotency-key": "k"}])
async def test_messages_waits_with_pings(monkeypatch, headers):
    body = await slowly(monkeypatch, MessageReply("id", JOB, None), headers)
    assert body.count(b'event: ping\ndata: {"type":"ping"}\n\n') >= 6
    client = anthropic.Anthropic(base_url="http://127.0.0.1", api_key="none", http_client=answering(body))
    with client.messages.stream(model="m", messages=[], max_tokens=9) as read:
        assert read.get_final_text() == "ab"
