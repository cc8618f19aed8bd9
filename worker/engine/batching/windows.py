"""The pages of the layers with a sliding window. A sequence holds only those that its next step can see.

A sequence can resume only where the whole window before it is cached. So a few windows of each prompt go into the
prefix cache, and the last of each reply. All other pages are used again as soon as they fall behind.
"""

from dataclasses import dataclass

from worker.engine.batching.pages import PagePool
from worker.engine.batching.sequence import PROMPT_TAIL, Sequence, Span

# Pages that are held behind the window, so that a chat's next turn may part from a reply a little before its end.
_SLACK = 2


def most_window_pages(window: int, step: int, page_size: int) -> int:
    """The most that a sequence holds while a step computes `step` of its tokens."""
    return -(-(window + step) // page_size) + 1 + _SLACK


@dataclass
class _Holding:
    # It holds `window_pages[first:stop]`.
    first: int
    stop: int
    # The places in `window_pages` of those that go into the prefix cache.
    kept: set[int]


class WindowPages:
    def __init__(self, num_pages: int, page_size: int, window: int) -> None:
        self.pool = PagePool(num_pages)
        self._page_size, self._window = page_size, window
        self._holdings: dict[Sequence, _Holding] = {}

    def begin_step(self) -> None:
        for sequence, holding in self._holdings.items():
            if (first := self._first_seen(sequence.num_computed) - _SLACK) > holding.first:
                self.pool.release(sequence.window_pages[holding.first : first])
                holding.first = first

    def resume_points(self, digests: list[bytes]) -> set[int]:
        points, first_cached = set(), 0
        for count, digest in enumerate(digests, 1):
            if digest not in self.pool:
                first_cached = count
            if first_cached <= self._first_seen(count * self._page_size):
                points.add(count)
        return points

    def is_worth_waiting(self, digests: list[bytes]) -> bool:
        return False  # Like the other pages, these can be read in the step that writes them.

    def admit(self, sequence: Sequence, fork: int) -> None:
        size, length = self._page_size, len(sequence.request.prompt)
        first, stop = self._first_seen(sequence.num_computed), sequence.num_computed // size
        cached = self.pool.find(sequence.digest(page, size) for page in range(first, stop))
        sequence.window_pages.extend([0] * first + self.pool.hold(cached))
        # Another prompt can then part from this one anywhere in its first window or its last, or at a few points
        # between; and where this one parted from an earlier one.
        kept = set(range(self._first_seen((length - PROMPT_TAIL - self._window) // size * size), length // size))
        marks = [self._window]
        while marks[-1] < length:
            marks.append(4 * marks[-1])
        for count in (mark // size for mark in (*marks[:-1], fork)):
            kept.update(range(self._first_seen(count * size), count))
        self._holdings[sequence] = _Holding(first, stop, kept)

    def has_room(self, span: Span) -> bool:
        holding, size = self._holdings[span.sequence], self._page_size
        if -(-span.end // size) - holding.first > self.pool.num_pages:  # It would wait for ever.
            raise RuntimeError(f"a step of {span.end - span.start} tokens does not fit in the sliding layers' cache")
        # A prompt needs room for its later steps too, or it would be begun and preempted again and again.
        most = min(most_window_pages(self._window, span.end - span.start, size), self.pool.num_pages)
        return min(-(-span.sequence.length // size), holding.first + most) - holding.stop <= self.pool.num_free

    def reserve(self, span: Span) -> None:
        sequence = span.sequence
        self._grow(sequence, span.end)
        kept = self._holdings[sequence].kept
        for page in range(sequence.num_shared_pages, min(span.end, len(sequence.tokens)) // self._page_size):
            if page in kept:
                self._share(sequence, page)

    def room_for_draft(self, span: Span) -> int:
        return (self._holdings[span.sequence].stop + self.pool.num_free) * self._page_size - span.end

    def reserve_draft(self, span: Span) -> None:
        self._grow(span.sequence, span.end + len(span.draft))

    def release(self, sequence: Sequence) -> None:
        holding = self._holdings.pop(sequence)
        for page in range(holding.first, sequence.num_shared_pages):
            self._share(sequence, page)
        self.pool.release(sequence.window_pages[holding.first : holding.stop])
        del sequence.window_pages[:]

    def _grow(self, sequence: Sequence, num_tokens: int) -> None:
        holding, pages = self._holdings[sequence], sequence.window_pages
        if len(pages) < len(sequence.pages):
            pages.extend([0] * (len(sequence.pages) - len(pages)))
        while holding.stop * self._page_size < num_tokens:
            [pages[holding.stop]] = self.pool.take(1)
            holding.stop += 1

    def _share(self, sequence: Sequence, page: int) -> None:
        self.pool.share(sequence.window_pages[page], sequence.digest(page, self._page_size))

    def _first_seen(self, position: int) -> int:
        """The first page in the window of the token at `position`."""
        return max(position + 1 - self._window, 0) // self._page_size
