"""Runs a step on one GPU: sends its inputs in one copy, then replays a graph or launches its kernels one by one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple, Protocol

import numpy as np
import torch

from worker.engine.batching.batch import Batch, CacheSize, PagedModel, StepSize, padded
from worker.engine.batching.transfer import Parcel
from worker.engine.bridge.lora import NO_ADAPTER, Adapters
from worker.engine.cuda import graphs
from worker.engine.cuda.attention import Plan, TritonAttention
from worker.engine.cuda.kernels.delta import takes_chunks
from worker.engine.cuda.kernels.sampling import take_drawn
from worker.engine.cuda.plan import MAX_DECODE_SPAN
from worker.engine.cuda.spans import Spans, plan_spans


class Step(NamedTuple):
    """A batch on the device, padded to its graph's size if it has one."""

    ids: torch.Tensor
    pending_rows: torch.Tensor
    positions: torch.Tensor
    # [token, 3]
    coordinates: torch.Tensor
    wanted: torch.Tensor
    # Each token's adapter by its number, if any token has one.
    adapters: torch.Tensor | None
    spans: Spans[torch.Tensor]
    plan: Plan
    embeddings: torch.Tensor | None


class Forward(Protocol):
    """A model's arithmetic. It reads only its step and its weights, and never waits, so a graph can record it."""

    attention: TritonAttention
    vocab_size: int
    # The largest step that is worth a graph.
    max_graph_tokens: int
    state_bytes: int = 0

    @property
    def progress(self) -> int:
        """Layers launched so far."""

    def allocate(self, size: CacheSize) -> None:
        self.attention.allocate(size)

    def run(self, step: Step, logits: torch.Tensor, *, is_graph: bool) -> None:
        """Fill `logits`, which is float32 [wanted token, vocabulary]."""


class _Graph(NamedTuple):
    replay: Callable[[], None]
    step: Step


class CudaModel(PagedModel):
    is_asynchronous = True

    def __init__(self, forward: Forward, adapters: Adapters) -> None:
        self._forward, self._attention, self._adapters = forward, forward.attention, adapters
        self.page_size, self._device = self._attention.page_size, self._attention.device
        self.shapes, self.state_bytes, self._replays = self._attention.shapes, forward.state_bytes, 0
        self._in_chunks = bool(self.state_bytes) and takes_chunks(self._device, self._attention.dtype)
        self._graphs: dict[StepSize, _Graph]
        self.forget_graphs()

    @property
    def progress(self) -> int:
        return self._replays + self._forward.progress + self._attention.layer_reached

    def allocate(self, size: CacheSize) -> None:
        self.forget_graphs()  # They hold the addresses of the old pages.
        self._forward.allocate(size)

    def graph_sizes(self, max_tokens: int, max_spans: int) -> list[StepSize]:
        if not graphs.can_record(self._device) or not self._forward.max_graph_tokens:
            return []
        sizes, smallest = [], 1
        for tokens in graphs.token_counts(min(max_tokens, self._forward.max_graph_tokens)):
            for has_prefill, has_adapters in product((False, True), {False, bool(self._adapters.names)}):
                if tokens > MAX_DECODE_SPAN if has_prefill else smallest <= max_spans:
                    sizes.append(StepSize(tokens, min(tokens, max_spans), has_prefill, has_adapters))
            smallest = tokens + 1
        return sorted(sizes, reverse=True)

    def record(self, sizes: list[StepSize], context_length: int) -> None:
        padding = replace(Batch.of([], self.page_size), page_table=np.zeros((1, 1), np.int32))
        parcels, rows = [self._pack(padding, size) for size in sizes], max(size.wanted for size in sizes)
        self._table_size = rows * (context_length // self.page_size + 1)
        room = max(parcel.size for parcel in parcels) + 2 * self._table_size + 4  # A parcel is padded to 4.
        self._inputs = torch.zeros(room, dtype=torch.int32, device=self._device)
        self._logits = torch.empty(rows, self._forward.vocab_size, device=self._device)
        with graphs.recording(self._device) as record:
            for size, parcel in zip(sizes, parcels, strict=True):
                step = _unpack(parcel.views(parcel.send(self._inputs)), has_adapters=size.has_adapters)
                replay = record(partial(self._forward.run, step, self._logits[: size.wanted], is_graph=True))
                self._graphs[size] = _Graph(replay, step)
        self._graphs = dict(sorted(self._graphs.items()))

    def forget_graphs(self) -> None:
        self._graphs = {}
        # The buffers that every graph reads and writes, and the room that the first has for each page table.
        self._inputs, self._logits, self._table_size = torch.empty(0), torch.empty(0), 0

    def forward(self, batch: Batch) -> torch.Tensor:
        size = self._graph_for(batch)
        parcel = self._pack(batch, size)
        if size:
            (run, step), logits = self._graphs[size], self._logits
            parcel.send(self._inputs)
            self._replays += 1
        else:
            logits = torch.empty(max(len(batch.wanted), 1), self._forward.vocab_size, device=self._device)
            step = _unpack(parcel.views(parcel.send()), has_adapters=any(batch.adapters), embeddings=batch.embeddings)
            run = partial(self._forward.run, step, logits, is_graph=False)
        if batch.drawn is not None:
            take_drawn(step.ids, step.pending_rows, batch.drawn)
        run()
        return logits[: len(batch.wanted)]

    def _graph_for(self, batch: Batch) -> StepSize | None:
        if batch.embeddings is not None or batch.page_table.size > self._table_size:
            return None
        tokens, rows, has_adapters = len(batch.ids), max(len(batch.wanted), len(batch.adapters)), any(batch.adapters)
        has_prefill = tokens > MAX_DECODE_SPAN and int(np.diff(batch.span_starts).max()) > MAX_DECODE_SPAN
        for size in self._graphs:
            is_large_enough = size.tokens >= tokens and size.wanted >= rows and size.has_prefill >= has_prefill
            if is_large_enough and size.has_adapters == has_adapters:
                return size
        return None

    def _pack(self, batch: Batch, graph: StepSize | None) -> Parcel:
        tokens, wanted = graph[:2] if graph else (len(batch.ids), max(len(batch.wanted), 1))
        coordinates = batch.positions.repeat(3) if batch.coordinates is None else batch.coordinates.ravel()
        arrays = [
            padded(batch.ids, tokens, 0),
            padded(batch.pending_rows, tokens, -1),
            padded(batch.positions, tokens, 0),
            padded(coordinates, 3 * tokens, 0).reshape(tokens, 3),
            padded(batch.wanted, wanted, 0),
            padded(self._adapters.numbers_of(batch), tokens, NO_ADAPTER),
            *plan_spans(batch, graph, in_chunks=self._in_chunks),
        ]
        return Parcel([*arrays, *self._attention.plan(batch, graph)], self._device)


def _unpack(tensors: list[torch.Tensor], *, has_adapters: bool, embeddings: torch.Tensor | None = None) -> Step:
    ids, pending_rows, positions, coordinates, wanted, adapters, *rest = tensors
    spans, plan = Spans(*rest[: len(Spans._fields)]), Plan.of(rest[len(Spans._fields) :])
    numbers = adapters if has_adapters else None
    return Step(ids, pending_rows, positions, coordinates, wanted, numbers, spans, plan, embeddings)
