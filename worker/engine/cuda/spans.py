"""A step's spans as the recurrent layers take them: their slots of state, and the chunks that long ones are cut in."""

from itertools import pairwise
from typing import Generic, NamedTuple

import numpy as np

from worker.engine.batching.batch import Batch, Ints, StepSize, padded
from worker.engine.batching.sequence import NO_STATE
from worker.engine.cuda.plan import MAX_DECODE_SPAN, Array

CHUNK = 64
# What a graph has room for in each long span: a short chunk at its end, and one before each of a few snapshots.
_SHORT_CHUNKS = 4


class Spans(NamedTuple, Generic[Array]):
    """Those that pad a graph are empty."""

    # [span + 1]
    starts: Array
    # [token]: its span, or -1 for padding.
    of_token: Array
    # [span]: `Batch.state_reads`, and the same with slot 0 in place of none.
    reads: Array
    safe_reads: Array
    # [token]: `Batch.state_writes`.
    writes: Array
    # [chunk, 2]: its first token and its length. Only the state after its last token is ever kept.
    chunks: Array
    # [span + 1]: where its chunks begin. A span with none is computed token by token.
    first_chunks: Array


def plan_spans(batch: Batch, graph: StepSize | None) -> Spans[Ints]:
    """For a graph, their sizes depend on nothing but `graph`."""
    starts, lengths = batch.span_starts, batch.span_starts[1:] - batch.span_starts[:-1]
    tokens, spans = graph[:2] if graph else (len(batch.ids), len(lengths))
    room = _most_chunks(graph) if graph else tokens
    chunks: list[int] = []
    first_chunks = np.zeros(spans + 1, np.int32)
    for span in np.flatnonzero(lengths > MAX_DECODE_SPAN):
        own = _cut(batch.state_writes, starts[span], starts[span + 1])
        if len(chunks) + len(own) <= 2 * room:
            chunks += own
            first_chunks[span + 1 :] = len(chunks) // 2
    return Spans(
        starts=padded(starts, spans + 1, starts[-1]),
        of_token=padded(np.arange(len(lengths), dtype=np.int32).repeat(lengths), tokens, -1),
        reads=padded(batch.state_reads, spans, NO_STATE),
        safe_reads=padded(np.maximum(batch.state_reads, 0), spans, 0),
        writes=padded(batch.state_writes, tokens, NO_STATE),
        chunks=padded(np.array(chunks, np.int32), 2 * room if graph else len(chunks), 0).reshape(-1, 2),
        first_chunks=first_chunks,
    )


def _most_chunks(graph: StepSize) -> int:
    long_spans = min(graph.wanted, graph.tokens // (MAX_DECODE_SPAN + 1))
    return graph.tokens // CHUNK + _SHORT_CHUNKS * long_spans if graph.has_prefill else 0


def _cut(writes: Ints, start: int, end: int) -> list[int]:
    """Each chunk's first token, then its length."""
    cuts = [start, *(start + 1 + np.flatnonzero(writes[start:end] != NO_STATE)), end]
    firsts = [first for begin, stop in pairwise(cuts) for first in range(begin, stop, CHUNK)]
    return [number for first, stop in pairwise([*firsts, end]) for number in (first, stop - first)]
