"""Shares an engine's slots among tasks, so that a wide job runs in slices. A slot holds one choice."""

import time
from collections import deque
from collections.abc import Iterable

from worker.tasks.base import AnyTask, EngineChoice


class Share:
    """A task's unfinished choices: those that the engine holds, and those that wait for a slot."""

    def __init__(self, task: AnyTask) -> None:
        self.task = task
        self.waiting = deque(choice for choice in task.in_running_order() if not choice.finish_reason)
        # Oldest first, each with whether it has had an output since it took its slot.
        self.running: dict[EngineChoice, bool] = {}
        # The most slots that it may have. This is lowered while the engine is short of memory.
        self.limit = len(self.waiting)
        self.has_output = False
        self._lap_started = time.monotonic_ns()

    def lap(self) -> int:
        """Nanoseconds since the last call, or since the engine was given the task."""
        started, self._lap_started = self._lap_started, time.monotonic_ns()
        return self._lap_started - started

    @property
    def num_unfinished(self) -> int:
        return len(self.waiting) + len(self.running)

    @property
    def demand(self) -> int:
        return min(self.num_unfinished, self.limit)

    @property
    def prefilling(self) -> list[EngineChoice]:
        return [choice for choice, has_output in self.running.items() if not has_output]


def divide(capacity: int, shares: Iterable[Share]) -> dict[Share, int]:
    """One slot for each, even beyond `capacity`. The rest are split evenly, live tasks before background ones."""
    slots = dict.fromkeys(shares, 1)
    spare = max(capacity - len(slots), 0)
    for is_background in (False, True):
        wide = [share for share in slots if share.demand > 1 and share.task.job.is_background == is_background]
        # Those that need less than an even part leave the rest to the others.
        level, modest = 0, deque(sorted(wide, key=lambda share: share.demand))
        while modest and modest[0].demand - 1 <= (level := spare // len(modest)):
            share = modest.popleft()
            slots[share] = share.demand
            spare -= share.demand - 1
        # An odd slot stays where it is, since moving it would preempt a sequence for no gain.
        for rank, share in enumerate(sorted(modest, key=lambda share: -len(share.running))):
            slots[share] += level + (rank < spare % len(modest))
        spare = 0 if modest else spare
    return slots
