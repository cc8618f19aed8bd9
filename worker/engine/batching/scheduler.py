"""Decides what each step computes. There is no prefill or decode phase: one token budget lets sequences catch up."""

from collections import deque

from worker.engine.batching.cache import Cache
from worker.engine.batching.pacing import Pacer
from worker.engine.batching.sequence import Sequence, Span

# Scoring a prompt needs a vocabulary-wide row of logits for each token, so it has a smaller budget than prefill.
MAX_SCORED_TOKENS = 256


class Scheduler:
    def __init__(
        self,
        cache: Cache,
        *,
        budget: int,
        context_length: int,
        spare_rows: int,
        tile_budget: int = 1,
        pacer: Pacer | None = None,
    ) -> None:
        """`budget` is the most tokens in a step, and `tile_budget` the most image tiles. Draft tokens fill a step up to
        `spare_rows` tokens: a step that small is bound by reading the weights, so they are nearly free."""
        self.pacer = pacer
        self.cache = cache
        self.is_starved = False
        self._budget = budget
        self._tile_budget = tile_budget
        self._context_length = context_length
        self._spare_rows = min(spare_rows, budget)
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self._running:
            self._running.remove(sequence)
            self.cache.release(sequence)
        else:
            self._waiting.remove(sequence)
        self.is_starved &= bool(self._waiting)

    def forget_cached(self) -> None:
        """After a step that failed: what it was to write is in the cache already, and may never have been written."""
        while self._running:
            self._preempt(self._running.pop())
        self.cache.forget_cached()

    def schedule(self) -> list[Span]:
        spans: list[Span] = []
        budget, scoring_budget, tile_budget = self._budget, MAX_SCORED_TOKENS, self._tile_budget
        self.is_starved = False
        self.cache.begin_step()
        # The oldest go first. Only the youngest can be behind by many tokens, so the others never wait for a prompt.
        while budget > 0 and scoring_budget > 0 and (sequence := self._next(len(spans))):
            start, most = sequence.num_computed, min(budget, scoring_budget) if sequence.is_scoring_prompt else budget
            if self.pacer and sequence.length - start > 1:
                most = min(most, self.pacer.limit(spans, sequence))
            end = sequence.step_end(min(sequence.length, start + most)) if most else start
            # The vision tower makes an image tile cost far more than its tokens, so tiles have their own budget.
            tiles = [tile for tile in sequence.tiles if start <= tile.start < end]
            if len(tiles) > tile_budget:
                end = tiles[tile_budget].start
            if end == start:
                break
            if not self.cache.reserve(span := Span(sequence, start, end)):
                self._preempt(self._running.pop())
                continue
            spans.append(span)
            budget, tile_budget = budget - (end - start), tile_budget - len(tiles)
            if sequence.is_scoring_prompt:
                scoring_budget -= end - start
            if end < sequence.length:
                budget = 0
        if limit := self._draft_limit(len(spans), self._budget - budget):
            for span in spans:
                self._add_draft(span, limit)
        return spans

    def schedule_after(self, running: list[Span]) -> list[Span]:
        """The step after one whose tokens are still on the device; or nothing, if it has to wait for them."""
        may_draft = self._draft_limit(len(running), len(running)) > 0
        for span in running:
            # These need the step's result first. The next position depends on how much of a draft is accepted, and a
            # grammar drafts from the last token.
            if span.draft or span.sequence.is_scoring_prompt or (may_draft and span.sequence.request.constraint):
                return []
        row = 0
        for span in running:
            span.sequence.num_computed = span.end
            if span.wanted:
                span.sequence.pending_row, row = row, row + 1
        return self.schedule()

    def _draft_limit(self, num_spans: int, num_tokens: int) -> int:
        return 0 if self._waiting or not num_spans else max(self._spare_rows - num_tokens, 0) // num_spans

    def _next(self, index: int) -> Sequence | None:
        """The index-th running sequence; after those, one that was waiting."""
        if index == len(self._running):
            if self.is_starved or not self._waiting or not self.cache.admit(self._waiting[0]):
                return None
            self._running.append(self._waiting.popleft())
        return self._running[index]

    def _preempt(self, sequence: Sequence) -> None:
        self.cache.release(sequence)
        self._waiting.appendleft(sequence)
        self.is_starved = True

    def _add_draft(self, span: Span, limit: int) -> None:
        sequence = span.sequence
        if span.end == sequence.length and not sequence.is_scoring_prompt:
            limit, num_pending = min(limit, self._context_length - span.end), span.end - len(sequence.tokens)
            draft = sequence.lookup.propose(sequence.tokens, limit + num_pending)[num_pending:]
            if constraint := sequence.request.constraint:
                draft = [] if num_pending else constraint.draft(draft)[:limit]
            if draft:
                self.cache.add_draft(span, draft)
