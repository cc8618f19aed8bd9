"""Takes jobs from the queue, new or half done, and starts them."""

import asyncio
import logging
import secrets
from concurrent.futures import ThreadPoolExecutor

import msgspec

from shared.chunks import Acceptance, Delta, decode_chunk, merge
from shared.errors import Code, Failure, FatalError, RequestError, brief
from shared.jobs import Job
from shared.logs import JobLog
from shared.queue import scripts
from shared.redis.link import TIMEOUT, RedisUnavailableError
from shared.redis.names import ModelKeys
from shared.system.tasks import back_off, wait_for_event
from worker.model import Model
from worker.queue.commit import Outbox
from worker.queue.heartbeat import Presence
from worker.queue.holdings import Claim, Holdings
from worker.runner import Runner
from worker.tasks.base import Generation
from worker.tasks.tokenize import tokenize

logger = logging.getLogger(__name__)

_ASK_AGAIN_AFTER = 0.01
# Reading a larger job would hold up beats and commits, so it moves to a thread.
_INLINE_BYTES = 2048


class Claimer:
    def __init__(
        self, presence: Presence, holdings: Holdings, outbox: Outbox, runner: Runner, model: Model, max_batch: int
    ) -> None:
        self._presence = presence
        self._holdings = holdings
        self._outbox = outbox
        self._runner = runner
        self._model = model
        self._max_batch = max_batch
        self._readers = ThreadPoolExecutor(4, "tokenise")
        self._admissions: set[asyncio.Task[None]] = set()

    async def keep_watching(self) -> None:
        """Block on the stream without taking from it. If a wake-up is missed, the next beat makes up for it."""
        stream, last_seen = ModelKeys(self._presence.model_name).jobs, b"$"
        pauses = back_off()
        while True:
            try:
                found = await self._presence.link.call(
                    "XREAD", "BLOCK", int(TIMEOUT * 500), "STREAMS", stream, last_seen
                )
            except RedisUnavailableError:
                await asyncio.sleep(next(pauses))
                continue
            pauses = back_off()
            if found:
                last_seen = found[0][1][-1][0]
                self._holdings.wake.set()

    async def keep_claiming(self) -> None:
        wake = self._holdings.wake
        while self._presence.state == "ready":
            wake.clear()
            try:
                answer, _ = await self._claim(alone=False)
                if answer == "suspect":
                    await self._try_suspect()
            except RedisUnavailableError:
                answer = "none"
            if answer == "none":
                await wake.wait()
            elif answer == "later":
                await wait_for_event(wake, _ASK_AGAIN_AFTER)

    async def _try_suspect(self) -> None:
        """Run a job that was in two dying workers with nothing beside it, so that a third death is its own."""
        await asyncio.gather(*self._admissions)
        await asyncio.wrap_future(self._runner.suspend())
        try:
            _, claim = await self._claim(alone=True)
            if claim:
                JobLog(logger, claim.job_id).warning(
                    "it has outlived two workers, so it runs alone until its next token."
                )
                await claim.settled.wait()
        finally:
            self._runner.resume()

    async def _claim(self, *, alone: bool) -> tuple[str, Claim | None]:
        holdings, lease = self._holdings, secrets.token_hex(8)
        yielding = [claim for claim in holdings if claim.is_background]
        num_live = sum(claim.num_slots for claim in holdings if not claim.is_background)
        async with holdings.lock:
            if self._presence.state != "ready":
                return "none", None
            answer, *found = await scripts.claim(
                self._presence.link,
                self._presence.model_name,
                worker=self._presence.id,
                lease=lease,
                fingerprint=self._model.fingerprint,
                adapters=" ".join(self._model.adapters),
                load=len(holdings),
                has_room=num_live < self._max_batch and bool(yielding or not self._model.engine.is_starved),
                has_idle_room=self._num_free > 0,
                alone=alone,
            )
            if not found:
                return answer.decode(), None
            job_id, request, log = found
            claim = Claim(job_id.decode(), lease)
            holdings.add(claim)
        admission = asyncio.create_task(self._admit(claim, request, log))
        self._admissions.add(admission)
        admission.add_done_callback(self._admissions.discard)
        await asyncio.sleep(0)  # Lets it count its choices before the next claim.
        return "job", claim

    @property
    def _num_free(self) -> int:
        free = self._max_batch - sum(claim.num_slots for claim in self._holdings)
        return min(free, -1) if self._model.engine.is_starved else free

    def _make_room(self) -> None:
        """Background jobs give way, youngest first. The next beat puts them back in the queue, to go on later."""
        excess = -self._num_free
        for claim in reversed(list(self._holdings)):
            if claim.is_background and excess > 0:
                excess -= claim.num_slots
                self._holdings.drop(claim)

    async def _admit(self, claim: Claim, found: bytes | int, log: list[bytes]) -> None:
        """The job's next chunk will accept it, or say why not."""
        try:
            if log:
                claim.head = decode_chunk(log[-1]).head
                JobLog(logger, claim.job_id).info("taking over after chunk %d.", claim.head.seq)
            request = await self._fetch(claim, found) if isinstance(found, int) else found
            job = msgspec.json.decode(request, type=Job)
            claim.num_choices, claim.n, claim.is_background = job.num_choices, job.n, job.is_background
            claim.is_counted = job.task != "tokenize"
            if claim.is_counted and not job.is_background:
                self._make_room()
            is_slow = log or job.images or job.tools or job.constraint or self._model.text.vocabulary.is_remote
            if is_slow or len(request) > _INLINE_BYTES:
                work = await asyncio.wrap_future(self._readers.submit(self._prepare, job, log))
            else:
                work = self._prepare(job, log)
        except RequestError as error:
            claim.error, claim.is_done = error.failure, True
        except (FatalError, RedisUnavailableError):  # The worker's own trouble, so the job goes back to the queue.
            self._holdings.drop(claim)
        except Exception as error:
            JobLog(logger, claim.job_id).warning("it cannot be read: %s.", brief(error))
            claim.error, claim.is_done = Failure(Code.INTERNAL, f"The job cannot be read: {brief(error)}."), True
        else:
            if claim in self._holdings:
                self._start(claim, work)
        self._outbox.hurry()

    async def _fetch(self, claim: Claim, size: int) -> bytes:
        """In pieces, between which the worker's beats get through."""
        link, name, request = self._presence.link, self._presence.model_name, bytearray()
        while len(request) < size:
            if not (piece := await scripts.request(link, name, job=claim.job_id, start=len(request))):
                raise RedisUnavailableError("the job is gone")
            request += piece
        return bytes(request)

    def _prepare(self, job: Job, log: list[bytes]) -> Generation | Delta:
        """What the engine is to run, or the job's whole answer."""
        if job.task == "tokenize":
            return tokenize(job, self._model.text, self._model.engine.info)
        committed = merge(delta for chunk in log for delta in decode_chunk(chunk).choices)
        return Generation(job, committed, self._model.text, self._model.engine.info)

    def _start(self, claim: Claim, work: Generation | Delta) -> None:
        model, prompt_tokens = self._model, work.prompt_tokens if isinstance(work, Generation) else 0
        claim.accepted = Acceptance(
            self._presence.id, model.fingerprint, prompt_tokens, model.engine.info.context_length
        )
        if isinstance(work, Generation):
            claim.generation = work
            self._runner.start(work)
        else:
            claim.deltas, claim.is_done = [work], True
