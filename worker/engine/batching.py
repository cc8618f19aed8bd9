"""The batching engine. A step is: schedule, run the model once, sample, and hand each sequence its tokens."""

from collections.abc import Hashable
from itertools import islice

import torch

from worker.engine.batch import Batch, PagedModel
from worker.engine.lora import Adapters
from worker.engine.protocol import Engine, EngineInfo, Output, Request
from worker.engine.sampler import DrawFunction, advance, sample
from worker.engine.scheduler import Scheduler
from worker.engine.sequence import Sequence, Span
from worker.engine.vision import VisionTower


class BatchingEngine(Engine):
    def __init__(
        self,
        info: EngineInfo,
        model: PagedModel,
        scheduler: Scheduler,
        draw: DrawFunction,
        adapters: Adapters | None = None,
        vision: VisionTower | None = None,
    ) -> None:
        self.info = info
        self._model = model
        self._scheduler = scheduler
        self._draw = draw
        self._adapters = adapters or Adapters(None, {})
        self._vision = vision
        self._sequences: dict[Hashable, Sequence] = {}

    @property
    def progress(self) -> int:
        return self._model.progress + (self._vision.progress.count if self._vision else 0)

    @property
    def pages_used(self) -> int:
        return self._scheduler.pool.num_pages - self._scheduler.pool.num_free

    @property
    def is_starved(self) -> bool:
        return self._scheduler.is_starved

    def add(self, request: Request) -> None:
        self._sequences[request.id] = Sequence(request, self._vision.tiles_of(request) if self._vision else None)
        self._scheduler.add(self._sequences[request.id])

    def abort(self, request_id: Hashable) -> None:
        if sequence := self._sequences.pop(request_id, None):
            self._scheduler.remove(sequence)

    @torch.inference_mode()
    def step(self) -> list[Output]:
        try:
            spans = self._scheduler.schedule()
            if not spans:
                return []
            logits = self._model.forward(self._prepare(spans))
            picks = iter(sample(logits, spans, self._draw) if len(logits) else ())
        except Exception:
            # Pages were offered for sharing before they were written.
            self._scheduler.pool.forget_cached()
            raise
        outputs = [advance(span, list(islice(picks, len(span.wanted)))) for span in spans]
        return [output for output in outputs if output.tokens]

    def _prepare(self, spans: list[Span]) -> Batch:
        batch = Batch.of(spans, self._model.page_size)
        if self._vision:
            batch = self._vision.embed(batch, spans, self._adapters)
        self._adapters.use_for_rows([span.sequence.request.adapter for span in spans], batch.span_starts)
        return batch
