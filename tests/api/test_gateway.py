"""The gateway's parts in this process, on fakeredis, with the test standing where a worker would."""

import asyncio
import sys
from contextlib import asynccontextmanager
from contextvars import ContextVar
from pathlib import Path

import fakeredis
import httpx
import pytest

import api
from api.app import create_app
from api.batches.files import Files
from api.batches.store import RUNNING, Batches
from api.gateway import Gateway
from api.http.access import Keyring, Limiter
from shared.api_keys import ANYONE, ApiKey, hashed, new_key, write_key
from shared.chunks import Acceptance, Chunk, Delta, Head
from shared.errors import RequestError
from shared.jobs import decode_job
from shared.queue.job_queue import Bill, Claimant, Commit, JobQueue, Room
from shared.redis.link import Link
from shared.redis.names import MODELS
from shared.settings import GatewaySettings
from shared.system.tasks import Background

WORKER = Claimant("w", "f", context_length=99)
CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}


class FakeLink(Link):
    def _new_client(self, topology):
        return fakeredis.FakeAsyncRedis(server=fakeredis.FakeServer(version=7), protocol=2)

    async def server_info(self):
        return {"redis_version": "7.0.0"}  # fakeredis has no INFO.

    async def call(self, *command):
        if command[0] == "EVAL":  # Nor can it read the flags on a script's first line.
            command = ("EVAL", command[1].partition("\n")[2], *command[2:])
        return await super().call(*command)


@pytest.fixture
def link():
    return FakeLink("redis://127.0.0.1:1")


@asynccontextmanager
async def serving(link, **settings):
    """A client of a gateway, and the queue of a model that has a ready worker."""
    app, queue = create_app(Gateway(GatewaySettings(**settings), link)), JobQueue(link, "m")
    card = {"task": "generate", "context_length": "99", "vocab_size": "9"}
    await queue.heartbeat("w", 60, {"state": "ready", "host": "h", "pid": 1} | WORKER.fields, {}, Room(), card=card)
    await link.call("SADD", MODELS, "m")
    async with (
        app.router.lifespan_context(app),
        httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://gateway") as client,
    ):
        yield client, queue


async def answer(queue, text):
    while not (found := (await queue.claim(WORKER, "lease", Room()))[0]):  # noqa: ASYNC110
        await asyncio.sleep(0.001)
    deltas = [Delta(0, [1, 2], text, finish_reason="stop")]
    chunk = Chunk(*Head().after(deltas), Acceptance("w", "f", 3), deltas, done=True)
    await queue.commit(WORKER, [Commit(found[0].job_id, "lease", chunk)], Room())
    return decode_job(found[0].request)


async def test_a_streamed_chat_runs_through_at_most_eight_files_of_the_gateway(link):
    secret, api_key = new_key(tokens_per_minute=100)
    await write_key(link, hashed(secret), api_key)
    root, files, is_in_request = Path(api.__file__).parent, set(), ContextVar("is_in_request", default=False)
    async with serving(link, auth=True) as (client, queue):
        is_in_request.set(True)  # The background's tasks have been started without it.
        sys.setprofile(lambda frame, *_: is_in_request.get() and files.add(frame.f_code.co_filename))
        try:
            asking = client.post("/v1/chat/completions", json=CHAT | {"stream": True}, headers={"x-api-key": secret})
            reply, _ = await asyncio.gather(asking, answer(queue, "Hello"))
        finally:
            sys.setprofile(None)
    assert '"content":"Hello"' in reply.text
    crossed = {str(file.relative_to(root)) for file in map(Path, files) if file.is_relative_to(root)}
    assert "dialects/openai/chat.py" in crossed
    assert len(crossed) <= 8, crossed


async def test_a_job_carries_its_api_key_and_nothing_is_left_once_it_has_been_read(link):
    secret, api_key = new_key(priority=3)
    await write_key(link, hashed(secret), api_key)
    async with serving(link, auth=True) as (client, queue):
        asking = client.post("/v1/chat/completions", json=CHAT, headers={"x-api-key": secret})
        reply, job = await asyncio.gather(asking, answer(queue, "Hello"))
    assert (job.api_key_id, job.priority, reply.json()["usage"]["total_tokens"]) == (api_key.id, 3, 5)
    assert not await queue.has(reply.headers["x-request-id"])


async def test_a_full_queue_refuses_with_the_api_keys_limits_in_its_headers(link):
    secret, api_key = new_key(requests_per_minute=5)
    await write_key(link, hashed(secret), api_key)
    headers = {"x-api-key": secret, "prefer": "respond-async"}
    async with serving(link, auth=True, max_queue=1) as (client, _):
        first, second = [await client.post("/v1/chat/completions", json=CHAT, headers=headers) for _ in range(2)]
    assert (first.status_code, second.json()["error"]["code"]) == (202, "queue_full")
    assert second.headers["x-ratelimit-remaining-requests"] == "3"


async def test_a_revoked_api_key_is_refused_after_the_next_refresh(link):
    keyring = Keyring(link, GatewaySettings(auth=True))
    await write_key(link, hashed("secret"), ApiKey("id"))
    assert (await keyring.find(["other", "secret"])).id == "id"
    await write_key(link, hashed("secret"), ApiKey("id", is_revoked=True))
    await keyring.refresh()
    assert await keyring.find(["secret"]) is None


async def test_a_closed_job_frees_its_place_and_a_bill_is_charged_once_however_often_it_comes(link):
    limiter, api_key = Limiter(link, job_ttl=60), ApiKey("id", concurrency=1, tokens_per_minute=60)
    await limiter.admit(api_key, "a")
    with pytest.raises(RequestError, match="1 requests at once"):
        await limiter.admit(api_key, "b")
    await limiter.admit(api_key, "a", is_resumed=True)
    for _ in range(2):
        await limiter.pay(api_key, [Bill("id", "bill", 40)])
        await limiter.close(api_key, "a")
    assert 20 <= int((await limiter.admit(api_key, "b"))["x-ratelimit-remaining-tokens"]) < 40


async def test_a_file_is_seen_only_by_its_owner_and_comes_back_whole(link):
    async def parts():
        for part in (b"one ", b"two"):
            yield part

    files = Files(link)
    file = await files.add("ann", "name", parts(), ttl=60)
    assert (await files.find("bob", file.id), await files.bytes_of("ann")) == (None, 7)
    assert b"".join([part async for part in files.content(file)]) == b"one two"


async def test_a_cancelled_batch_cannot_be_started_and_a_leased_one_is_not_handed_out(link):
    batches = Batches(link)
    first, second = [await batches.add(ANYONE, "file", "/v1/completions", None, 60) for _ in range(2)]
    await batches.move(first.id, RUNNING, "cancelling")
    assert (await batches.move(first.id, ("validating",), "in_progress")).status == "cancelling"
    await batches.lease(second.id, "lease", 60)
    assert await batches.unattended() == [first.id]


async def test_a_background_task_that_fails_is_logged_and_run_again(caplog):
    runs, background = asyncio.Queue(), Background()

    async def work():
        runs.put_nowait(None)
        raise ValueError("a bug")

    background.repeat(work, pause=0)
    await runs.get(), await runs.get()
    await background.close()
    assert "a bug" in caplog.text
