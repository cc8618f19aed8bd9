"""Cuts a step's attention into tiles of about equal work, by each sequence's true length."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch

from worker.engine.batching.batch import Batch, Ints, StepSize, padded
from worker.engine.batching.shape import AttentionShape
from worker.engine.cuda.kernels.attention import Blocks, Tile, choose_blocks
from worker.engine.cuda.kernels.launch import gpu_of

# A span this short, such as a token and its draft, is bound by reading keys. It takes the decode tiles.
MAX_DECODE_SPAN = 16

Array = TypeVar("Array")


class Tiling(NamedTuple):
    """How spans are cut for one launch."""

    blocks: Blocks
    tokens: int
    # Keys are split until there are about this many tiles, which is enough to fill the GPU.
    enough_tiles: int
    # A shorter range of keys would cost more to merge than it saves.
    fewest_keys: int

    @classmethod
    def of(cls, shape: AttentionShape, dtype: torch.dtype, *, is_prefill: bool) -> "Tiling":
        gpu = gpu_of(shape.device)
        blocks = choose_blocks(shape, dtype, gpu, is_prefill=is_prefill)
        enough_tiles = max(gpu.multiprocessors * (1 if is_prefill else 4) // shape.kv_heads, 2)
        tokens = blocks.rows // (shape.heads // shape.kv_heads)
        return cls(blocks, tokens, enough_tiles, blocks.keys * (8 if is_prefill else 1))


class Tables(NamedTuple, Generic[Array]):
    """What the layers of one planner need of a step."""

    decode: Array
    prefill: Array
    merges: Array
    # [token]: where its key and value go, or -1 for padding.
    slots: Array
    # [token]: the last position that it sees.
    horizons: Array


@dataclass(frozen=True)
class Planner:
    """Layers with equal planners share one plan."""

    window: int | None
    decode: Tiling
    prefill: Tiling
    is_bidirectional: bool
    # Its layers get only the tokens whose logits are wanted.
    is_for_wanted: bool

    @classmethod
    def of(cls, shape: AttentionShape, dtype: torch.dtype, *, is_for_wanted: bool = False) -> "Planner":
        decode, prefill = (Tiling.of(shape, dtype, is_prefill=is_prefill) for is_prefill in (False, True))
        return cls(shape.window, decode, prefill, shape.is_bidirectional, is_for_wanted)

    @property
    def partial_rows(self) -> int:
        """The most rows of partial results in any plan. Splitting makes at most twice `enough_tiles` tiles."""
        return sum(2 * tiling.enough_tiles * tiling.tokens for tiling in (self.decode, self.prefill))

    def plan(self, batch: Batch, graph: StepSize | None) -> Tables[Ints]:
        """For a graph, their sizes depend on nothing but `graph`. The tiles point into `page_tables(batch)`."""
        own = batch.paged_for(self.window)
        first_page, width = 0 if own is batch else batch.page_table.size, own.page_table.shape[1]
        batch, rows = _only_wanted(own) if self.is_for_wanted else (own, range(len(own.adapters)))
        if graph and self.is_for_wanted:
            graph = graph._replace(tokens=graph.wanted)
        horizons = batch.horizons if self.is_bidirectional and batch.horizons is not None else batch.positions
        window, last_seen = batch.window(self.window), horizons.tolist()
        starts, positions = batch.span_starts.tolist(), batch.positions[batch.span_starts[:-1]].tolist()
        spans: tuple[list[tuple[int, ...]], ...] = ([], [])
        for row, start, end, position in zip(rows, starts, starts[1:], positions, strict=False):
            spans[end - start > MAX_DECODE_SPAN].append((start, end, position - start, first_page + row * width))

        tokens = graph.tokens if graph else len(batch.ids)
        merges = [0, 1] * len(batch.ids) + [0, 0] * (tokens - len(batch.ids))
        decode, used = _cut(spans[0], self.decode, window, last_seen, merges, 0)
        prefill, _ = _cut(spans[1], self.prefill, window, last_seen, merges, used)
        prefill.reverse()  # A prompt's last tiles see the most keys, and should not be the last to start.
        counts = self._most_tiles(graph) if graph else (len(decode), len(prefill))
        return Tables(
            *(table(decode, counts[0]), table(prefill, counts[1]), np.array(merges, np.int32).reshape(-1, 2)),
            slots=padded(batch.slots, tokens, -1),
            horizons=padded(horizons, tokens, 0),
        )

    def _most_tiles(self, graph: StepSize) -> tuple[int, int]:
        tokens, decode, prefill = graph.tokens, self.decode, self.prefill
        short = min(tokens, graph.wanted * MAX_DECODE_SPAN)
        most_decode = min(tokens, short // decode.tokens + graph.wanted) + decode.enough_tiles
        most_prefill = tokens // prefill.tokens + min(tokens // (MAX_DECODE_SPAN + 1), graph.wanted)
        return most_decode, most_prefill + prefill.enough_tiles if graph.has_prefill else 0


def page_tables(batch: Batch) -> Ints:
    """End to end, if the layers with a window have their own."""
    if batch.window_paging is None:
        return batch.page_table
    return np.concatenate([batch.page_table, batch.window_paging[1]], axis=None)


def _only_wanted(batch: Batch) -> tuple[Batch, list[int]]:
    """The wanted tokens as spans of their own, and each one's row of the page table. A step that wants none has its
    first token stand in."""
    kept = batch.wanted if len(batch.wanted) else np.arange(min(len(batch.ids), 1))
    rows, starts = np.unique(np.searchsorted(batch.span_starts, kept, "right") - 1, return_index=True)
    return replace(
        batch,
        ids=batch.ids[kept],
        positions=batch.positions[kept],
        slots=batch.slots[kept],
        span_starts=np.append(starts, len(kept)).astype(np.int32),
        horizons=None if batch.horizons is None else batch.horizons[kept],
    ), rows.tolist()


def _cut(
    spans: list[tuple[int, ...]], tiling: Tiling, window: int, last_seen: list[int], merges: list[int], partials: int
) -> tuple[list[tuple[int, ...]], int]:
    """Tiles with the fields of `Tile`, and the first partial row that they leave free. It fills in `merges`."""
    whole, total, block = [], 0, tiling.blocks.keys
    for start, end, offset, pages in spans:
        for token in range(start, end, tiling.tokens):
            count, position = min(tiling.tokens, end - token), token + offset
            first_key = max(position + 1 - window, 0) // block * block
            key_end = last_seen[token + count - 1] + 1
            whole.append(((token, count, position, pages, window), first_key, key_end))
            total += key_end - first_key
    share = max(-(-total // tiling.enough_tiles), tiling.fewest_keys)
    tiles: list[tuple[int, ...]] = []
    for queries, first_key, end in whole:
        if end - first_key <= share:
            tiles.append((*queries, first_key, end, 0, 1, 0))
            continue
        size = -(-(end - first_key) // (-(-(end - first_key) // share) * block)) * block
        splits = range(first_key, end, size)
        tiles += [(*queries, key, min(key + size, end), at, len(splits), partials) for at, key in enumerate(splits)]
        for token in range(queries[0], queries[0] + queries[1]):
            merges[2 * token : 2 * token + 2] = partials, len(splits)
            partials += len(splits)
    return tiles, partials


def table(rows: list[tuple[int, ...]], count: int, width: int = len(Tile._fields)) -> Ints:
    """Padded with zeros to `count` rows."""
    values = np.zeros((count, width), np.int32)
    values.ravel()[: len(rows) * width] = np.fromiter(chain.from_iterable(rows), np.int32, len(rows) * width)
    return values
