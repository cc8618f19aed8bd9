"""Sizes a step by time, so that a prompt does not stop the streams that share its steps.

A step with a prompt is taken to cost a fixed time, a time for each token, and a time for each key that a token attends
to. The three are fitted to the latest such steps.
"""

import statistics
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from worker.engine.batching.sequence import Sequence, Span, Tile

# A step with a prompt should take no longer than this many steps without one,
_MOST_SLOWDOWN = 3
# unless it would then lose more than this share of its time by being small.
_MOST_LOSS = 0.15
# Keys are counted in thousands, which cost about as much as a token.
_KEYS = 1000

Floats = NDArray[np.float64]
# Gives the vision tower some seconds for a sequence's tile, and says whether it has finished.
PrepareTile = Callable[[Sequence, Tile, float], bool]


class Pacer:
    def __init__(
        self,
        budget: int,
        row_tile: int,
        clock: Callable[[], float] = time.perf_counter,
        *,
        is_mixture: bool = False,
        prepare_tile: PrepareTile | None = None,
    ) -> None:
        """`budget` is the most tokens in any step. The kernels multiply `row_tile` rows at a time."""
        self._is_mixture, self._prepare_tile = is_mixture, prepare_tile
        self._budget, self._row_tile, self._clock = budget, row_tile, clock
        # A smaller step is bound by reading the weights. Nothing is learnt from one, so none is planned.
        self._least = 2 * row_tile
        # The latest steps without a prompt: their sequences, and their seconds.
        self._decode_steps: deque[tuple[int, float]] = deque(maxlen=7)
        # The latest with one: their work, over their seconds.
        self._prompt_steps: deque[Floats] = deque(maxlen=128)
        self._costs: Floats | None = None

    @contextmanager
    def timing(self, spans: list[Span]) -> Iterator[None]:
        started = self._clock()
        yield
        seconds = self._clock() - started
        if all(_is_decoding(span) and not span.draft for span in spans):
            self._decode_steps.append((len(spans), seconds))
        # Drafts and scoring add logits, so such steps do not show what a prompt costs.
        elif (work := _work(spans))[1] >= self._least and all(len(span.wanted) <= 1 for span in spans):
            self._prompt_steps.append(work / max(seconds, 1e-9))
            self._costs = None

    def limit(self, spans: list[Span], sequence: Sequence) -> int:
        """How many of its tokens a sequence that is behind may add to a step of these spans. If it has come to a
        tile, the step's spare time goes to the vision tower instead, until that has finished."""
        decoding, start = list(filter(_is_decoding, spans)), sequence.num_computed
        if not (decoding and self._decode_steps):
            return self._budget
        count = self._most_tokens(spans, decoding, sequence) if self._prompt_steps else self._budget
        spare = (_MOST_SLOWDOWN - 1) * self._ordinary(len(decoding))
        for tile in sequence.tiles:
            if tile.start > start:  # A tile begins a step, so that the tower is asked first.
                return min(count, tile.start - start)
            if tile.end > start and self._prepare_tile and not self._prepare_tile(sequence, tile, spare):
                return 0
        return count

    def _most_tokens(self, spans: list[Span], decoding: list[Span], sequence: Sequence) -> int:
        if self._costs is None:
            self._costs = _fit(np.array(self._prompt_steps))
        costs, work, start = self._costs, _work(spans), sequence.num_computed
        # What such a step costs before any prompt, and what the streams would have cost by themselves.
        overhead, ordinary = float(costs @ _work(decoding)), self._ordinary(len(decoding))
        if not self._is_mixture:  # Every step reads the same weights, whatever a worker's slow first steps suggest.
            overhead = min(overhead, ordinary)
        # A short prompt pauses the streams only briefly, so what counts is its own wait for a first token. For a long
        # one, a step loses only what it costs beyond the ordinary step that the streams needed anyway.
        is_long = sequence.length - (start if sequence.num_cached is None else sequence.num_cached) > self._budget
        loss = overhead - ordinary if is_long else overhead

        def tokens_within(seconds: float) -> int:
            def cost(count: int) -> float:
                return float(costs @ np.add(work, (0, count, _keys(start, count))))

            return bisect_right(range(1, self._budget + 1), seconds, key=cost)

        least = self._least if len(decoding) == len(spans) else 0
        count = max(tokens_within(_MOST_SLOWDOWN * ordinary), tokens_within(loss / _MOST_LOSS), least)
        # A part of a tile costs a little more for each row, but less than a much smaller step would.
        odd = (int(work[1]) + count) % self._row_tile
        return count - odd if 8 * odd <= count < self._budget else count

    def _ordinary(self, num_sequences: int) -> float:
        """The seconds of a step that only decodes. If the latest had other numbers of sequences, it errs low."""
        return statistics.median(seconds * min(num_sequences / count, 1) for count, seconds in self._decode_steps)


def _is_decoding(span: Span) -> bool:
    return span.end - span.start == 1


def _keys(start: int, count: int) -> float:
    return count * (start + count / 2) / _KEYS


def _work(spans: list[Span]) -> Floats:
    """One step, its tokens, and the keys that they attend to."""
    tokens = sum(span.end - span.start for span in spans)
    return np.array([1, tokens, sum(_keys(span.start, span.end - span.start) for span in spans)])


def _fit(steps: Floats) -> Floats:
    """The costs, none negative, that bring each of `steps @ costs` nearest to 1. It is by least absolute error, so
    that a step in which the process was stalled counts for little."""
    # Where the steps are too alike to tell the costs apart, all the time is put down to their tokens.
    prior = np.diag([0.001, 0, 0.01]) * np.median(steps[:, 1])
    targets, weights = np.append(np.ones(len(steps)), np.zeros(3)), np.ones(len(steps) + 3)
    rows = np.vstack([steps, prior])
    is_free = np.ones(3, bool)
    for _ in range(6):
        costs: Floats = np.linalg.lstsq(rows * is_free * weights[:, None], targets * weights)[0]
        is_free &= costs > 0
        weights[:-3] = (0.02 / np.maximum(abs(steps @ costs - 1), 0.02)) ** 0.5
    return np.maximum(costs, 0)
