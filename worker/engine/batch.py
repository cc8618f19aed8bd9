"""One step's spans, packed end to end into the arrays that a model takes."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from worker.engine.sequence import Span

Ints = NDArray[np.int32]


@dataclass(frozen=True)
class Batch:
    ids: Ints  # [token]
    positions: Ints  # [token]
    slots: Ints  # [token]: where its key and value go, as page * page_size + offset
    span_starts: Ints  # [span + 1]
    page_table: Ints  # [span, page], padded with 0
    wanted: Ints  # The tokens whose logits are needed, in order.
    # Rows that stand in for tokens' own embeddings, as an image's do. The id of such a token is -1 - its row.
    embeddings: torch.Tensor | None = None

    @classmethod
    def of(cls, spans: list[Span], page_size: int) -> "Batch":
        ids: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        wanted: list[int] = []
        span_starts = [0]
        page_table = np.zeros((len(spans), max(len(span.sequence.pages) for span in spans)), np.int32)
        for row, span in enumerate(spans):
            pages, covered = span.sequence.pages, range(span.start, span.end + len(span.guesses))
            wanted += [len(ids) + position - span.start for position in span.wanted]
            ids += span.ids
            positions += covered
            slots += [pages[position // page_size] * page_size + position % page_size for position in covered]
            span_starts.append(len(ids))
            page_table[row, : len(pages)] = pages
        return cls(_ints(ids), _ints(positions), _ints(slots), _ints(span_starts), page_table, _ints(wanted))

    @property
    def lengths(self) -> Ints:
        """How many tokens each span's sequence has, up to the span's end."""
        lengths: Ints = self.positions[self.span_starts[1:] - 1] + 1
        return lengths


def _ints(values: list[int]) -> Ints:
    return np.array(values, np.int32)


class PagedModel(Protocol):
    """A model that keeps its keys and values in pages."""

    page_size: int

    @property
    def progress(self) -> int:
        """Layers computed so far."""

    def allocate(self, num_pages: int) -> None:
        """Replace the KV cache with an empty one."""

    def forward(self, batch: Batch) -> torch.Tensor:
        """float32 logits, [wanted token, vocabulary]. The caller may change them."""
