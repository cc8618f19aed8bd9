"""One step's spans, packed end to end into the arrays that a model takes."""

from array import array
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from worker.engine.batching.sequence import NO_STATE, Span
from worker.engine.batching.shape import AttentionShape

Ints = NDArray[np.int32]

NO_WINDOW = 2**30


@dataclass(frozen=True)
class Batch:
    ids: Ints  # [token]
    positions: Ints  # [token]
    slots: Ints  # [token]: where its key and value go, as page * page_size + offset
    span_starts: Ints  # [span + 1]
    page_table: Ints  # [span, page], padded with 0
    wanted: Ints  # The tokens whose logits are needed, in order.
    adapters: list[str | None]  # [span]
    # [token]: usually -1. A token that is pending (drawn by the last step, and still on the device) has its row in
    # `drawn` here.
    pending_rows: Ints
    # [span]: the slot of recurrent state that it starts from, or NO_STATE for zeros.
    state_reads: Ints
    # [token]: the slot in which to keep the state after it, or NO_STATE. A span may write the slot that it reads, and
    # spans may read the same slot, but none writes a slot that another reads or writes.
    state_writes: Ints
    # `slots` and `page_table` for the layers with a window, if those have pages of their own.
    window_paging: tuple[Ints, Ints] | None = None
    drawn: torch.Tensor | None = None
    # Rows that stand in for tokens' own embeddings, as an image's do. The id of such a token is -1 - its row.
    # They are [row, 1 + n, hidden]: after the embedding comes what to add to the results of the first n layers.
    embeddings: torch.Tensor | None = None
    # [token, 3]: time, height and width, for a RoPE that has axes. Without them, all three are the position.
    coordinates: Ints | None = None
    # [token]: the last position that it sees in a bidirectional layer, which lies in its own span. It never falls
    # within a span. Without them, a token sees no further than itself.
    horizons: Ints | None = None
    # The start-up check narrows every sliding window to this, so that a short input passes it.
    max_window: int = NO_WINDOW

    @classmethod
    def of(
        cls, spans: list[Span], page_size: int, *, drawn: torch.Tensor | None = None, max_window: int = NO_WINDOW
    ) -> "Batch":
        ids: list[int] = []
        wanted: list[int] = []
        pending: dict[int, int] = {}
        writes: dict[int, int] = {}
        span_starts = [0]
        for span in spans:
            sequence, offset = span.sequence, len(ids) - span.start
            wanted += range(span.wanted.start + offset, span.wanted.stop + offset)
            ids += sequence.tokens[span.start : span.end]
            if sequence.pending_row is not None and span.end == sequence.length:
                pending[len(ids)] = sequence.pending_row
                ids.append(0)
            ids += span.draft
            for position, slot in span.state_writes.items():
                writes[position + offset] = slot
            span_starts.append(len(ids))

        starts = _ints(span_starts)
        rows = np.repeat(np.arange(len(spans)), starts[1:] - starts[:-1])
        positions = np.arange(len(ids), dtype=np.int32) + (_ints([span.start for span in spans]) - starts[:-1])[rows]

        def paging(held: list["array[int]"]) -> tuple[Ints, Ints]:
            width = max(map(len, held), default=0)
            table = bytearray().join(pages.tobytes().ljust(4 * width, b"\0") for pages in held)
            page_table = np.frombuffer(table, np.int32).reshape(len(spans), width)
            return page_table[rows, positions // page_size] * page_size + positions % page_size, page_table

        slots, page_table = paging([span.sequence.pages for span in spans])
        has_window_pages = bool(spans and spans[0].sequence.window_pages)
        return cls(
            *(_ints(ids), positions, slots, starts, page_table, _ints(wanted)),
            adapters=[span.sequence.request.adapter for span in spans],
            pending_rows=_sparse(pending, len(ids), -1),
            state_reads=_ints([span.state_read for span in spans]),
            state_writes=_sparse(writes, len(ids), NO_STATE),
            window_paging=paging([span.sequence.window_pages for span in spans]) if has_window_pages else None,
            drawn=drawn,
            max_window=max_window,
        )

    def paged_for(self, window: int | None) -> "Batch":
        """With the slots and the page table of a layer that has this window. Entries of the table that lie wholly
        behind the window name some page of the cache, which may hold anything, even NaN."""
        if not window or self.window_paging is None:
            return self
        return replace(self, slots=self.window_paging[0], page_table=self.window_paging[1])

    def window(self, own: int | None) -> int:
        """How many tokens a layer with this window sees."""
        return min(own, self.max_window) if own else NO_WINDOW

    @property
    def lengths(self) -> Ints:
        """How many tokens each span's sequence has, up to the span's end."""
        lengths: Ints = self.positions[self.span_starts[1:] - 1] + 1
        return lengths


def _ints(values: list[int]) -> Ints:
    return np.array(values, np.int32)


def _sparse(values: dict[int, int], size: int, filler: int) -> Ints:
    dense = np.full(size, filler, np.int32)
    dense[list(values)] = list(values.values())
    return dense


def padded(values: Ints, size: int, filler: int) -> Ints:
    return values if len(values) == size else np.concatenate([values, np.full(size - len(values), filler, np.int32)])


class StepSize(NamedTuple):
    """The sizes that determine which kernels a step launches, and so which CUDA graph can replay it."""

    tokens: int
    # Rows of logits. The step has no more spans than this either.
    wanted: int
    has_prefill: bool
    has_adapters: bool


class CacheSize(NamedTuple):
    pages: int
    # For the layers with a window. With 0 they have as many as the others, and use the same page table.
    window_pages: int = 0
    # Slots of recurrent state.
    states: int = 0

    def pages_for(self, window: int | None) -> int:
        return self.window_pages if window and self.window_pages else self.pages


class PagedModel(Protocol):
    """A model that keeps its keys and values in pages, and any recurrent state in slots."""

    page_size: int
    # Of its layers with attention.
    shapes: list[AttentionShape]
    # What one slot of recurrent state takes.
    state_bytes: int = 0
    # `forward` only queues work on a device, and takes a batch with pending tokens.
    is_asynchronous: bool = False

    @property
    def progress(self) -> int:
        """Layers computed so far."""

    def allocate(self, size: CacheSize) -> None:
        """Replace the cache with an empty one."""

    def forward(self, batch: Batch) -> torch.Tensor:
        """float32 logits, [wanted token, vocabulary]. The caller may change them, and use them until the next step."""

    def graph_sizes(self, max_tokens: int, max_spans: int) -> list[StepSize]:
        """The CUDA graphs to record for steps up to these sizes, largest first so that the rest reuse its memory."""
        return []

    def record(self, sizes: list[StepSize], context_length: int) -> None:
        """From here until the next `allocate`, a step that fits one of `sizes` replays its graph."""
        return

    def forget_graphs(self) -> None:
        return
