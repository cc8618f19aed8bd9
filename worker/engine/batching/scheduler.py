"""Decides what each step computes. There is no prefill or decode phase: one token budget lets sequences catch up."""

from collections import deque
from collections.abc import Iterator

from worker.engine.batching.pages import PagePool, extend_digest
from worker.engine.batching.sequence import Sequence, Span

# Scoring a prompt needs a vocabulary-wide row of logits for each token, so it has a smaller budget than prefill.
MAX_SCORED_TOKENS = 256


class Scheduler:
    def __init__(
        self, pool: PagePool, *, page_size: int, budget: int, context_length: int, spare_rows: int, tile_budget: int = 1
    ) -> None:
        """`budget` is the most tokens in a step, and `tile_budget` the most image tiles. Draft tokens fill a step up to
        `spare_rows` tokens: a step that small is bound by reading the weights, so they are nearly free."""
        self.pool = pool
        self.is_starved = False
        self._page_size = page_size
        self._budget = budget
        self._tile_budget = tile_budget
        self._context_length = context_length
        self._spare_rows = min(spare_rows, budget)
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self._running if sequence in self._running else self._waiting).remove(sequence)
        self._release(sequence)
        self.is_starved &= bool(self._waiting)

    def schedule(self) -> list[Span]:
        spans: list[Span] = []
        budget, scoring_budget, tile_budget = self._budget, MAX_SCORED_TOKENS, self._tile_budget
        self.is_starved = False
        # The oldest go first. Only the youngest can be behind by many tokens, so the others never wait for a prompt.
        while budget and scoring_budget and (sequence := self._next(len(spans))):
            start = sequence.num_computed
            count = min(sequence.length - start, budget)
            if sequence.is_scoring_prompt:
                count = min(count, scoring_budget)
                scoring_budget -= count
            budget -= count
            # The vision tower makes an image tile cost far more than its tokens, so tiles have their own budget.
            tiles = [tile for tile in sequence.tiles if start <= tile.start < start + count]
            if len(tiles) > tile_budget:
                count, budget = tiles[tile_budget].start - start, 0
            tile_budget -= len(tiles)
            if count == 0:
                break
            spans.append(Span(sequence, start, start + count))
            # Pages enter the prefix cache before they are computed, so that the choices of one prompt share them in
            # this very step. That is safe because each layer writes all of a step's keys before it reads any.
            self._share_full_pages(sequence, min(start + count, len(sequence.tokens)))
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
        """The index-th running sequence, with pages for all its tokens; after those, one that was waiting."""
        while index < len(self._running):
            sequence = self._running[index]
            if self._grow(sequence, sequence.length):
                return sequence
            self._preempt(self._running.pop())
        if self._waiting and not self.is_starved:
            if self._admit(self._waiting[0]):
                self._running.append(self._waiting.popleft())
                return self._running[-1]
            self.is_starved = True
        return None

    def _admit(self, sequence: Sequence) -> bool:
        cached = self.pool.find(self._digests(sequence, sequence.first_wanted // self._page_size))
        pages = self.pool.take(self._pages_for(len(sequence.tokens)) - len(cached), cached)
        if pages is None:
            return False
        sequence.pages.extend(pages)
        sequence.num_shared_pages = len(cached)
        sequence.num_computed = len(cached) * self._page_size
        if sequence.num_cached is None:
            sequence.num_cached = min(sequence.num_computed, len(sequence.request.prompt))
        return True

    def _grow(self, sequence: Sequence, num_tokens: int) -> bool:
        missing = self._pages_for(num_tokens) - len(sequence.pages)
        if missing <= 0:
            return True
        pages = self.pool.take(missing)
        sequence.pages.extend(pages or ())
        return pages is not None

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self._waiting.appendleft(sequence)
        self.is_starved = True

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        del sequence.pages[:]

    def _add_draft(self, span: Span, limit: int) -> None:
        sequence = span.sequence
        if span.end == sequence.length and not sequence.is_scoring_prompt:
            limit, num_pending = min(limit, self._context_length - span.end), span.end - len(sequence.tokens)
            draft = sequence.lookup.propose(sequence.tokens, limit + num_pending)[num_pending:]
            if constraint := sequence.request.constraint:
                draft = [] if num_pending else constraint.draft(draft)[:limit]
            if self._grow(sequence, span.end + len(draft)):
                span.set_draft(draft)

    def _share_full_pages(self, sequence: Sequence, num_tokens: int) -> None:
        num_full = num_tokens // self._page_size
        for index in range(sequence.num_shared_pages, num_full):
            self.pool.share(sequence.pages[index], self._digest(sequence, index))
        sequence.num_shared_pages = num_full

    def _digests(self, sequence: Sequence, count: int) -> Iterator[bytes]:
        return (self._digest(sequence, index) for index in range(count))

    def _digest(self, sequence: Sequence, index: int) -> bytes:
        digests, size = sequence.page_digests, self._page_size
        if index == len(digests):
            previous, start = digests[-1] if digests else bytes(16), index * size
            tokens, other = sequence.tokens[start : start + size], sequence.beside_tokens(start, start + size)
            digests.append(extend_digest(previous, tokens, other))
        return digests[index]

    def _pages_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self._page_size)
