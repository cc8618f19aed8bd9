"""One generation request over HTTP: streamed, whole or asynchronous, and cancelled if its client leaves."""

import asyncio
from typing import Any

import msgspec
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from api.dialects.base import SSE, Dialect, Reply, StreamedReply
from api.gateway import Gateway
from api.http.access import key_of, secrets_of
from api.http.body import validate
from api.http.delivery import Delivery, short_hash
from api.http.errors import failure_of, headers_of, json_response
from api.http.streaming import EventStream
from api.jobs.follow import Reader
from api.jobs.stored import StoredJob
from api.routes.jobs import describe_job
from shared.system.tasks import cancel


class Exchange(Response):
    def __init__(self, gateway: Gateway, dialect: Dialect, http: Request, body: dict[str, Any]) -> None:
        super().__init__()
        request, headers = validate(dialect.request, body), http.headers
        self._gateway, self._dialect, self._request = gateway, dialect, request
        self._request_headers, self._key = headers, key_of(http)
        # Even where no key is checked, the one that is sent tells clients apart.
        caller = self._key.id or secrets_of(headers)
        user = short_hash([caller, _user_of(body, headers)])[:16]
        self._job = msgspec.structs.replace(request.to_job(dialect.name), user=user)
        self._delivery = Delivery.of(headers, caller, [dialect.name, body], is_streamed=request.stream)
        self._id = self._delivery.job_id
        self._reply_headers = {"x-request-id": self._id, "request-id": self._id}  # OpenAI's name, and Anthropic's.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def until_client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async def serve() -> None:
            try:
                response = await self._answer(await self._submit(), send)
            except Exception as error:
                headers = self._reply_headers | headers_of(error)
                response = self._dialect.refuse(failure_of(error), self._request_headers, headers)
            if response:
                await response(scope, receive, send)

        tasks = [asyncio.create_task(serve()), asyncio.create_task(until_client_leaves())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel(*(task for task in tasks if not task.done()))

    async def _submit(self) -> Reader:
        gateway, delivery = self._gateway, self._delivery
        job, terms = await gateway.prepare(self._job, self._request, self._key), delivery.terms(gateway.settings)
        earlier = await StoredJob.find(gateway.link, gateway.catalog, self._id) if delivery.digest else None
        await delivery.confirm(earlier, job.model, terms)
        admission = await gateway.limiter.admit(self._key, self._id, is_resumed=earlier is not None)
        self._reply_headers |= admission.headers
        return await gateway.relay.open(self._id, job, terms, admission.settle)

    async def _answer(self, reader: Reader, send: Send) -> Response | None:
        """The response to send, or None if it has been streamed."""
        relay = self._gateway.relay
        if self._delivery.is_async:
            relay.follow_unread(reader)
            headers = {"location": f"/v1/jobs/{self._id}", "preference-applied": "respond-async"}
            return json_response(describe_job(self._id, reader.job, "queued"), 202, self._reply_headers | headers)
        try:
            if not self._request.stream:
                return await self._whole(reader)
            await self._stream(reader, send)
            return None
        finally:
            relay.release(reader)

    async def _whole(self, reader: Reader) -> Response:
        reply = self._dialect.reply(self._id, reader.job, None)
        body = reply.whole(await reader.read_whole())
        await self._keep(reply)
        return json_response(body, 200, self._reply_headers)

    async def _stream(self, reader: Reader, send: Send) -> None:
        reply, delivery = self._dialect.reply(self._id, reader.job, self._request), self._delivery
        assert isinstance(reply, StreamedReply)
        is_resumable = bool(delivery.digest) and reply.media_type == SSE
        stream = EventStream(
            send, self._reply_headers, reply, is_resumable, delivery.resume_after, delivery.marks_workers
        )
        await stream.run(reader, before_end=lambda: self._keep(reply))

    async def _keep(self, reply: Reply) -> None:
        """Before the client has the reply's end, since it may go on from there at once."""
        if conversation := reply.conversation():
            await self._gateway.conversations.keep(conversation, self._key.id)


def _user_of(body: dict[str, Any], headers: Headers) -> object:
    """As Open WebUI, OpenAI's clients or Anthropic's name the person behind a shared key."""
    metadata = body.get("metadata")
    anthropics = metadata.get("user_id") if isinstance(metadata, dict) else None
    return headers.get("x-openwebui-user-id") or body.get("user") or body.get("safety_identifier") or anthropics
