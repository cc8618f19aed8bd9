"""Where a step's image tiles lie among its tokens, and the coordinates and masks that follow from that."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from worker.engine.batching.batch import Batch, Ints
from worker.engine.batching.sequence import Span, Tile


class Reached(NamedTuple):
    """The part of a tile that a step computes."""

    span: Span
    tile: Tile
    # Positions in its sequence.
    start: int
    end: int
    # Among the step's tokens.
    rows: slice


def tiles_reached(batch: Batch, spans: list[Span]) -> Iterator[Reached]:
    for span, first in zip(spans, batch.span_starts.tolist(), strict=False):
        for tile in span.sequence.tiles:
            start, end, offset = max(tile.start, span.start), min(tile.end, span.end), first - span.start
            if start < end:
                yield Reached(span, tile, start, end, slice(start + offset, end + offset))


def with_coordinates_and_horizons(batch: Batch, spans: list[Span]) -> Batch:
    return replace(batch, coordinates=_coordinates(batch, spans), horizons=_horizons(batch, spans))


def _horizons(batch: Batch, spans: list[Span]) -> Ints | None:
    parts = [part for part in tiles_reached(batch, spans) if part.tile.is_bidirectional]
    if not parts:
        return None
    horizons = batch.positions.copy()
    for part in parts:
        assert part.end == part.tile.end, "a step ended inside a bidirectional tile"
        horizons[part.rows] = part.end - 1
    return horizons


def _coordinates(batch: Batch, spans: list[Span]) -> Ints | None:
    """M-RoPE: an image's tokens share a time, and add their row and column to it. The text after it goes on as if
    the image had had only as many tokens as its longer side."""
    if not any(tile.grid for span in spans for tile in span.sequence.tiles):
        return None
    coordinates, starts = np.repeat(batch.positions[:, None], 3, axis=1), batch.span_starts.tolist()
    for span, first, last in zip(spans, starts, starts[1:], strict=False):  # With its pending and draft tokens.
        for tile in span.sequence.tiles:
            assert tile.grid
            coordinates[first:last][max(tile.end - span.start, 0) :] -= tile.end - tile.start - max(tile.grid)
    for _, tile, start, end, rows in tiles_reached(batch, spans):
        assert tile.grid
        index = np.arange(start - tile.start, end - tile.start)
        coordinates[rows] += np.stack([0 * index, *np.divmod(index, tile.grid[1])], axis=1) - index[:, None]
    return coordinates
