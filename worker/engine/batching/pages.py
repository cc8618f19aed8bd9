"""Who holds which page of the KV cache. Full pages are shared by a hash of all the tokens up to their end."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable


def extend_digest(previous: bytes, tokens: list[int], other: bytes) -> bytes:
    # A collision would give one request another's context, so the hash is a cryptographic one.
    return hashlib.blake2b(previous + array("i", tokens).tobytes() + other, digest_size=16).digest()


class PagePool:
    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._holders = [0] * num_pages
        # A stack with the low pages on top: memory that is never needed is never touched.
        self._blank = list(reversed(range(num_pages)))
        # Cached pages that nobody holds, the least recently used first.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._idle)

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The cached pages for as many of the digests, from the first, as there are."""
        pages = []
        for digest in digests:
            if (page := self._page_of.get(digest)) is None:
                break
            pages.append(page)
        return pages

    def take(self, count: int, shared: Iterable[int] = ()) -> list[int] | None:
        """Hold the `shared` pages and `count` new ones, or nothing at all if there are too few."""
        pages = list(shared)
        if count + sum(page in self._idle for page in pages) > self.num_free:
            return None
        for page in pages:
            self._idle.pop(page, None)
        pages += [self._blank.pop() if self._blank else self._evict() for _ in range(count)]
        for page in pages:
            self._holders[page] += 1
        return pages

    def share(self, page: int, digest: bytes) -> None:
        if digest not in self._page_of:
            self._page_of[digest], self._digest_of[page] = page, digest

    def release(self, pages: Iterable[int]) -> None:
        # Last page first, so that a prefix is evicted from its end.
        for page in reversed(list(pages)):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                if page in self._digest_of:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def forget_cached(self) -> None:
        self._blank += self._idle
        self._idle.clear()
        self._page_of.clear()
        self._digest_of.clear()

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._digest_of.pop(page)]
        return page
