"""What a dialect consists of."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from shared.chunks import Chunk, Delta, merge
from shared.errors import Failure
from shared.jobs import Job


class Schema(BaseModel):
    """Types are strict, unknown fields are hints to be ignored, and null means absent."""

    model_config = ConfigDict(strict=True, extra="ignore", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        return {name: value for name, value in data.items() if value is not None} if isinstance(data, dict) else data


class GenerationRequest(Schema, ABC):
    model: str = Field(description="One of the names in /v1/models.")
    stream: bool = False

    @abstractmethod
    def to_job(self, dialect: str) -> Job: ...

    def image_urls(self) -> list[tuple[str, str]]:
        """The job's images in order, each as the field that it came in and its URL."""
        return []


def as_content(parts: list[str | None]) -> str | list[dict[str, str]]:
    """A message's content as a job holds it. None stands for an image."""
    if None not in parts:
        return "\n".join(map(str, parts))
    return [{"type": "image"} if part is None else {"type": "text", "text": part} for part in parts]


class Tally:
    """Counts a job's tokens from its chunks, so that each is counted once however many workers had a part."""

    def __init__(self, job: Job) -> None:
        self.prompt_tokens = self.completion_tokens = self.cached_tokens = 0
        self._n = job.n

    def count(self, chunk: Chunk) -> None:
        if chunk.accepted:
            self.prompt_tokens = chunk.accepted.prompt_tokens
        for delta in chunk.choices:
            self.completion_tokens += len(delta.ids)
            if delta.index % self._n == 0:  # A prompt counts once, whatever its number of choices.
                self.cached_tokens += delta.cached_tokens


class Result:
    """A whole job, gathered from its chunks."""

    def __init__(self, job: Job) -> None:
        self.tally = Tally(job)
        self.error: Failure | None = None
        self.is_done = False
        self._deltas: list[Delta] = []

    def extend(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            self.tally.count(chunk)
            self._deltas += chunk.choices
            self.error, self.is_done = chunk.error, chunk.done

    @property
    def choices(self) -> list[Delta]:
        return merge(self._deltas)


class Reply(ABC):
    """Renders one job."""

    def __init__(self, job_id: str, job: Job, request: Any) -> None:
        """`request` is given only if the reply is to be streamed."""
        self.job_id, self.job = job_id, job

    @abstractmethod
    def whole(self, result: Result) -> object: ...


class StreamedReply(Reply):
    """Renders one job, either whole or as a stream."""

    @abstractmethod
    def events(self, chunk: Chunk) -> list[bytes]:
        """Server-sent events for the next chunk. The same chunks must always give the same events."""

    @abstractmethod
    def end(self, error: Failure | None) -> bytes:
        """What closes the stream."""


@dataclass(frozen=True)
class Dialect:
    # Stored with each job, so it never changes.
    name: str
    path: str
    request: type[GenerationRequest]
    reply: type[Reply]
    reply_schema: type
    event_schema: type | None = None
