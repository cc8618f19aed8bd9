"""Takes jobs from the queue, new or half done, and starts them."""

import asyncio
import logging
import secrets
from concurrent.futures import ThreadPoolExecutor

from shared.chunks import Acceptance, Delta, decode_chunk, merge
from shared.errors import Code, Failure, FatalError, RedisCallError, RequestError, brief
from shared.jobs import decode_job
from shared.logs import JobLog
from shared.queue.job_queue import Claimant, Claimed, NoJob
from shared.system.tasks import back_off, wait_for_event
from worker.model import Model
from worker.queue.commit import Committer
from worker.queue.heartbeat import Heartbeat
from worker.queue.holdings import Claim, Holdings
from worker.runner import Runner
from worker.tasks import task_of
from worker.tasks.base import AnyTask

logger = logging.getLogger(__name__)

_ASK_AGAIN_AFTER = 0.01
# Reading a larger job would hold up heartbeats and commits, so it moves to a thread.
_INLINE_BYTES = 2048


class _LostError(Exception):
    """Redis no longer has all of a job. Its reader will restore it, if it has one."""


class Claimer:
    def __init__(
        self,
        heartbeat: Heartbeat,
        holdings: Holdings,
        committer: Committer,
        runner: Runner,
        model: Model,
        max_batch: int,
    ) -> None:
        self._heartbeat, self._queue = heartbeat, heartbeat.queue
        self._holdings = holdings
        self._committer = committer
        self._runner = runner
        self._model = model
        self._max_batch = max_batch
        self._threads = ThreadPoolExecutor(4, "admit")
        self._admissions: set[asyncio.Task[None]] = set()

    async def keep_watching(self) -> None:
        """Block on the stream without taking from it. If a wake-up is missed, the next heartbeat makes up for it."""
        last_seen, pauses = b"$", back_off()
        while True:
            try:
                newest = await self._queue.wait_for_entry(last_seen)
            except RedisCallError:
                await asyncio.sleep(next(pauses))
                continue
            if newest != last_seen:
                self._holdings.wake.set()
            last_seen, pauses = newest, back_off()

    async def keep_claiming(self) -> None:
        wake = self._holdings.wake
        while self._heartbeat.state == "ready":
            wake.clear()
            try:
                answer = await self._claim(alone=False)
                if answer == "suspect":
                    await self._try_suspect()
            except RedisCallError:
                answer = "none"
            if answer == "none":
                await wake.wait()
            elif answer == "later":
                await wait_for_event(wake, _ASK_AGAIN_AFTER)

    async def _try_suspect(self) -> None:
        """Run a job that was in two dying workers with nothing beside it, so that a third death is its fault."""
        await asyncio.gather(*self._admissions)
        await asyncio.wrap_future(self._runner.suspend())
        try:
            if isinstance(claim := await self._claim(alone=True), Claim):
                JobLog(logger, claim.job_id).warning(
                    "it has outlived two workers, so it runs alone until its next token."
                )
                await claim.settled.wait()
        finally:
            self._runner.resume()

    async def _claim(self, *, alone: bool) -> Claim | NoJob:
        holdings, lease = self._holdings, secrets.token_hex(8)
        yielding = [claim for claim in holdings if claim.is_background]
        num_live = sum(claim.num_slots for claim in holdings if not claim.is_background)
        async with holdings.lock:
            if self._heartbeat.state != "ready":
                return "none"
            claimant = Claimant(
                self._heartbeat.id,
                self._model.fingerprint,
                self._model.adapters,
                self._model.tasks,
                load=len(holdings),
                has_room=num_live < self._max_batch and bool(yielding or not self._model.engine.is_starved),
                has_idle_room=self._num_free > 0,
                alone=alone,
            )
            if isinstance(found := await self._queue.claim(claimant, lease), str):
                return found
            claim = Claim(found.job_id, lease)
            holdings.add(claim)
        admission = asyncio.create_task(self._admit(claim, found))
        self._admissions.add(admission)
        admission.add_done_callback(self._admissions.discard)
        await asyncio.sleep(0)  # Lets it learn its cost before the next claim.
        return claim

    @property
    def _num_free(self) -> int:
        free = self._max_batch - sum(claim.num_slots for claim in self._holdings)
        return min(free, -1) if self._model.engine.is_starved else free

    def _make_room(self) -> None:
        """Background jobs give way, youngest first. The next heartbeat puts them back in the queue, to go on later."""
        excess = -self._num_free
        for claim in reversed(list(self._holdings)):
            if claim.is_background and excess > 0:
                excess -= claim.num_slots
                self._holdings.drop(claim)

    async def _admit(self, claim: Claim, found: Claimed) -> None:
        """The job's next chunk will accept it, or say why not."""
        try:
            if found.log:
                claim.head = decode_chunk(found.log[-1]).head
                JobLog(logger, claim.job_id).info("taking over after chunk %d.", claim.head.seq)
            request = await self._request_of(found)
            task = claim.task = task_of(decode_job(request), self._model)
            if not await self._queue.load_blobs(claim.job_id, task.job.blobs):
                await self._queue.discard(claim.job_id)
                raise _LostError
            if task.job.uses_engine and not task.job.is_background:
                self._make_room()
            if found.log or len(request) > _INLINE_BYTES or not task.is_quick_to_admit:
                answer = await asyncio.wrap_future(self._threads.submit(_resume, task, found.log))
            else:
                answer = task.begin([])
        except RequestError as error:
            claim.error, claim.is_done = error.failure, True
        except (FatalError, RedisCallError, _LostError):  # Not the job's fault, so it is not failed.
            self._holdings.drop(claim)
        except Exception as error:
            JobLog(logger, claim.job_id).warning("it cannot be read: %s.", brief(error))
            claim.error, claim.is_done = Failure(Code.INTERNAL, f"The job cannot be read: {brief(error)}."), True
        else:
            if claim in self._holdings:
                self._start(claim, task, answer)
        self._committer.hurry()

    async def _request_of(self, found: Claimed) -> bytes:
        if isinstance(found.request, bytes):
            return found.request
        if request := await self._queue.fetch_request(found.job_id, found.request):
            return request
        raise _LostError

    def _start(self, claim: Claim, task: AnyTask, answer: list[Delta] | None) -> None:
        context_length = self._model.engine.info.context_length
        claim.accepted = Acceptance(self._heartbeat.id, self._model.fingerprint, task.prompt_tokens, context_length)
        if answer is None:
            self._runner.start(task)
        else:
            claim.deltas, claim.is_done = answer, True


def _resume(task: AnyTask, log: list[bytes]) -> list[Delta] | None:
    return task.begin(merge(delta for chunk in log for delta in decode_chunk(chunk).choices))
