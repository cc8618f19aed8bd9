"""Batches the windows of all recordings. Batches run on threads of their own, while this one reads ahead."""

import math
import time
from collections.abc import Hashable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from shared.errors import RequestError
from shared.media.transcription import TranscribeJob
from shared.models.spec import Defaults
from worker.engine.protocol import Engine, EngineInfo, Output, Request
from worker.media.transcription.audio import measure
from worker.media.transcription.recording import Admitted, Recording, Slot
from worker.media.transcription.whisper import Heard, Item, Whisper

# How long a step waits for a batch, and so how long a new request may wait to be seen.
_WAIT = 0.02
# A window may use this many times the CPU time of Whisper's proof. That is several times what the worst one needs.
_ALLOWANCE = 1000
# A process that uses less of a core than this, over this many seconds, is only waiting.
_BUSY_SHARE, _BUSY_OVER = 0.05, 0.25


class _Batch(NamedTuple):
    result: Future[list[Heard]]
    places: list[tuple[Recording, Slot]]
    # In the process's CPU time.
    deadline: float


class TranscriptionEngine(Engine):
    progress = 0

    def __init__(
        self, whisper: Whisper, info: EngineInfo, defaults: Defaults, max_seconds: int, lanes: int, batch_size: int
    ) -> None:
        """`lanes` is how many batches run at once."""
        self.info = info
        self._whisper, self._defaults, self._max_seconds = whisper, defaults, max_seconds
        self._lanes, self._batch_size = lanes, batch_size
        self._threads = ThreadPoolExecutor(lanes, "whisper")
        # In the order in which they get places in a batch.
        self._recordings: dict[Hashable, Recording] = {}
        self._proofs: set[Hashable] = set()
        self._running: list[_Batch] = []
        self._clocks = time.monotonic(), time.process_time()

    def admit(self, job: TranscribeJob) -> Admitted:
        """Any thread may call this."""
        whisper, defaults = self._whisper, self._defaults
        languages = whisper.language_codes(job.languages or [defaults.language or ""]) or whisper.languages
        translate = bool(defaults.translate if job.translate is None else job.translate)
        seconds = measure(job.file.data, self._max_seconds)
        return Admitted(job, seconds, self._max_seconds, languages, translate, whisper.prompt_tokens(job.prompt))

    def add(self, request: Request) -> None:
        if request.media is None:
            self._proofs.add(request.id)
        else:
            self._recordings[request.id] = request.media

    def abort(self, request_id: Hashable) -> None:
        self._proofs.discard(request_id)
        if recording := self._recordings.pop(request_id, None):
            recording.close()

    def step(self) -> list[Output]:
        if self._proofs:
            self._whisper.prove()
            return [Output(self._proofs.pop(), [0])]
        # One window at a time, so that no lane stands idle while the others are read.
        wanting = self._wanting_windows()
        outputs = self._read(wanting[0]) if wanting else []
        while len(self._running) < self._lanes and self._start_batch():
            pass
        self._collect(0 if wanting else _WAIT)
        for request_id, recording in self._recordings.items():
            outputs += [Output(request_id, [], media=delta) for delta in recording.deltas()]
        return outputs

    def _wanting_windows(self) -> list[Hashable]:
        """Together they read ahead only what the lanes can take next, which bounds memory. The emptiest is first."""
        unread = {name: len(one.ready) for name, one in self._recordings.items() if not one.is_read}
        share = math.ceil(self._lanes * self._batch_size / max(len(unread), 1))
        return sorted((name for name, count in unread.items() if count < share), key=unread.__getitem__)

    def _read(self, request_id: Hashable) -> list[Output]:
        recording = self._recordings[request_id]
        try:
            recording.read()
        except RequestError as error:
            self.abort(request_id)
            return [Output(request_id, [], error=error.failure)]
        if not recording.ready:  # It is passing over silence, or what was done before a takeover.
            self._to_the_back(request_id)
        self.progress += 1
        return []

    def _start_batch(self) -> bool:
        """Recordings take turns. What is ready is divided among the lanes, so that they finish together."""
        num_ready = sum(len(recording.ready) for recording in self._recordings.values())
        items: list[Item] = []
        places: list[tuple[Recording, Slot]] = []
        while len(items) < min(self._batch_size, math.ceil(num_ready / self._lanes)):
            fitting = (
                (request_id, recording)
                for request_id, recording in self._recordings.items()
                if recording.ready and (not items or recording.ready[0][0].shape == items[0].shape)
            )
            if not (found := next(fitting, None)):
                break
            item, slot = found[1].ready.popleft()
            items.append(item)
            places.append((found[1], slot))
            self._to_the_back(found[0])
        if items:
            deadline = time.process_time() + _ALLOWANCE * self._whisper.cpu_seconds * len(items)
            self._running.append(_Batch(self._threads.submit(self._whisper.hear, items), places, deadline))
        return bool(items)

    def _to_the_back(self, request_id: Hashable) -> None:
        self._recordings[request_id] = self._recordings.pop(request_id)

    def _collect(self, timeout: float) -> None:
        """Raises what a batch raised, unless all its requests have gone."""
        if overdue := [batch.result for batch in self._running if time.process_time() > batch.deadline]:
            wait(overdue)  # With no progress meanwhile, so that the worker's watchdog decides.
        wait([batch.result for batch in self._running], timeout, FIRST_COMPLETED)
        self._note_work()
        for batch in [batch for batch in self._running if batch.result.done()]:
            self._running.remove(batch)
            self.progress += 1
            if any(recording in self._recordings.values() for recording, _ in batch.places):
                for (_, slot), heard in zip(batch.places, batch.result.result(), strict=True):
                    slot.heard = heard

    def _note_work(self) -> None:
        """CTranslate2 tells nothing during a call. So using the CPU counts as progress, until a batch's deadline."""
        now, used = time.monotonic(), time.process_time()
        if (elapsed := now - self._clocks[0]) >= _BUSY_OVER:
            self.progress += used - self._clocks[1] > _BUSY_SHARE * elapsed
            self._clocks = now, used
