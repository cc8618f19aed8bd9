"""A step's spans as the recurrent layers take them: their slots of state, and the chunks that long ones are cut in."""

from itertools import pairwise
from typing import Generic, NamedTuple

import numpy as np

from worker.engine.batching.batch import Batch, Ints, StepSize, padded
from worker.engine.batching.sequence import NO_STATE
from worker.engine.cuda.plan import MAX_DECODE_SPAN, Array, table

CHUNK = 64
# A graph has room to cut this many spans, each with a few short chunks: before its snapshots, and at its end.
_MOST_CUT, _SHORT_CHUNKS = 8, 4


class Spans(NamedTuple, Generic[Array]):
    """Those that pad a graph are empty."""

    # [span]: its first token, and how many go one by one, which is all or none.
    starts: Array
    counts: Array
    # [token]: its span, or -1 for padding.
    of_token: Array
    # [span]: `Batch.state_reads`, and the same with slot 0 in place of none.
    reads: Array
    safe_reads: Array
    # [token]: `Batch.state_writes`.
    writes: Array
    # [chunk, 2]: its first token and its length. Only the state after its last token is ever kept.
    chunks: Array
    # For each span that is cut: the slot that it reads, and where its chunks begin and end.
    cut: Array


def plan_spans(batch: Batch, graph: StepSize | None, *, in_chunks: bool) -> Spans[Ints]:
    """For a graph, their sizes depend on nothing but `graph`. The longest spans are cut, while there is room."""
    starts, lengths = batch.span_starts, batch.span_starts[1:] - batch.span_starts[:-1]
    tokens, spans = graph[:2] if graph else (len(batch.ids), len(lengths))
    most_cut = most_chunks = tokens if in_chunks else 0
    if graph and in_chunks:
        most_cut = min(spans, tokens // (MAX_DECODE_SPAN + 1), _MOST_CUT) if graph.has_prefill else 0
        most_chunks = most_cut and tokens // CHUNK + _SHORT_CHUNKS * most_cut
    counts = lengths.copy()
    chunks: list[tuple[int, ...]] = []
    cut: list[tuple[int, ...]] = []
    for span in sorted(np.flatnonzero(lengths > MAX_DECODE_SPAN), key=lambda span: -lengths[span])[:most_cut]:
        own = _cut(batch.state_writes, starts[span], starts[span + 1])
        if len(chunks) + len(own) <= most_chunks:
            cut.append((batch.state_reads[span], len(chunks), len(chunks) + len(own)))
            chunks += own
            counts[span] = 0
    return Spans(
        starts=padded(starts[:-1], spans, 0),
        counts=padded(counts, spans, 0),
        of_token=padded(np.arange(len(lengths), dtype=np.int32).repeat(lengths), tokens, -1),
        reads=padded(batch.state_reads, spans, NO_STATE),
        safe_reads=padded(np.maximum(batch.state_reads, 0), spans, 0),
        writes=padded(batch.state_writes, tokens, NO_STATE),
        chunks=table(chunks, most_chunks if graph else len(chunks), 2),
        cut=table(cut, most_cut if graph else len(cut), 3),
    )


def _cut(writes: Ints, start: int, end: int) -> list[tuple[int, ...]]:
    cuts = [start, *(start + 1 + np.flatnonzero(writes[start:end] != NO_STATE)), end]
    firsts = [first for begin, stop in pairwise(cuts) for first in range(begin, stop, CHUNK)]
    return [(first, stop - first) for first, stop in pairwise([*firsts, end])]
