"""The recurrent state of a hybrid's sequences, in slots, and snapshots of it for the prefix cache.

A state cannot be wound back, so a sequence can resume only where a snapshot was kept. Nothing is ever copied: a step
writes the state after chosen tokens to slots of their own, and a span that reads a snapshot writes to another slot.
"""

from collections import deque
from dataclasses import dataclass, field

from worker.engine.batching.pages import PagePool
from worker.engine.batching.sequence import NO_STATE, PROMPT_TAIL, Sequence, Span

_LEAST_INTERVAL = 64
# The last boundary of a reply may lie past what the client was given, or in text that is tokenised anew.
_REPLY_SNAPSHOTS = 2


@dataclass
class _Holding:
    # The lengths at which to keep a snapshot of the prompt.
    marks: set[int]
    # By the number of tokens that each has seen.
    slots: dict[int, int] = field(default_factory=dict)
    # The digests of the snapshots of its reply, oldest first.
    rolling: deque[bytes] = field(default_factory=deque)


class States:
    def __init__(self, num_slots: int, page_size: int) -> None:
        self.pool = PagePool(num_slots)
        self._page_size = page_size
        self._holdings: dict[Sequence, _Holding] = {}
        # The snapshots that this step writes. No other span may read them before the next.
        self._coming: set[bytes] = set()

    def begin_step(self) -> None:
        self._coming.clear()
        for sequence, holding in self._holdings.items():
            self._settle(sequence, holding)

    def resume_points(self, digests: list[bytes]) -> set[int]:
        return {count for count, digest in enumerate(digests, 1) if digest in self.pool}

    def is_worth_waiting(self, digests: list[bytes]) -> bool:
        return not self._coming.isdisjoint(digests)

    def admit(self, sequence: Sequence, fork: int) -> None:
        start, length, size = sequence.num_computed, len(sequence.request.prompt), self._page_size
        intervals = [mark for mark in _intervals(length) if mark > start]
        # Most of these will never be used, so one prompt's may not push out more than a quarter of the others.
        stride = -(-4 * len(intervals) // self.pool.num_pages) or 1
        # The same prompt again starts before its last token, and a chat's next turn before its tail.
        marks = {mark // size * size for mark in (*intervals[::-stride], fork, length - 1, length - PROMPT_TAIL)}
        holding = self._holdings[sequence] = _Holding(marks)
        if start:
            [holding.slots[start]] = self.pool.hold(self.pool.find([self._digest(sequence, start)]))

    def has_room(self, span: Span) -> bool:
        slot = self._holdings[span.sequence].slots.get(span.start)
        return self.pool.num_free > 0 or (slot is not None and self.pool.num_holders(slot) == 1)

    def reserve(self, span: Span) -> None:
        sequence, size, pool = span.sequence, self._page_size, self.pool
        holding = self._holdings[sequence]
        span.state_read = slot = holding.slots.get(span.start, NO_STATE)
        if slot != NO_STATE and pool.is_shared(slot) and not pool.num_free:
            pool.unshare(slot)  # To go on matters more than to keep the snapshot.
        if slot == NO_STATE or pool.is_shared(slot):
            self._write(span, span.end)
        else:
            span.state_writes[span.end - 1] = holding.slots[span.end] = holding.slots.pop(span.start)
        # The last first, in case slots run out.
        for length in range(span.end // size * size, span.start, -size):
            if length in holding.marks or length >= max(len(sequence.request.prompt), sequence.length - size):
                if length < span.end and pool.num_free:
                    self._write(span, length)
                if length in holding.slots and length <= len(sequence.tokens):
                    self._coming.add(self._digest(sequence, length))

    def room_for_draft(self, span: Span) -> int:
        # A long draft could evict every snapshot, and the next turn would then read its whole chat again.
        return max(self.pool.num_blank, self.pool.num_free - self.pool.num_pages // 2)

    def reserve_draft(self, span: Span) -> None:
        for length in range(span.end + 1, span.end + len(span.draft) + 1):
            self._write(span, length)

    def release(self, sequence: Sequence) -> None:
        holding = self._holdings.pop(sequence)
        self._settle(sequence, holding)
        self.pool.release(holding.slots.values())

    def _write(self, span: Span, length: int) -> None:
        [slot] = self.pool.take(1)
        span.state_writes[length - 1] = self._holdings[span.sequence].slots[length] = slot

    def _settle(self, sequence: Sequence, holding: _Holding) -> None:
        """Keep the state after the last token that was accepted, and make snapshots of those at page boundaries."""
        for length in sorted(holding.slots):
            slot = holding.slots[length]
            if length % self._page_size == 0 and length <= sequence.num_computed and not self.pool.is_shared(slot):
                self._snapshot(sequence, holding, length)
            if length != sequence.num_computed:
                self.pool.release([holding.slots.pop(length)])

    def _snapshot(self, sequence: Sequence, holding: _Holding, length: int) -> None:
        is_marked = length in holding.marks
        if not is_marked and length < len(sequence.request.prompt):
            return
        digest = self._digest(sequence, length)
        if not is_marked and digest not in self.pool:
            holding.rolling.append(digest)
        self.pool.share(holding.slots[length], digest)
        if len(holding.rolling) > _REPLY_SNAPSHOTS:
            for slot in self.pool.find([holding.rolling.popleft()]):
                if not self.pool.num_holders(slot):
                    self.pool.unshare(slot)

    def _digest(self, sequence: Sequence, length: int) -> bytes:
        return sequence.digest(length // self._page_size - 1, self._page_size)


def _intervals(length: int) -> list[int]:
    """Lengths below this one, four to each doubling: wherever another prompt parts from it, one is near."""
    marks, mark = [], _LEAST_INTERVAL
    while mark < length:
        marks.append(mark)
        mark += max(_LEAST_INTERVAL, 2 ** (mark.bit_length() - 3))
    return marks
