"""Attention over KV pages: the interface, and the back end in plain torch that the others are checked against."""

from collections.abc import Callable, Iterator
from itertools import groupby, pairwise
from typing import NamedTuple, Protocol

import torch
from torch.nn.functional import scaled_dot_product_attention

from worker.engine.batching.batch import Batch, CacheSize
from worker.engine.batching.shape import AttentionShape

# (layer, query, key, value) -> result, each [token, head, dim]. It stores the keys and values as it goes.
LayerAttention = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]

# SDPA may hold queries x keys scores for each head at once, so a long span goes in pieces.
_MAX_SCORES = 2**22


class AttentionBackend(Protocol):
    page_size: int
    shapes: list[AttentionShape]
    # The device of its first layer.
    device: torch.device

    def allocate(self, size: CacheSize) -> None: ...

    def prepare(self, batch: Batch) -> LayerAttention:
        """Do once what every layer of this step would otherwise repeat."""


class _Piece(NamedTuple):
    """Some queries of one span, and the keys that they see."""

    queries: slice
    pages: torch.Tensor
    # Among the tokens of `pages`.
    keys: slice
    mask: torch.Tensor | None


class SdpaAttention:
    """Gathers each sequence's pages and calls SDPA on them. It runs on any device, in any type."""

    page_size = 16

    def __init__(self, shapes: list[AttentionShape], dtype: torch.dtype) -> None:
        self.shapes, self.device, self.dtype = shapes, shapes[0].device, dtype
        self.pools: list[torch.Tensor] = []  # For each layer: [key or value, page, offset, kv head, dim].

    def allocate(self, size: CacheSize) -> None:
        self.pools = []
        for shape in self.shapes:
            sizes = (2, size.pages_for(shape.window), self.page_size, shape.kv_heads, shape.dim)
            self.pools.append(
                torch.empty(sizes, device=self.device, dtype=self.dtype)
                if shape.reads_from is None
                else self.pools[shape.reads_from]
            )

    def write(self, layer: int, slots: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        keys, values = self.pools[layer].flatten(1, 2)
        keys.index_copy_(0, slots, key.to(self.dtype))
        values.index_copy_(0, slots, value.to(self.dtype))

    def prepare(self, batch: Batch) -> LayerAttention:
        kinds = {(shape.window, shape.is_bidirectional) for shape in self.shapes}
        pieces = {kind: list(self._pieces(batch, *kind)) for kind in kinds}
        slots = {own: torch.from_numpy(batch.paged_for(own).slots).to(self.device, torch.int64) for own, _ in kinds}

        def attend(layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
            shape, results = self.shapes[layer], []
            if shape.reads_from is None:
                self.write(layer, slots[shape.window], key, value)
            for piece in pieces[shape.window, shape.is_bidirectional]:
                gathered = self.pools[layer].index_select(1, piece.pages)
                keys, values = gathered.flatten(1, 2)[:, None, piece.keys].transpose(2, 3)  # [1, kv head, token, dim]
                queries = query[None, piece.queries].transpose(1, 2).to(self.dtype)
                results.append(_attention(queries, keys, values, piece.mask, shape)[0].transpose(0, 1))
            return torch.cat(results).to(query.dtype)

        return attend

    def _pieces(self, batch: Batch, own_window: int | None, is_bidirectional: bool) -> Iterator[_Piece]:
        """No piece has a key from behind the window. A mask would not hide one, since 0 x NaN is NaN."""
        table = torch.from_numpy(batch.paged_for(own_window).page_table).to(self.device)
        lasts = batch.horizons if is_bidirectional and batch.horizons is not None else batch.positions
        firsts = (batch.positions + 1 - batch.window(own_window)).clip(min=0)
        for (begin, stop), pages in zip(pairwise(batch.span_starts.tolist()), table, strict=True):
            size = max(_MAX_SCORES // int(lasts[stop - 1] + 1 - firsts[begin]), 1)
            for start in range(begin, stop, size):
                queries = slice(start, min(start + size, stop))
                first, end = int(firsts[start]), int(lasts[queries.stop - 1]) + 1
                mask = None
                if queries.stop - start > 1:
                    keys = torch.arange(first, end, device=self.device)
                    low, high = (torch.from_numpy(one[queries, None]).to(self.device) for one in (firsts, lasts))
                    mask = (keys >= low) & (keys <= high)
                page, offset = divmod(first, self.page_size)
                yield _Piece(
                    queries, pages[page : -(-end // self.page_size)], slice(offset, offset + end - first), mask
                )


def _attention(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor | None, shape: AttentionShape
) -> torch.Tensor:
    if shape.soft_cap is None and shape.sinks is None:
        return scaled_dot_product_attention(queries, keys, values, mask, scale=shape.scale, enable_gqa=True)
    grouped = queries.unflatten(1, (shape.kv_heads, -1))
    scores = (grouped @ keys[:, :, None].mT).flatten(1, 2).float() * shape.scale  # [1, head, query, key]
    if shape.soft_cap:
        scores = (scores / shape.soft_cap).tanh() * shape.soft_cap
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    total = scores.logsumexp(dim=-1, keepdim=True)
    if shape.sinks is not None:
        total = total.logaddexp(shape.sinks[:, None, None])
    weights = (scores - total).exp().to(values.dtype)
    return torch.flatten(weights.unflatten(1, (shape.kv_heads, -1)) @ values[:, :, None], 1, 2)


class SplitAttention:
    """For a model whose layers lie on several devices: each device has a back end, with the pages of its own layers."""

    def __init__(
        self, shapes: list[AttentionShape], new_backend: Callable[[list[AttentionShape]], AttentionBackend]
    ) -> None:
        runs = [list(run) for _, run in groupby(shapes, key=lambda shape: shape.device)]
        self._backends = [new_backend(run) for run in runs]
        self._places = [(backend, layer) for backend, run in enumerate(runs) for layer in range(len(run))]
        self.shapes = shapes
        self.page_size, self.device = self._backends[0].page_size, self._backends[0].device

    def allocate(self, size: CacheSize) -> None:
        for backend in self._backends:
            backend.allocate(size)

    def prepare(self, batch: Batch) -> LayerAttention:
        prepared = [backend.prepare(batch) for backend in self._backends]

        def attend(layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
            backend, its_layer = self._places[layer]
            return prepared[backend](its_layer, query, key, value)

        return attend
