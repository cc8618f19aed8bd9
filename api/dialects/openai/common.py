"""What OpenAI's chat and completions APIs have in common."""

from abc import abstractmethod
from typing import Any, ClassVar

from typing_extensions import TypedDict

from api.dialects.base import Schema, StreamedReply, data_event, one_line
from api.dialects.sampling import SamplingRequest
from api.http.errors import error_body
from api.results import Result
from shared.chunks import Candidate, Chunk, Delta, Tally
from shared.errors import Failure
from shared.jobs import Job

MAX_CHOICES = 256
MAX_LOGPROBS = 20


class StreamOptions(Schema):
    include_usage: bool = False


class OpenAIRequest(SamplingRequest):
    stream_options: StreamOptions = StreamOptions()


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: dict[str, int]


class Envelope(TypedDict):
    id: str
    object: str
    created: int
    model: str


class OpenAIReply(StreamedReply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    event_object: ClassVar[str]

    def __init__(self, job_id: str, job: Job, request: OpenAIRequest | None) -> None:
        super().__init__(job_id, job, request)
        self._envelope = Envelope(
            id=f"{self.id_prefix}-{job_id}", object=self.event_object, created=job.created, model=job.name
        )
        self._includes_usage = bool(request and request.stream_options.include_usage)
        # All that surrounds the choice is the same in every event, so it is encoded once.
        empty = {**self._envelope, "choices": [], **({"usage": None} if self._includes_usage else {})}
        before, _, after = data_event(empty).rpartition(b"[]")
        self._before, self._after = before + b"[", b"]" + after

    @abstractmethod
    def whole_choice(self, delta: Delta) -> object: ...

    @abstractmethod
    def streamed_choices(self, delta: Delta) -> list[Any]:
        """One for each event."""

    def whole(self, result: Result) -> object:
        choices = [self.whole_choice(delta) for delta in result.choices]
        return {**self._envelope, "object": self.whole_object, "choices": choices, "usage": _usage(result.tally)}

    def events(self, chunk: Chunk) -> list[bytes]:
        self.tally.count(chunk)
        events = []
        for delta in chunk.choices:
            for choice in self.streamed_choices(delta):
                events.append(self._before + one_line(choice) + self._after)
        if self._includes_usage and chunk.done and not chunk.error:
            events.append(data_event({**self._envelope, "choices": [], "usage": _usage(self.tally)}))
        return events

    def end(self, error: Failure | None) -> bytes:
        return (data_event(error_body(error)) if error else b"") + b"data: [DONE]\n\n"


def token_name(candidate: Candidate) -> str:
    """A token that is only part of a character is spelled out, as OpenAI does, so that two never read the same."""
    try:
        return candidate.piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in candidate.piece)


def _usage(tally: Tally) -> Usage:
    return {
        "prompt_tokens": tally.prompt_tokens,
        "completion_tokens": tally.completion_tokens,
        "total_tokens": tally.total_tokens,
        "prompt_tokens_details": {"cached_tokens": tally.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": tally.reasoning_tokens},
    }
