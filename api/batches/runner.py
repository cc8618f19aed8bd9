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
from api.batches.store import OPEN, RUNNING, Batch, Batches
from api.batches.throttle import Throttle, estimate
from api.dialects import dialect_at
from api.dialects.base import Dialect, GenerationRequest
from api.gateway import Gateway, Order
from api.http.errors import STATUS, error_body
from api.jobs.stored import StoredJob
from shared.api_keys import ANYONE
from shared.chunks import Tally, encode
from shared.errors import Code, RedisCallError, RequestError
from shared.queue.job_queue import JobQueue, Retention
from shared.redis.link import RedisUnavailableError
from shared.redis.names import MODEL_NAME
from shared.system.tasks import cancel
from shared.usage import end_user_of

logger = logging.getLogger(__name__)

LEASE_SECONDS = 5
# A run ends after this long if other batches are waiting. Its jobs go on in the meantime.
SLICE_SECONDS = 5
# Or after this long, if it has nothing running and only waits for its key's limits.
_IDLE_SLICE_SECONDS = 1
_MODELS_NOTED = 16
_OUTAGES = (Code.REDIS_UNAVAILABLE, Code.REDIS_FULL, Code.SHUTTING_DOWN)


class BatchRun:
    def __init__(self, gateway: Gateway, batch_id: str, concurrency: int, others_wait: Callable[[], bool]) -> None:
        self._gateway, self._id, self._concurrency, self._others_wait = gateway, batch_id, concurrency, others_wait
        self._batches, self._files = Batches(gateway.link), Files(gateway.link)
        self._lease = secrets.token_hex(8)
        self._batch = Batch(batch_id, {})
        self._throttle = Throttle(gateway)
        self._has_ended_jobs = False

    async def run(self) -> bool:
        """Whether the batch needs another run. The lease keeps out a second run at the same time."""
        if not await self._renew() or self._batch.status not in OPEN:
            return False
        try:
            await self._follow_key()
            if self._batch.status == "validating":
                await self._while_leased(self._validate())
            if self._batch.status == "in_progress" and not self._is_over:
                await self._while_leased(self._run_lines(), may_stop=True)
            if self._batch.status in OPEN and (self._is_over or self._is_whole):
                await self._while_leased(self._finish())
        except RequestError as error:
            if error.failure.code in _OUTAGES:
                raise RedisUnavailableError(error.failure.message) from None
            errors = _errors(error.failure.code, error.failure.message)
            status = "cancelled" if self._batch.status == "cancelling" else "failed"
            await self._while_leased(self._end(status, errors=errors))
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

    async def _follow_key(self) -> None:
        """Takes up the key's limits of now, and cancels the batch if the key has ended."""
        if (ending := await self._throttle.follow(self._batch.api_key)) and self._batch.status in RUNNING:
            errors = _errors(Code.INVALID_API_KEY, f"The batch was cancelled because its API key {ending}.")
            self._batch = await self._batches.move(self._id, RUNNING, "cancelling", errors=errors) or self._batch
            logger.info("Batch %s: its key %s.", self._id, ending)

    async def _while_leased(self, work: Coroutine[Any, Any, None], *, may_stop: bool = False) -> None:
        task, started = asyncio.create_task(work), time.monotonic()
        try:
            while True:
                await asyncio.wait([task], timeout=LEASE_SECONDS / 10)
                if not await self._renew():
                    raise RedisUnavailableError("another batch worker has taken the batch over")
                if task.done():
                    return task.result()
                if may_stop:
                    await self._follow_key()
                    await self._throttle.watch()
                    longest = _IDLE_SLICE_SECONDS if self._throttle.is_idle else SLICE_SECONDS
                    if self._is_over or (time.monotonic() - started > longest and self._others_wait()):
                        return None
        finally:
            await cancel(task)

    async def _content(self) -> AsyncIterator[bytes]:
        return self._files.content(await self._files.get(self._batch.api_key.id, self._batch.fields["input_file_id"]))

    async def _validate(self) -> None:
        longest, models, last_line = self._gateway.settings.max_body_bytes, set[str](), 0

        def note(line: Line) -> None:
            nonlocal last_line
            last_line = line.number
            if len(models) < _MODELS_NOTED and MODEL_NAME.fullmatch(line.model):
                models.add(line.model)

        total, errors = await lines.check(await self._content(), self._batch.fields["endpoint"], longest, note)
        if errors:
            await self._batches.move(self._id, ("validating",), "failed", errors=json.dumps(errors))
        else:
            found = {"total": total, "last_line": last_line, "models": " ".join(sorted(models))}
            await self._batches.move(self._id, ("validating",), "in_progress", **found)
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

        await self._gateway.registry.refresh()
        try:
            async for line in self._unfinished():
                running.add(asyncio.create_task(self._run_line(line)))
                await wait_for_fewer_than(self._concurrency)
            await wait_for_fewer_than(1)
        finally:
            await cancel(*running)

    async def _run_line(self, line: Line) -> None:
        gateway, throttle, job_id = self._gateway, self._throttle, self._job_id(line.number)
        dialect, reader = dialect_at(self._batch.fields["endpoint"]), None
        # The job outlives this run, and its result waits for the next.
        keep_ms = max(self._batch.number("expires_at") - int(time.time()), 0) * 1000 + 60_000
        retention = Retention(keep_ms, keep_ms, digest=job_id)
        try:
            request, _ = await dialect.request.parse(
                line.body | {"stream": False}, gateway.context_of(throttle.api_key)
            )
            if throttle.api_key.is_limited:
                await self._wait_for_limits(line, request, dialect)
            end_user = end_user_of(line.body, {}, gateway.settings.api_keys)
            order = Order(throttle.api_key, job_id, retention, user=self._id, is_background=True, end_user=end_user)
            async with gateway.submit(dialect, request, order) as submission:
                reader = submission.reader
                status, body = 200, await submission.whole()
        except RequestError as error:
            if error.failure.code in _OUTAGES:
                raise
            status, body = STATUS.get(error.failure.code, 500), error_body(error.failure)
        if reader:
            await reader.queue.meter(job_id, reader.transcript.tally)
            await throttle.settle(job_id, reader.queue)
        else:
            await self._abandon(line)
        tally = reader.transcript.tally if reader and status == 200 else None
        await self._record(line, {"status_code": status, "request_id": job_id, "body": body}, None, tally)
        if reader:
            await reader.queue.discard(job_id)

    async def _wait_for_limits(self, line: Line, request: GenerationRequest, dialect: Dialect) -> None:
        registry, name = self._gateway.registry, self._served_name(line)
        if name and name not in registry.cards_for(self._throttle.api_key):
            return  # It is about to be refused.
        context_length = int(registry.card_of(name).get("context_length", 0)) if name else 0
        tokens = estimate(request, dialect.name, context_length)
        await self._throttle.admit(self._job_id(line.number), tokens, name or "", self._queue_of(line))

    def _served_name(self, line: Line) -> str | None:
        for api_key in (self._throttle.api_key, ANYONE):  # The key may have lost the model since the line began.
            with suppress(RequestError):
                return self._gateway.registry.name_of(line.model, api_key)
        return None

    def _queue_of(self, line: Line) -> JobQueue | None:
        name = self._served_name(line)
        return JobQueue(self._gateway.link, self._gateway.registry.cards[name].get("base", name)) if name else None

    async def _abandon(self, line: Line) -> None:
        """For a line that will have no reply, though this run or an earlier one may have queued its job."""
        job_id, queue = self._job_id(line.number), self._queue_of(line)
        if queue and await queue.has(job_id):
            await self._end_job(StoredJob(queue, job_id))
        else:
            await self._throttle.release(job_id)

    async def _end_job(self, job: StoredJob) -> None:
        """It is stopped first, so that it is charged for all that it has made."""
        if self._throttle.api_key.is_metered:
            await job.queue.meter(job.id, await job.tally())
        await job.queue.discard(job.id)
        await self._throttle.settle(job.id, job.queue)

    async def _end_jobs(self) -> None:
        """Ends every job that any run has left. They are found by their lines' numbers, since the file may be gone,
        and in every queue, since a name may have passed to another model."""
        if self._has_ended_jobs or not self._batch.number("total"):
            return
        last_line = self._batch.number("last_line") or lines.MAX_WITH_BLANKS + 1  # An older version did not note it.
        job_ids = [self._job_id(number) for number in range(1, last_line + 1)]
        await self._gateway.registry.refresh()
        for queue in [JobQueue(self._gateway.link, model) for model in self._gateway.registry.queues]:
            for job_id in await queue.present(job_ids):
                await self._end_job(StoredJob(queue, job_id))
        await self._throttle.release_all()
        self._has_ended_jobs = True

    async def _record(
        self, line: Line, response: dict[str, Any] | None, error: dict[str, str] | None, tally: Tally | None = None
    ) -> None:
        result = {"id": f"batch_req_{self._job_id(line.number)}", "custom_id": line.custom_id, "line": line.number}
        text = encode(result | {"response": response, "error": error}) + b"\n"
        await self._batches.record(self._id, line.number, text, tally)

    async def _finish(self) -> None:
        status = "cancelled" if self._batch.status == "cancelling" else "completed" if self._is_whole else "expired"
        if self._batch.number("total") and not self._is_whole:
            await self._end_jobs()  # First, since a long file's errors take a while to write.
            error = {"code": f"batch_{status}", "message": f"The batch was {status} first."}
            async for line in self._unfinished():
                await self._record(line, None, error)
        await self._end(status)

    async def _end(self, status: str, **fields: object) -> None:
        await self._end_jobs()
        await self._renew()
        batch, now = self._batch, int(time.time())
        for kind, outcome, field in (("output", "completed", "output_file_id"), ("errors", "failed", "error_file_id")):
            if size := batch.number(f"{outcome}_bytes"):
                name, expires_at = f"{batch.id}_{kind}.jsonl", now + batch.number("file_ttl")
                file = File(batch.file_id(kind), size, name, "batch_output", now, expires_at)
                fields[field] = (await self._files.publish(batch.api_key.id, file)).id
        await self._batches.move(self._id, OPEN, status, finalizing_at=str(now), **fields)
        logger.info("Batch %s: %s.", self._id, status)

    def _job_id(self, line_number: int) -> str:
        return hashlib.sha256(f"{self._id} {line_number}".encode()).hexdigest()[:32]


def _errors(code: str, message: str) -> str:
    return json.dumps([{"code": code, "message": message, "line": None, "param": None}])
