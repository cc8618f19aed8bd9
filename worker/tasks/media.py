"""What the jobs for speech and images have in common: the engine runs each as one request, and makes its deltas."""

from collections.abc import Callable
from typing import Any

from shared.chunks import Delta, FinishReason
from shared.jobs import J
from worker.engine.protocol import Output, Request
from worker.model import Model
from worker.tasks.base import Task


class MediaChoice:
    """`work` turns all that the choice has delivered, here or on another worker, into what is left for the engine.
    The engine answers with a Delta in each `Output.media`, the last of which has a `finish_reason`."""

    prompt = ()

    def __init__(self, work: Callable[[list[Delta]], Any], committed: list[Delta]) -> None:
        self.ids: list[int] = []
        self.finish_reason: FinishReason | None = committed[-1].finish_reason if committed else None
        self._work, self._delivered = work, list(committed)

    def request(self) -> Request:
        return Request(self, [], media=self._work(self._delivered))

    def advance(self, output: Output) -> Delta:
        delta: Delta = output.media
        self.finish_reason = delta.finish_reason
        self._delivered.append(delta.without_data())
        return delta


class MediaTask(Task[J]):
    @classmethod
    def proofs(cls, model: Model) -> list[Request]:
        """To a request without `media`, the engine answers with one Output once it has run its model."""
        return [Request("proof", [0])]

    def begin(self, committed: list[Delta]) -> list[Delta] | None:
        answer = self.admit(committed)
        return answer if answer is not None or self.num_unfinished else []
