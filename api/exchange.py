"""One generation request over HTTP: streamed, whole or asynchronous, and cancelled if its client leaves."""

import asyncio
import hashlib
import json
from typing import Any

import msgspec
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from api.access import key_of, secrets_of
from api.body import validate
from api.dialects.base import SSE, Dialect, Reply, StreamedReply
from api.errors import failure_of, json_response
from api.jobs import describe_job
from api.limits import RateLimitError
from api.reader import Reader, new_job_id
from api.relay import Relay, read_whole
from api.streaming import EventId, EventStream
from shared.errors import Code, RequestError
from shared.waiting import cancel

_MAX_KEY_LENGTH = 255


class Exchange(Response):
    def __init__(self, relay: Relay, dialect: Dialect, http: Request, body: dict[str, Any]) -> None:
        super().__init__()
        request, headers = validate(dialect.request, body), http.headers
        self._relay, self._dialect, self._request = relay, dialect, request
        self._request_headers, self._key = headers, key_of(http)
        # Even where no key is checked, the one that is sent tells clients apart.
        caller = self._key.id or secrets_of(headers)
        user = _hash([caller, _user_of(body, headers)])[:16]
        self._job = msgspec.structs.replace(request.to_job(dialect.name), user=user)
        preferences = {
            part.partition(";")[0].strip().lower() for part in ",".join(headers.getlist("prefer")).split(",")
        }
        self._marks_workers = "mark-workers" in preferences
        self._is_async = "respond-async" in preferences
        if self._is_async and request.stream:
            raise RequestError(Code.INVALID_REQUEST, "stream: Prefer: respond-async cannot be streamed.", "stream")

        self._id, digest, self._resume_after = new_job_id(), None, None
        if key := headers.get("idempotency-key"):
            if len(key) > _MAX_KEY_LENGTH:
                raise RequestError(Code.INVALID_REQUEST, f"Idempotency-Key is over {_MAX_KEY_LENGTH} characters long.")
            # With the credentials in it, one client cannot reach another's job by choosing the same key.
            self._id, digest = _hash([caller, key]), _hash([dialect.name, body])
        if (last_event_id := headers.get("last-event-id")) and request.stream:
            if not key:
                raise RequestError(
                    Code.INVALID_REQUEST, "Last-Event-ID needs the Idempotency-Key of the first request."
                )
            self._resume_after = EventId.parse(last_event_id)
        self._terms = relay.terms(digest=digest, is_async=self._is_async)
        self._reply_headers = {"x-request-id": self._id}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def until_client_leaves() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async def serve() -> None:
            try:
                response = await self._serve(send)
            except Exception as error:
                headers = self._reply_headers | (error.headers if isinstance(error, RateLimitError) else {})
                response = self._dialect.refuse(failure_of(error), self._request_headers, headers)
            if response:
                await response(scope, receive, send)

        tasks = [asyncio.create_task(serve()), asyncio.create_task(until_client_leaves())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await cancel(*(task for task in tasks if not task.done()))

    async def _serve(self, send: Send) -> Response | None:
        """The response to send, or None if it has been streamed."""
        relay = self._relay
        job = await relay.prepare(self._job, self._request, self._key)
        if self._resume_after:
            await relay.confirm(self._id, job.model, self._terms, self._resume_after.head)
        reader = await relay.open(self._id, job, self._terms, self._key, self._reply_headers)
        if self._is_async:
            relay.follow_unread(reader)
            headers = {"location": f"/v1/jobs/{self._id}", "preference-applied": "respond-async"}
            return json_response(describe_job(self._id, reader.job, "queued"), 202, self._reply_headers | headers)
        try:
            if not self._request.stream:
                return await self._whole(reader)
            reply = self._dialect.reply(self._id, reader.job, self._request)
            assert isinstance(reply, StreamedReply)
            is_resumable = bool(self._terms.digest) and reply.media_type == SSE
            stream = EventStream(
                send, self._reply_headers, reply, is_resumable, self._resume_after, self._marks_workers
            )
            await stream.run(reader, before_end=lambda: self._keep(reply))
            return None
        finally:
            relay.release(reader)

    async def _whole(self, reader: Reader) -> Response:
        reply = self._dialect.reply(self._id, reader.job, None)
        body = reply.whole(await read_whole(reader))
        await self._keep(reply)
        return json_response(body, 200, self._reply_headers)

    async def _keep(self, reply: Reply) -> None:
        """Before the client has the reply's end, since it may go on from there at once."""
        if conversation := reply.conversation():
            await self._relay.conversations.keep(conversation, self._key.id)


def _user_of(body: dict[str, Any], headers: Headers) -> object:
    """As Open WebUI, OpenAI's clients or Anthropic's name the person behind a shared key."""
    metadata = body.get("metadata")
    anthropics = metadata.get("user_id") if isinstance(metadata, dict) else None
    return headers.get("x-openwebui-user-id") or body.get("user") or body.get("safety_identifier") or anthropics


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
