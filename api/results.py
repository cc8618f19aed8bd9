"""What a job's chunks add up to."""

from array import array
from collections.abc import Iterator
from functools import partial

import msgspec

from api.http.large_replies import lazily
from shared.chunks import Chunk, Delta, Tally, TokenScore, merge
from shared.errors import Failure
from shared.jobs import Job
from shared.system.spool import Spool

# Beyond this many log-probabilities or components of vectors, rendering a reply at once would be felt by others.
LARGE_NUMBERS = 20_000
_MERGE_EVERY = 8192
_SCORES_PER_PACK = 256
_unpack = msgspec.msgpack.Decoder(list[TokenScore]).decode


class Result:
    """A whole job, gathered from its chunks. In a large one, each choice's `scores` is a lazy list."""

    def __init__(self, job: Job) -> None:
        self.tally = Tally(job.choices_per_prompt)
        self.error: Failure | None = None
        self.is_done = False
        # Without their scores. They are as they came only if there is one choice.
        self.deltas: list[Delta] = []
        self._num_merged = self._numbers = 0
        # Packed scores take a tenth of the memory. Each choice has the start and end of each of its packs.
        self._scores = Spool()
        self._packs: dict[int, array[int]] = {}

    @property
    def is_large(self) -> bool:
        return self._numbers > LARGE_NUMBERS

    def extend(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            self.tally.count(chunk)
            for delta in chunk.choices:
                self._numbers += len(delta.vector) // 4
                self.deltas.append(self._without_scores(delta) if delta.scores else delta)
            self.error, self.is_done = chunk.error, chunk.done
        if len(self.deltas) > self._num_merged + _MERGE_EVERY and self.deltas[-1].index:
            self.deltas[self._num_merged :] = merge(self.deltas[self._num_merged :])
            self._num_merged = len(self.deltas)

    @property
    def choices(self) -> list[Delta]:
        return [self._with_scores(delta) if delta.index in self._packs else delta for delta in merge(self.deltas)]

    def _without_scores(self, delta: Delta) -> Delta:
        packs = self._packs.setdefault(delta.index, array("q"))
        for start in range(0, len(delta.scores), _SCORES_PER_PACK):
            packs.append(len(self._scores))
            self._scores.append(msgspec.msgpack.encode(delta.scores[start : start + _SCORES_PER_PACK]))
            packs.append(len(self._scores))
        self._numbers += len(delta.scores) * (1 + len(delta.scores[-1].top))
        return msgspec.structs.replace(delta, scores=[])

    def _with_scores(self, delta: Delta) -> Delta:
        read = partial(self._read_scores, delta.index)
        return msgspec.structs.replace(delta, scores=lazily(read) if self.is_large else list(read()))

    def _read_scores(self, index: int) -> Iterator[TokenScore]:
        packs = self._packs[index]
        for start, end in zip(packs[::2], packs[1::2], strict=True):
            yield from _unpack(self._scores.read(start, end))
