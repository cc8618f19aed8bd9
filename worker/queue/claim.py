"""Takes jobs from the queue, new or half done, and starts them."""

import asyncio
import logging
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

from shared.chunks import Acceptance, Delta, decode_chunk, merge
from shared.errors import Code, Failure, FatalError, RedisCallError, RequestError, brief
from shared.jobs import decode_job
from shared.logs import JobLog
from shared.queue.job_queue import Claimant, Claimed, NextStep
from shared.system.tasks import back_off
from worker.model import Model
from worker.queue.commit import Committer
from worker.queue.heartbeat import Heartbeat
from worker.queue.holdings import Claim, Holdings
from worker.runner import Runner
from worker.tasks import task_of
from worker.tasks.base import AnyTask

logger = logging.getLogger(__name__)

# Reading a larger job would hold up heartbeats and commits, so it moves to a thread.
_INLINE_BYTES = 2048
# Tokenising takes hundreds of bytes of memory for each of the text's, so new jobs above this are read one at a time.
_LARGE_BYTES = 256 * 1024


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
        claimant: Claimant,
    ) -> None:
        self._heartbeat, self._queue, self._holdings = heartbeat, heartbeat.queue, holdings
        self._committer, self._runner, self._model, self._claimant = committer, runner, model, claimant
        # Takeovers and slow jobs have threads of their own, so that neither waits for the other, nor a small job.
        self._for_small, self._for_slow = ThreadPoolExecutor(3, "admit"), ThreadPoolExecutor(1, "admit-slow")
        self._for_takeovers = ThreadPoolExecutor(2, "take-over")
        self._reading_large = asyncio.Lock()
        self._admissions: set[asyncio.Task[None]] = set()
        self._ready_at = time.monotonic()

    async def keep_watching(self) -> None:
        """A gateway of format 1 rings no doorbell, so the first watcher blocks on the stream, without taking from it.
        So does a worker that has no doorbell. If a wake-up is missed, the next heartbeat makes up for it."""
        heartbeat, last_seen, pauses = self._heartbeat, b"$", back_off()
        while True:
            if heartbeat.watcher != 1 and heartbeat.doorbell.is_subscribed:
                heartbeat.has_arrived.clear()
                await heartbeat.has_arrived.wait()
                last_seen = b"$"
                continue
            try:
                entries = await self._queue.wait_for_entries(last_seen)
            except RedisCallError:
                await asyncio.sleep(next(pauses))
                continue
            pauses = back_off()
            for last_seen, is_offered in entries:  # noqa: B007
                if not (is_offered and heartbeat.doorbell.is_subscribed):
                    self._holdings.wake()

    async def keep_claiming(self) -> None:
        heartbeat, holdings = self._heartbeat, self._holdings
        heartbeat.has_arrived.clear()
        await heartbeat.has_arrived.wait()
        while heartbeat.state == "ready":
            try:
                _, step = await self._claim(alone=False)
                if step == "suspect":
                    await self._try_suspect()
            except RedisCallError:
                step = "wait"
                holdings.has_changed.set()  # Jobs that it may have been given go back with the next heartbeat.
            if step != "wait":
                holdings.wake()
            await holdings.has_prospects.wait()

    async def _try_suspect(self) -> None:
        """Run a job that was in two dying workers with nothing beside it, so that a third death is its fault."""
        await asyncio.gather(*self._admissions)
        await asyncio.wrap_future(self._runner.suspend())
        try:
            for claim in (await self._claim(alone=True))[0]:
                log = JobLog(logger, claim.job_id)
                log.warning("it has outlived two workers, so it runs alone until its next token.")
                await claim.settled.wait()
        finally:
            self._runner.resume()

    async def _claim(self, *, alone: bool) -> tuple[list[Claim], NextStep]:
        holdings, lease = self._holdings, secrets.token_hex(8)
        async with holdings.lock:
            if self._heartbeat.state != "ready":
                return [], "wait"
            entries = [] if alone else holdings.take_offers()
            found, step = await self._queue.claim(self._claimant, lease, holdings.room, entries=entries, alone=alone)
            claims = [Claim(one.job_id, lease, one.wait) for one in found]
            for claim, one in zip(claims, found, strict=True):
                holdings.add(claim)
                self._admissions.add(admission := asyncio.create_task(self._admit(claim, one)))
                admission.add_done_callback(self._admissions.discard)
        await asyncio.sleep(0)  # Lets them learn their cost before the next claim.
        return claims, step

    def _make_room(self) -> None:
        """Background jobs give way, youngest first, and go on later."""
        excess = -self._holdings.num_free
        for claim in reversed(list(self._holdings) if excess > 0 else []):
            if claim.is_background and excess > 0:
                excess -= claim.num_slots
                self._holdings.give_back(claim)

    async def _admit(self, claim: Claim, found: Claimed) -> None:
        """The job's next chunk will accept it, or say why not."""
        size = found.request if isinstance(found.request, int) else len(found.request)
        is_large = size > _LARGE_BYTES and not found.log
        try:
            if found.log:
                claim.head = decode_chunk(found.log[-1]).head
                JobLog(logger, claim.job_id).info("taking over after chunk %d.", claim.head.seq)
            async with self._reading_large if is_large else nullcontext():
                if claim not in self._holdings:
                    return
                task = await self._read(claim, found)
                if found.log or size > _INLINE_BYTES or not task.is_quick_to_admit:
                    is_slow = is_large or task.is_slow_to_admit
                    threads = self._for_takeovers if found.log else self._for_slow if is_slow else self._for_small
                    answer = await asyncio.wrap_future(threads.submit(_resume, task, found.log))
                else:
                    answer = task.begin([])
        except RequestError as error:
            if min_context := self._context_needed(error.failure, claim, found):
                await self._committer.pass_on(claim, min_context)
            else:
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

    async def _read(self, claim: Claim, found: Claimed) -> AnyTask:
        request = found.request
        if not (
            text := await self._queue.fetch_request(claim.job_id, request) if isinstance(request, int) else request
        ):
            raise _LostError
        task = claim.task = task_of(decode_job(text), self._model)
        if not await self._queue.load_blobs(claim.job_id, task.job.blobs):
            await self._queue.discard(claim.job_id)
            raise _LostError
        if task.job.uses_engine and not task.job.is_background:
            self._make_room()
        return task

    def _context_needed(self, failure: Failure, claim: Claim, found: Claimed) -> int | None:
        """For a job that is too long for this worker, but that another has accepted or might accept."""
        adapter = claim.task.job.adapter if claim.task else None
        own, longest = self._claimant.context_length, self._queue.contexts.longest(adapter)
        if failure.code != Code.CONTEXT_LENGTH_EXCEEDED or not (found.log or longest > own):
            return None
        # One that fits nowhere still goes to the longest, whose refusal gives the model's true limit.
        return max(min(failure.sizes[0] + 1 if failure.sizes else 0, longest), own + 1)

    def _start(self, claim: Claim, task: AnyTask, answer: list[Delta] | None) -> None:
        claimant = self._claimant
        # Clients cut their prompts to this, so it is the model's and not this worker's.
        context = max(claimant.context_length, self._queue.contexts.longest(task.job.adapter))
        queued_at, claimed_at, is_cold = claim.wait
        ready_ms = int((claim.claimed_at - self._ready_at) * 1000)
        load_ms = max(claimed_at - queued_at - ready_ms, 0) if is_cold else 0
        claim.accepted = Acceptance(
            claimant.worker, claimant.fingerprint, task.prompt_tokens, context, queued_at, claimed_at, load_ms
        )
        if answer is None:
            self._runner.start(task)
        else:
            claim.deltas, claim.is_done = answer, True


def _resume(task: AnyTask, log: list[bytes]) -> list[Delta] | None:
    chunks = list(map(decode_chunk, log))
    task.accepted_size = next((chunk.accepted.prompt_tokens for chunk in chunks if chunk.accepted), None)
    return task.begin(merge(delta for chunk in chunks for delta in chunk.choices))
