"""All that sequences keep from step to step, as the scheduler sees it: KV pages, and the prefix cache over them.

Some models keep more beside the pages: window pages (windows.py) or recurrent state (states.py). Each of those is a
`Store`, and a sequence can start from a cached prefix only where every store has what it needs.
"""

from typing import Protocol

from worker.engine.batching.batch import CacheSize
from worker.engine.batching.pages import PagePool
from worker.engine.batching.sequence import Sequence, Span
from worker.engine.batching.states import States
from worker.engine.batching.windows import WindowPages


class Store(Protocol):
    pool: PagePool

    def begin_step(self) -> None:
        """Let go of what only the last step needed."""

    def resume_points(self, digests: list[bytes]) -> set[int]:
        """The numbers of these pages after which it has what a sequence needs to go on."""

    def is_worth_waiting(self, digests: list[bytes]) -> bool:
        """The step that is being scheduled will add a resume point at one of these pages."""

    def admit(self, sequence: Sequence, fork: int) -> None:
        """Hold what it needs to go on from `num_computed`. Another sequence had the same tokens up to `fork`, so more
        are likely to come that could start there."""

    def has_room(self, span: Span) -> bool: ...

    def reserve(self, span: Span) -> None: ...

    def room_for_draft(self, span: Span) -> int:
        """How many draft tokens could follow a span that is reserved."""

    def reserve_draft(self, span: Span) -> None: ...

    def release(self, sequence: Sequence) -> None: ...


class Cache:
    def __init__(self, size: CacheSize, page_size: int, window: int = 0) -> None:
        """`window` is the longest that any layer has."""
        self._page_size = page_size
        self._pool = PagePool(size.pages)
        self._stores: list[Store] = []
        if size.window_pages:
            self._stores.append(WindowPages(size.window_pages, page_size, window))
        if size.states:
            self._stores.append(States(size.states, page_size))
        self._pools = [self._pool, *(store.pool for store in self._stores)]

    @property
    def pages_used(self) -> int:
        """The pages that sequences hold. If a store is fuller than the pages are, it counts as that share of them."""
        total = self._pool.num_pages
        return max(total - total * pool.num_free // pool.num_pages for pool in self._pools)

    def begin_step(self) -> None:
        for store in self._stores:
            store.begin_step()

    def admit(self, sequence: Sequence) -> bool:
        """Start a sequence from its longest cached prefix; or not yet, if the next step will have a longer one."""
        size = self._page_size
        pages = self._pool.find(sequence.digest(page, size) for page in range(sequence.first_wanted // size))
        fork = len(pages) * size
        if self._stores:
            digests = [sequence.digest(page, size) for page in range(len(pages))]
            count = max(set.intersection(*(store.resume_points(digests) for store in self._stores)), default=0)
            if any(store.is_worth_waiting(digests[count:]) for store in self._stores):
                return False
            del pages[count:]
        sequence.pages.extend(self._pool.hold(pages))
        sequence.num_shared_pages, sequence.num_computed = len(pages), len(pages) * size
        for store in self._stores:
            store.admit(sequence, fork)
        return True

    def reserve(self, span: Span) -> bool:
        """Give a span all that it writes to, and its sequence pages for all its tokens; or else nothing."""
        sequence, size = span.sequence, self._page_size
        missing = -(-sequence.length // size) - len(sequence.pages)
        if missing > 0 and missing > self._pool.num_free:
            return False
        for store in self._stores:
            if not store.has_room(span):
                return False
        if missing > 0:
            sequence.pages.extend(self._pool.take(missing))
        if sequence.num_cached is None:
            sequence.num_cached = min(span.start, len(sequence.request.prompt))
        for store in self._stores:
            store.reserve(span)
        # Pages enter the prefix cache before they are computed, so that the choices of one prompt share them in this
        # very step. That is safe because each layer writes all of a step's keys before it reads any.
        while (page := sequence.num_shared_pages) < min(span.end, len(sequence.tokens)) // size:
            self._pool.share(sequence.pages[page], sequence.digest(page, size))
            sequence.num_shared_pages += 1
        return True

    def add_draft(self, span: Span, draft: list[int]) -> None:
        """Give a reserved span as much of the draft as there is room for."""
        pages, size = span.sequence.pages, self._page_size
        room = (len(pages) + self._pool.num_free) * size - span.end
        span.set_draft(draft[: min([room, *(store.room_for_draft(span) for store in self._stores)])])
        pages.extend(self._pool.take(-(-(span.end + len(span.draft)) // size) - len(pages)))
        for store in self._stores:
            store.reserve_draft(span)

    def release(self, sequence: Sequence) -> None:
        for store in self._stores:
            store.release(sequence)
        self._pool.release(sequence.pages)
        del sequence.pages[:]

    def forget_cached(self) -> None:
        for pool in self._pools:
            pool.forget_cached()
