"""One run of a batch. It may be stopped or killed at any point: the next run goes on from what Redis holds.

Each line's job has an id that follows from the line, so a later run finds a job that an earlier one began, and each
result is recorded together with the mark that its line is finished.
"""

import asyncio
import hashlib
import json
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import suppress
from typing import Any

from api.batches import lines
from api.batches.files import File, Files
from api.batches.lines import Line
from api.batches.store import OPEN, Batch, Batches
from api.dialects import dialect_at
from api.gateway import Gateway, Order
from api.http.errors import STATUS, error_body
from shared.chunks import Tally, encode
from shared.errors import Code, RedisCallError, RequestError
from shared.queue.job_queue import JobQueue, Retention
from shared.redis.link import RedisUnavailableError
from shared.system.tasks import cancel

logger = logging.getLogger(__name__)

LEASE_SECONDS = 5
# A run ends after this long if other batches are waiting. Its jobs go on in the meantime.
SLICE_SECONDS = 5
_OUTAGES = (Code.REDIS_UNAVAILABLE, Code.REDIS_FULL, Code.SHUTTING_DOWN)


class BatchRun:
    def __init__(self, gateway: Gateway, batch_id: str, concurrency: int, others_wait: Callable[[], bool]) -> None:
        self._gateway, self._id, self._concurrency, self._others_wait = gateway, batch_id, concurrency, others_wait
        self._batches, self._files = Batches(gateway.link), Files(gateway.link)
        self._lease = secrets.token_hex(8)
        self._batch = Batch(batch_id, {})

    async def run(self) -> bool:
        """Whether the batch needs another run. The lease keeps out a second run at the same time."""
        if not await self._renew() or self._batch.status not in OPEN:
            return False
        try:
            if self._batch.status == "validating":
                await self._while_leased(self._validate())
            if self._batch.status == "in_progress" and not self._is_over:
                await self._while_leased(self._run_lines(), may_stop=True)
            if self._batch.status in OPEN and (self._is_over or self._is_whole):
                await self._while_leased(self._finish())
        except RequestError as error:
            if error.failure.code in _OUTAGES:
                raise RedisUnavailableError(error.failure.message) from None
            problem = [{"code": error.failure.code, "message": error.failure.message, "line": None, "param": None}]
            await self._end("cancelled" if self._batch.status == "cancelling" else "failed", errors=json.dumps(problem))
        finally:
            with suppress(RedisCallError):
                self._batch = await self._batches.lease(self._id, self._lease, 0) or self._batch
        return self._batch.status in OPEN

    @property
    def _is_over(self) -> bool:
        return self._batch.status == "cancelling" or time.time() > self._batch.number("expires_at")

    @property
    def _is_whole(self) -> bool:
        return 0 < self._batch.number("total") <= self._batch.number("completed") + self._batch.number("failed")

    async def _renew(self) -> bool:
        batch = await self._batches.lease(self._id, self._lease, LEASE_SECONDS)
        self._batch = batch or self._batch
        return batch is not None

    async def _while_leased(self, work: Coroutine[Any, Any, None], *, may_stop: bool = False) -> None:
        task, started = asyncio.create_task(work), time.monotonic()
        try:
            while True:
                await asyncio.wait([task], timeout=LEASE_SECONDS / 10)
                if not await self._renew():
                    raise RedisUnavailableError("another batch worker has taken the batch over")
                if task.done():
                    return task.result()
                if may_stop and (self._is_over or (time.monotonic() - started > SLICE_SECONDS and self._others_wait())):
                    return None
        finally:
            await cancel(task)

    async def _content(self) -> AsyncIterator[bytes]:
        return self._files.content(await self._files.get(self._batch.api_key.id, self._batch.fields["input_file_id"]))

    async def _validate(self) -> None:
        longest = self._gateway.settings.max_body_bytes
        total, errors = await lines.check(await self._content(), self._batch.fields["endpoint"], longest)
        if errors:
            await self._batches.move(self._id, ("validating",), "failed", errors=json.dumps(errors))
        else:
            await self._batches.move(self._id, ("validating",), "in_progress", total=total)
        logger.info("Batch %s: %s.", self._id, "its file has mistakes" if errors else f"running {total} requests")

    async def _unfinished(self) -> AsyncIterator[Line]:
        finished = await self._batches.finished_lines(self._id)
        async for number, text in lines.texts(await self._content(), self._gateway.settings.max_body_bytes):
            if number not in finished:
                yield lines.parse(number, text, self._batch.fields["endpoint"])

    async def _run_lines(self) -> None:
        running: set[asyncio.Task[None]] = set()

        async def wait_for_fewer_than(count: int) -> None:
            while len(running) >= count:
                for task in (await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED))[0]:
                    running.remove(task)
                    task.result()

        try:
            async for line in self._unfinished():
                running.add(asyncio.create_task(self._run_line(line)))
                await wait_for_fewer_than(self._concurrency)
            await wait_for_fewer_than(1)
        finally:
            await cancel(*running)

    async def _run_line(self, line: Line) -> None:
        gateway, api_key, job_id = self._gateway, self._batch.api_key.without_limits(), self._job_id(line)
        dialect, queue = dialect_at(self._batch.fields["endpoint"]), None
        tally = None
        # The job outlives this run, and its result waits for the next.
        keep_ms = max(self._batch.number("expires_at") - int(time.time()), 0) * 1000 + 60_000
        order = Order(api_key, job_id, Retention(keep_ms, keep_ms, digest=job_id), user=self._id, is_background=True)
        try:
            request, _ = await dialect.request.parse(line.body | {"stream": False}, gateway.context_of(api_key))
            async with gateway.submit(dialect, request, order) as submission:
                queue = submission.reader.queue
                status, body = 200, await submission.whole()
                tally = submission.reader.transcript.tally
        except RequestError as error:
            if error.failure.code in _OUTAGES:
                raise
            status, body = STATUS.get(error.failure.code, 500), error_body(error.failure)
        await self._record(line, {"status_code": status, "request_id": job_id, "body": body}, None, tally)
        if queue:
            await queue.discard(job_id)

    async def _record(
        self, line: Line, response: dict[str, Any] | None, error: dict[str, str] | None, tally: Tally | None = None
    ) -> None:
        result = {"id": f"batch_req_{self._job_id(line)}", "custom_id": line.custom_id, "line": line.number}
        text = encode(result | {"response": response, "error": error}) + b"\n"
        await self._batches.record(self._id, line.number, text, tally)

    async def _finish(self) -> None:
        status = "cancelled" if self._batch.status == "cancelling" else "completed" if self._is_whole else "expired"
        if self._batch.number("total") and not self._is_whole:
            await self._gateway.registry.refresh()
            error = {"code": f"batch_{status}", "message": f"The batch was {status} first."}
            cards = self._gateway.registry.cards
            async for line in self._unfinished():
                if isinstance(name := line.body.get("model"), str) and name in cards:  # It may have been begun.
                    await JobQueue(self._gateway.link, cards[name].get("base", name)).discard(self._job_id(line))
                await self._record(line, None, error)
        await self._end(status)

    async def _end(self, status: str, **fields: object) -> None:
        await self._renew()
        batch, now = self._batch, int(time.time())
        for kind, outcome, field in (("output", "completed", "output_file_id"), ("errors", "failed", "error_file_id")):
            if size := batch.number(f"{outcome}_bytes"):
                name, expires_at = f"{batch.id}_{kind}.jsonl", now + batch.number("file_ttl")
                file = File(batch.file_id(kind), size, name, "batch_output", now, expires_at)
                fields[field] = (await self._files.publish(batch.api_key.id, file)).id
        await self._batches.move(self._id, OPEN, status, finalizing_at=str(now), **fields)
        logger.info("Batch %s: %s.", self._id, status)

    def _job_id(self, line: Line) -> str:
        return hashlib.sha256(f"{self._id} {line.number}".encode()).hexdigest()[:32]
