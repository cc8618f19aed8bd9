"""The batching engine. A step is: schedule, run the model once, sample, and hand each sequence its tokens.

On a GPU the next step's model is launched before this step's tokens are read, and takes them from the device. So the
caller detokenises one step, and the engine prepares the one after the next, while the GPU runs the one between.
"""

from collections.abc import Hashable
from contextlib import nullcontext
from typing import NamedTuple

import torch

from worker.engine.batching.batch import Batch, PagedModel
from worker.engine.batching.scheduler import Scheduler
from worker.engine.batching.sequence import Sequence, Span
from worker.engine.bridge.vision import VisionTower
from worker.engine.protocol import Engine, EngineInfo, Output, Request
from worker.engine.sampling.sampler import Sampler, advance


class _Launched(NamedTuple):
    spans: list[Span]
    logits: torch.Tensor


class BatchingEngine(Engine):
    def __init__(
        self,
        info: EngineInfo,
        model: PagedModel,
        scheduler: Scheduler,
        sampler: Sampler,
        vision: VisionTower | None = None,
    ) -> None:
        self.info = info
        self._model = model
        self._scheduler = scheduler
        self._sampler = sampler
        self._vision = vision
        self._sequences: dict[Hashable, Sequence] = {}
        self._ahead: _Launched | None = None

    @property
    def progress(self) -> int:
        return self._model.progress + (self._vision.progress.count if self._vision else 0)

    @property
    def pages_used(self) -> int:
        return self._scheduler.cache.pages_used

    @property
    def is_starved(self) -> bool:
        return self._scheduler.is_starved

    def add(self, request: Request) -> None:
        self._sequences[request.id] = Sequence(request, self._vision.tiles_of(request) if self._vision else None)
        self._scheduler.add(self._sequences[request.id])

    def abort(self, request_id: Hashable) -> None:
        """Its pages are freed at once. A launched step may still write to them, but before any later step does."""
        if sequence := self._sequences.pop(request_id, None):
            sequence.is_aborted = True
            self._scheduler.remove(sequence)
            self._sampler.forget(sequence)
            if self._vision:
                self._vision.forget(sequence)
            if self._ahead and all(span.sequence.is_aborted for span in self._ahead.spans):
                self._ahead = None

    @torch.inference_mode()
    def step(self) -> list[Output]:
        try:
            launched, self._ahead = self._ahead or self._launch(self._scheduler.schedule()), None
            if launched is None:
                return []
            spans, logits = launched
            # Sampling is not launched ahead with the model: a grammar's mask depends on the previous step's token.
            drawn = self._sampler.launch(logits, spans) if len(logits) else None
            if self._model.is_asynchronous:
                self._ahead = self._launch(self._scheduler.schedule_after(spans), drawn.tokens if drawn else None)
            picks = drawn.collect() if drawn else []
        except Exception:
            self._ahead = None
            self._scheduler.forget_cached()
            raise
        outputs, row = [], 0
        for span in spans:
            own, row = picks[row : row + len(span.wanted)], row + len(span.wanted)
            if not span.sequence.is_aborted and (output := advance(span, own)).tokens:
                outputs.append(output)
        return outputs

    def _launch(self, spans: list[Span], drawn: torch.Tensor | None = None) -> _Launched | None:
        if not spans:
            return None
        batch = Batch.of(spans, self._model.page_size, drawn=drawn)
        if self._vision:
            batch = self._vision.embed(batch, spans)
        with pacer.timing(spans) if (pacer := self._scheduler.pacer) else nullcontext():
            return _Launched(spans, self._model.forward(batch))
