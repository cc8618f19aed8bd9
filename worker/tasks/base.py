"""A job on a worker. Its kind says what it costs, how it is admitted and counted, and how it resumes."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, Generic, Protocol

from shared.chunks import Delta, FinishReason
from shared.errors import Code, RequestError
from shared.jobs import J
from worker.engine.protocol import Output, Request
from worker.model import Model


class EngineChoice(Hashable, Protocol):
    """One of a job's choices, which the engine runs as one request. The request's id is the choice itself."""

    ids: list[int]
    finish_reason: FinishReason | None

    @property
    def prompt(self) -> Sequence[int]: ...

    def request(self) -> Request:
        """Continues it from wherever it is."""

    def advance(self, output: Output) -> Delta: ...


class Task(ABC, Generic[J]):
    def __init__(self, job: J, model: Model) -> None:
        self.job, self.model = job, model
        # On a takeover, how many tokens the prompts had on the worker before.
        self.accepted_size: int | None = None
        # `admit` sets these.
        self.prompt_tokens = 0
        self.choices: Sequence[EngineChoice] = ()

    @classmethod
    def is_served_by(cls, model: Model, kind: str) -> bool:
        return model.engine.info.task == kind

    @classmethod
    def proofs(cls, model: Model) -> list[Request]:
        """Proof of life: what the engine must answer before the worker says that it is ready."""
        return []

    @property
    def cost(self) -> int:
        """The slots that it needs at first. This is asked before `admit`, and must be quick."""
        return 1

    @property
    def is_quick_to_admit(self) -> bool:
        """If so, a small new job is admitted on the event loop, which saves passing it to a thread and back."""
        return False

    @property
    def is_slow_to_admit(self) -> bool:
        """Admitting it may take seconds though the job is small, so it must not take a thread that others need."""
        return False

    @abstractmethod
    def admit(self, committed: list[Delta]) -> list[Delta] | None:
        """Set up `choices` to go on from what earlier workers committed of each; or, if the engine is not needed,
        give the whole answer. Raises RequestError if the job cannot run. Blobs in `committed` come without data."""

    def begin(self, committed: list[Delta]) -> list[Delta] | None:
        """`admit`, with a check for what would stall the engine, so that a mistake in a kind fails only its job."""
        if (answer := self.admit(committed)) is not None or not self.num_unfinished:
            return answer or []
        limit = self.model.engine.info.context_length
        for size in {len(choice.prompt) for choice in self.choices}:
            if not 0 < size <= limit:
                code = Code.CONTEXT_LENGTH_EXCEEDED if size else Code.INVALID_REQUEST
                raise RequestError(code, f"A prompt has {size} tokens, but this model takes from 1 to {limit}.")
        return None

    def has_filled_context(self, delta: Delta) -> bool:
        """Whether `delta` ends a choice that a worker with a longer context could go on with."""
        return False

    @property
    def num_unfinished(self) -> int:
        return sum(not choice.finish_reason for choice in self.choices)

    def in_running_order(self) -> Sequence[EngineChoice]:
        """The order in which its choices get slots."""
        return self.choices

    def requests(self) -> list[Request]:
        return [choice.request() for choice in self.choices if not choice.finish_reason]


AnyTask = Task[Any]
