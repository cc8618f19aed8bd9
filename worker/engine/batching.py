"""The batching engine. A step is: schedule, run the model once, sample, and hand each sequence its tokens."""

from collections.abc import Hashable
from itertools import islice

import torch

from worker.engine.batch import Batch, PagedModel
from worker.engine.protocol import EngineInfo, Output, Request
from worker.engine.sampler import DrawFunction, Pick, sample
from worker.engine.scheduler import Scheduler
from worker.engine.sequence import Sequence, Span


class BatchingEngine:
    def __init__(self, info: EngineInfo, model: PagedModel, scheduler: Scheduler, draw: DrawFunction) -> None:
        self.info = info
        self._model = model
        self._scheduler = scheduler
        self._draw = draw
        self._sequences: dict[Hashable, Sequence] = {}

    @property
    def progress(self) -> int:
        return self._model.progress

    @property
    def pages_used(self) -> int:
        return self._scheduler.pool.num_pages - self._scheduler.pool.num_free

    @property
    def is_starved(self) -> bool:
        return self._scheduler.is_starved

    def add(self, request: Request) -> None:
        self._sequences[request.id] = Sequence(request)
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
            logits = self._model.forward(Batch.of(spans, self._model.page_size))
            picks = iter(sample(logits, spans, self._draw) if len(logits) else ())
        except Exception:
            # Pages were offered for sharing before they were written.
            self._scheduler.pool.forget_cached()
            raise
        outputs = [_advance(span, list(islice(picks, len(span.wanted)))) for span in spans]
        return [output for output in outputs if output.tokens]


def _advance(span: Span, picks: list[Pick]) -> Output:
    sequence = span.sequence
    output = Output(sequence.request.id, [], cached_tokens=sequence.num_cached or 0)
    sequence.num_computed = span.end
    if sequence.is_scoring_prompt:
        num_in_prompt = min(len(picks), len(sequence.tokens) - 1 - span.wanted.start)
        sequence.prompt_scores += [pick.score for pick in picks[:num_in_prompt] if pick.score]
        picks = picks[num_in_prompt:]
        if picks:
            sequence.is_scoring_prompt = False
            output.prompt_scores = sequence.prompt_scores

    # The pick after a guess counts only if that guess is what was drawn, so guessing never changes the output.
    accepted = 0
    while accepted < len(span.guesses) and picks[accepted].token == span.guesses[accepted]:
        accepted += 1
    if span.guesses:
        sequence.lookup.learn(len(span.guesses), accepted)
    output.tokens = [pick.token for pick in picks[: accepted + 1]]
    output.scores = [pick.score for pick in picks[: accepted + 1] if pick.score]
    sequence.tokens += output.tokens
    sequence.num_computed += accepted
    return output
