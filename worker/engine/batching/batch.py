"""One step's spans, packed end to end into the arrays that a model takes."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from worker.engine.batching.sequence import Span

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
    drawn: torch.Tensor | None = None
    # Rows that stand in for tokens' own embeddings, as an image's do. The id of such a token is -1 - its row.
    embeddings: torch.Tensor | None = None
    # The start-up check narrows every sliding window to this, so that a short input passes it.
    max_window: int = NO_WINDOW

    @classmethod
    def of(
        cls, spans: list[Span], page_size: int, *, drawn: torch.Tensor | None = None, max_window: int = NO_WINDOW
    ) -> "Batch":
        ids: list[int] = []
        wanted: list[int] = []
        pending: dict[int, int] = {}
        span_starts = [0]
        for span in spans:
            sequence, offset = span.sequence, len(ids) - span.start
            wanted += range(span.wanted.start + offset, span.wanted.stop + offset)
            ids += sequence.tokens[span.start : span.end]
            if sequence.pending_row is not None and span.end == sequence.length:
                pending[len(ids)] = sequence.pending_row
                ids.append(0)
            ids += span.draft
            span_starts.append(len(ids))

        width = max((len(span.sequence.pages) for span in spans), default=0)
        table = bytearray().join(span.sequence.pages.tobytes().ljust(4 * width, b"\0") for span in spans)
        page_table, starts = np.frombuffer(table, np.int32).reshape(len(spans), width), _ints(span_starts)
        rows = np.repeat(np.arange(len(spans)), starts[1:] - starts[:-1])
        positions = np.arange(len(ids), dtype=np.int32) + (_ints([span.start for span in spans]) - starts[:-1])[rows]
        slots = page_table[rows, positions // page_size] * page_size + positions % page_size
        pending_rows = np.full(len(ids), -1, np.int32)
        pending_rows[list(pending)] = list(pending.values())
        adapters = [span.sequence.request.adapter for span in spans]
        arrays = (_ints(ids), positions, slots, starts, page_table, _ints(wanted))
        return cls(*arrays, adapters, pending_rows, drawn, max_window=max_window)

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


def padded(values: Ints, size: int, filler: int) -> Ints:
    return values if len(values) == size else np.concatenate([values, np.full(size - len(values), filler, np.int32)])


class StepSize(NamedTuple):
    """The sizes that determine which kernels a step launches, and so which CUDA graph can replay it."""

    tokens: int
    # Rows of logits. The step has no more spans than this either.
    wanted: int
    has_prefill: bool
    has_adapters: bool


class PagedModel(Protocol):
    """A model that keeps its keys and values in pages."""

    page_size: int
    # `forward` only queues work on a device, and takes a batch with pending tokens.
    is_asynchronous: bool = False

    @property
    def progress(self) -> int:
        """Layers computed so far."""

    def allocate(self, num_pages: int) -> None:
        """Replace the KV cache with an empty one."""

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
