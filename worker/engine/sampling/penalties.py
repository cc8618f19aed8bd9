"""Running counts of each penalised sequence's tokens. They stay on the device, so a step sends only what is new."""

from typing import NamedTuple

import numpy as np
import torch

from worker.engine.batching.sequence import Sequence
from worker.engine.batching.transfer import upload

NONE = -1


class Adjustment(NamedTuple):
    """What is done to one row of logits before the draw. The kernels read a table of these."""

    row: int
    # Its rows of the token counts and of the step's grammar masks, or NONE.
    counts: int
    mask: int
    repetition: float
    frequency: float
    presence: float


ADJUSTMENT = np.dtype(list(zip(Adjustment._fields, ["i4", "i4", "i4", "f4", "f4", "f4"], strict=True)))


class TokenCounts:
    """A row for each sequence. A token's entry is twice its uses in the reply, plus one if the prompt has it:
    repetition counts the prompt too, and frequency and presence do not."""

    def __init__(self) -> None:
        self._table = torch.empty(0, 0, dtype=torch.int32)
        self._num_rows = 0
        self._free: list[int] = []
        # Each sequence's row, and how many of its tokens that has counted.
        self._held: dict[Sequence, tuple[int, int]] = {}
        self._borrowed: list[int] = []
        # What `update` has to do.
        self._new: list[tuple[int, list[int]]] = []
        self._copies: list[tuple[int, int]] = []
        # A row and a token, then the next row and token: numpy reads a flat list fastest.
        self._additions: list[int] = []
        self._draft_additions: list[int] = []

    def row_for(self, sequence: Sequence, draft: list[int]) -> int:
        """Which row will hold the counts of its tokens and then `draft`, after the next `update`."""
        if (window := sequence.request.sampling.repetition_window) >= 0:
            return self._row_for_window(sequence, draft, window)
        if (held := self._held.get(sequence)) is None:
            held = self._take_row(), len(sequence.request.prompt)
            self._new.append((held[0], sequence.request.prompt))
        row, counted = held
        for token in sequence.tokens[counted:]:
            self._additions += row, token
        self._held[sequence] = row, len(sequence.tokens)
        if not draft:
            return row
        copy = self._take_row()  # A draft may be rejected, so it is counted in a copy of the row.
        self._borrowed.append(copy)
        self._copies.append((copy, row))
        self._draft_additions += [value for token in draft for value in (copy, token)]
        return copy

    def _row_for_window(self, sequence: Sequence, draft: list[int], window: int) -> int:
        """Tokens leave a window as others enter, so it is counted afresh at each step."""
        row, start = self._take_row(), max(0, len(sequence.tokens) + len(draft) - window)
        self._borrowed.append(row)
        self._new.append((row, sequence.request.prompt[start:]))
        replied = sequence.tokens[max(start, len(sequence.request.prompt)) :]
        for token in replied + draft[max(0, start - len(sequence.tokens)) :]:
            self._additions += row, token
        return row

    def update(self, logits: torch.Tensor) -> torch.Tensor:
        """The table, on the logits' device."""
        if len(self._table) < self._num_rows:
            old, self._table = self._table, logits.new_empty(2 * self._num_rows, logits.shape[1], dtype=torch.int32)
            if len(old):
                self._table[: len(old)] = old
        for row, prompt in self._new:
            self._table[row].zero_().index_fill_(0, upload(np.array(prompt, np.int64), logits.device), 1)
        self._count(self._additions)
        if self._copies:
            copies, originals = upload(np.array(self._copies), logits.device).T
            self._table[copies] = self._table[originals]
            self._count(self._draft_additions)
        self._free += self._borrowed
        self._new, self._additions, self._copies, self._draft_additions, self._borrowed = [], [], [], [], []
        return self._table

    def forget(self, sequence: Sequence) -> None:
        if held := self._held.pop(sequence, None):
            self._free.append(held[0])

    def _take_row(self) -> int:
        if self._free:
            return self._free.pop()
        self._num_rows += 1
        return self._num_rows - 1

    def _count(self, uses: list[int]) -> None:
        if uses:
            pairs = np.array(uses)
            places = upload(pairs[::2] * self._table.shape[1] + pairs[1::2], self._table.device)
            self._table.view(-1).index_add_(0, places, torch.full_like(places, 2, dtype=torch.int32))
