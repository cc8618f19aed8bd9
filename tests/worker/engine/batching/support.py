"""A stand-in model that keeps pages and states as the kernels do, and refuses what their contract forbids."""

import zlib
from array import array
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import torch

from worker.engine.batching.batch import NO_WINDOW, CacheSize, PagedModel
from worker.engine.batching.cache import Cache
from worker.engine.batching.engine import BatchingEngine
from worker.engine.batching.scheduler import Scheduler
from worker.engine.batching.sequence import NO_STATE, Tile
from worker.engine.protocol import Images
from worker.engine.sampling import drawing
from worker.engine.sampling.sampler import Sampler

PAGE, VOCABULARY, CONTEXT = 4, 3, 48
_WEIGHTS = np.random.default_rng(0).integers(2**40, size=4096)


def _hashes(tokens):
    """One for each prefix."""
    return np.cumsum((np.frombuffer(tokens, np.uint8) + 1) * _WEIGHTS[: len(tokens)])


def next_token(tokens):
    return zlib.crc32(array("i", list(tokens))) % VOCABULARY


class StepFailedError(Exception):
    pass


class PageModel(PagedModel):
    """Each place in a page, and each slot of state, holds the whole prefix that was written there, or its hash. So one
    that is stale, shared or misplaced is caught."""

    def __init__(self, size, page_size, window, is_asynchronous):
        self.size, self.page_size, self.window, self.is_asynchronous = size, page_size, window, is_asynchronous
        self.prefixes, self.states = {}, {}
        self.keys, self.window_keys = (np.zeros(count * page_size, np.int64) for count in size[:2])
        self.step_sizes, self.fails = [], False

    def forward(self, batch):
        if self.fails:
            raise StepFailedError
        self.step_sizes.append(len(batch.ids))
        ids = [
            batch.drawn[row].item() if row >= 0 else one for one, row in zip(batch.ids, batch.pending_rows, strict=True)
        ]
        spans = [range(*ends) for ends in pairwise(batch.span_starts.tolist())]
        prefixes, contexts = [], []
        for pages, span in zip(batch.page_table, spans, strict=True):
            start = int(batch.positions[span.start])
            prefixes.append(prefix := self.prefixes[self._place(pages, start - 1)] if start else b"")
            assert len(prefix) == start
            for token in span:
                prefix = self.prefixes[batch.slots[token]] = prefix + bytes([ids[token]])
                contexts.append(prefix)
        self._attend(batch, spans, contexts, self.keys, self.size.pages, NO_WINDOW)
        if self.size.window_pages:
            paged = batch.paged_for(self.window)
            assert paged.page_table.shape == batch.page_table.shape
            self._attend(paged, spans, contexts, self.window_keys, self.size.window_pages, self.window)
        if self.size.states:
            self._recur(batch, spans, prefixes, contexts)
        return torch.eye(VOCABULARY)[[next_token(contexts[token]) for token in batch.wanted]]

    def _place(self, pages, position):
        return pages[position // self.page_size] * self.page_size + position % self.page_size

    def _attend(self, batch, spans, contexts, keys, num_pages, window):
        """A layer writes all of a step's keys, and then reads."""
        assert len(set(batch.slots)) == len(batch.slots), "two tokens are written to one place"
        assert 0 <= batch.page_table.min() <= batch.page_table.max() < num_pages
        hashes = [_hashes(contexts[span[-1]]) for span in spans]
        keys[batch.slots] = np.concatenate([own[-len(span) :] for own, span in zip(hashes, spans, strict=True)])
        for pages, span, own in zip(batch.page_table, spans, hashes, strict=True):
            seen = np.arange(max(len(contexts[span.start]) - window, 0), len(own))
            assert (keys[self._place(pages, seen)] == own[seen]).all(), "a page holds another prefix"

    def _recur(self, batch, spans, prefixes, contexts):
        reads, writes = batch.state_reads.tolist(), batch.state_writes.tolist()
        written = [slot for slot in writes if slot != NO_STATE]
        assert len(set(written)) == len(written), "a slot is written twice"
        assert all(0 <= slot < self.size.states for slot in written)
        for index, (span, prefix) in enumerate(zip(spans, prefixes, strict=True)):
            assert (b"" if reads[index] == NO_STATE else self.states[reads[index]]) == prefix, "another prefix's state"
            others = reads[:index] + reads[index + 1 :]
            assert not ({writes[token] for token in span} - {NO_STATE}).intersection(others), "another span reads it"
        self.states.update((slot, one) for slot, one in zip(writes, contexts, strict=True) if slot != NO_STATE)


class Tower:
    """Its images' tokens see one another, so it refuses a step that stops inside one."""

    progress = SimpleNamespace(count=0)

    def tiles_of(self, request):
        places = request.images.inputs["places"] if request.images else ()
        return [Tile(start, end, bytes([start, end]), {}, is_bidirectional=True) for start, end in places]

    def forget(self, sequence):
        """It holds nothing."""

    def embed(self, batch, spans):
        assert not any(tile.start < span.end < tile.end for span in spans for tile in span.sequence.tiles)
        return batch


def with_images(request, *places):
    return replace(request, images=Images({"places": places}, []))


def engine_with(
    num_pages=64,
    budget=16,
    spare_rows=0,
    is_asynchronous=False,
    *,
    states=0,
    window=0,
    window_pages=0,
    page_size=PAGE,
    pacer=None,
):
    size = CacheSize(num_pages, window_pages, states)
    model, cache = PageModel(size, page_size, window, is_asynchronous), Cache(size, page_size, window)
    context_length = CONTEXT if page_size == PAGE else num_pages * page_size
    scheduler = Scheduler(cache, budget=budget, context_length=context_length, spare_rows=spare_rows, pacer=pacer)
    return BatchingEngine(None, model, scheduler, Sampler(drawing), Tower()), model
