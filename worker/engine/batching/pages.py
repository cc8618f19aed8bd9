"""Who holds which page of the KV cache. Full pages are shared by a hash of all the tokens up to their end."""

from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """Slots of recurrent state are kept in one too. A slot that is shared is a snapshot."""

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

    @property
    def num_blank(self) -> int:
        """Those that can be taken without evicting any."""
        return len(self._blank)

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._page_of

    def is_shared(self, page: int) -> bool:
        return page in self._digest_of

    def num_holders(self, page: int) -> int:
        return self._holders[page]

    def find(self, digests: Iterable[bytes]) -> list[int]:
        """The cached pages for as many of the digests, from the first, as there are."""
        pages = []
        for digest in digests:
            if (page := self._page_of.get(digest)) is None:
                break
            pages.append(page)
        return pages

    def hold(self, pages: list[int]) -> list[int]:
        """Hold pages that `find` gave."""
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] += 1
        return pages

    def take(self, count: int) -> list[int]:
        """Hold `count` new pages, which must be no more than `num_free`."""
        return self.hold([self._blank.pop() if self._blank else self._evict() for _ in range(count)])

    def share(self, page: int, digest: bytes) -> None:
        """Put a held page in the cache. It replaces an idle copy, which would be evicted sooner."""
        if (copy := self._page_of.get(digest)) is not None and copy in self._idle:
            self.unshare(copy)
        if digest not in self._page_of:
            self._page_of[digest], self._digest_of[page] = page, digest

    def unshare(self, page: int) -> None:
        del self._page_of[self._digest_of.pop(page)]
        if page in self._idle:
            del self._idle[page]
            self._blank.append(page)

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
