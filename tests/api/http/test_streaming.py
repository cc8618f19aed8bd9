import asyncio
from types import SimpleNamespace

import httpx2
import openai
from starlette.datastructures import Headers

from api.dialects.openai.completions import CompletionReply
from api.http import exchange
from shared.chunks import Acceptance, Chunk, Delta
from shared.errors import Failure
from shared.jobs import GenerateJob

JOB = GenerateJob(model="m", dialect="completions", created=0, seed=0)


async def stream(send, reply, reader, headers):
    delivery = exchange.Delivery.of(Headers(headers), "", {}, is_streamed=True)
    await exchange.EventStream(send, {}, reply, delivery).run(SimpleNamespace(reader=reader, context=None))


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
