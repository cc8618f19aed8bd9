"""What a dialect consists of."""

import hashlib
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from starlette.datastructures import Headers
from starlette.responses import Response

from api.dialects.openai.kept_responses import Conversation
from api.http.errors import error_response
from api.results import Result, Tally
from shared.chunks import Chunk, encode
from shared.errors import Code, Failure, RequestError
from shared.jobs import Job

SSE = "text/event-stream; charset=utf-8"
_LARGEST_INT = 2**31 - 1

# Any limit beyond the context means the same, so a huge one is cut to what JSON and Lua carry exactly.
Count = Annotated[int, BeforeValidator(lambda value: min(value, _LARGEST_INT) if type(value) is int else value)]
Temperature = Annotated[float, Field(ge=0, le=2, description="0 is greedy. Unset: the model's default, or 1.")]
Probability = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
StopString = Annotated[str, Field(max_length=1024)]
# Reads a response that is kept for the caller, by its id.
ReadKept = Callable[[str], Awaitable[Conversation]]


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

    # Fields that would change the answer and that Baton cannot honour, with the values of each that ask for nothing.
    not_honoured: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_is_not_honoured(cls, data: Any) -> Any:
        for field in sorted(data.keys() & cls.not_honoured.keys()) if isinstance(data, dict) else ():
            value, harmless = data[field], cls.not_honoured[field]
            if value is not None and (value not in harmless if harmless else value):
                raise refusal(field, "Baton does not support this, as it was set")
        return data

    @abstractmethod
    def to_job(self, dialect: str) -> Job: ...

    @property
    def continues(self) -> str | None:
        """The id of a kept conversation that comes before its messages."""
        return None

    def _job(self, dialect: str, seed: int | None = None, **particulars: Any) -> Job:
        return Job(
            model=self.model,
            dialect=dialect,
            created=int(time.time()),
            # Fixed here, so that a worker that takes over draws what the first one would have.
            seed=secrets.randbits(48) if seed is None else seed,
            is_seeded=seed is not None,
            is_streamed=self.stream,
            **particulars,
        )

    def image_urls(self) -> list[tuple[str, str]]:
        """The job's images in order, each as the field that it came in and its URL."""
        return []


def refusal(field: str, problem: str) -> RequestError:
    return RequestError(Code.INVALID_REQUEST, f"{field}: {problem}.", field)


def text_as_part(kind: str) -> BeforeValidator:
    """For a list of parts that may be given as one string."""

    def as_parts(content: object) -> object:
        if not isinstance(content, str | list):
            raise ValueError("Input should be a string or a list of parts")
        return [{"type": kind, "text": content}] if isinstance(content, str) else content

    return BeforeValidator(as_parts, json_schema_input_type=str | list[dict[str, Any]])


def one_line(payload: object) -> bytes:
    data = encode(payload)
    if not data.isascii():
        # Legal in JSON and in SSE, but clients that use str.splitlines would break the event at them.
        for separator in "\x85\u2028\u2029":
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return data


def as_content(parts: list[str | None]) -> str | list[dict[str, str]]:
    """A message's content as a job holds it. None stands for an image."""
    if None not in parts:
        return "\n".join(map(str, parts))
    return [{"type": "image"} if part is None else {"type": "text", "text": part} for part in parts]


def tiles_for(details: Iterable[str]) -> int | None:
    """If every image of a request asks for low detail, none is cut into tiles."""
    return 1 if set(details) == {"low"} else None


class Reply(ABC):
    """Renders one job."""

    call_prefix: ClassVar[str] = "call_"

    def __init__(self, job_id: str, job: Job, request: Any) -> None:
        """`request` is given only if the reply is to be streamed."""
        self.job_id, self.job = job_id, job

    @abstractmethod
    def whole(self, result: Result) -> object: ...

    def call_id(self, choice: int, call: int) -> str:
        """The same on any gateway, whichever worker wrote the call."""
        return self.call_prefix + hashlib.sha256(f"{self.job_id} {choice} {call}".encode()).hexdigest()[:24]

    def conversation(self) -> Conversation | None:
        """What is to be kept of the reply, once it has been rendered to its end."""
        return None


class StreamedReply(Reply):
    """Renders one job, either whole or as a stream."""

    media_type: ClassVar[str] = SSE
    # No blank line follows a comment: once a stream has had an `id:`, OpenAI's client takes one for an empty event.
    keep_alive: ClassVar[bytes] = b": keep-alive\n"

    def __init__(self, job_id: str, job: Job, request: Any) -> None:
        super().__init__(job_id, job, request)
        self.tally = Tally(job)

    @abstractmethod
    def events(self, chunk: Chunk) -> list[bytes]:
        """Server-sent events for the next chunk. The same chunks must always give the same events."""

    @abstractmethod
    def end(self, error: Failure | None) -> bytes:
        """What closes the stream."""


def _as_openai(failure: Failure, _request: Headers, headers: dict[str, str]) -> Response:
    return error_response(failure, headers)


@dataclass(frozen=True)
class Dialect:
    # Stored with each job, so it never changes.
    name: str
    path: str
    request: type[GenerationRequest]
    reply: type[Reply]
    reply_schema: type
    event_schema: type | None = None
    other_paths: tuple[str, ...] = ()
    # (failure, the request's headers, the reply's headers)
    refuse: Callable[[Failure, Headers, dict[str, str]], Response] = _as_openai
    # Puts into a body what it only refers to.
    expand: Callable[[dict[str, Any], ReadKept], Awaitable[dict[str, Any]]] | None = None
