"""The routes of a FastChat worker that run a model, with the variants of its LLaVA and InternVL forks."""

from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from pydantic import Field, field_validator
from starlette.datastructures import Headers
from starlette.responses import Response
from typing_extensions import TypedDict

from api.dialects.base import Count, Dialect, GenerationRequest, Reply, Schema, StreamedReply, as_content, refusal
from api.dialects.openai.chat import (
    MAX_LOGPROBS,
    ChatCompletion,
    ChatCompletionChunk,
    ChatReply,
    ChatRequest,
)
from api.dialects.openai.chat_input import Message
from api.dialects.openai.completions import CompletionLogprobs, completion_logprobs
from api.dialects.openai.embeddings import EmbeddingRequest, vectors
from api.dialects.sampling import SamplingRequest
from api.http.errors import STATUS, error_response, json_response
from api.results import Result
from shared.chunks import Chunk, Delta, Tally, encode, merge
from shared.errors import Code, Failure
from shared.jobs import Job, TokenizeJob

# FastChat's clients leave the model out where a worker's address implies it. That works while only one is served.
_ANY_MODEL = ""
_ERROR_CODES: dict[str, int] = {
    Code.INVALID_REQUEST: 40302,
    Code.MODEL_NOT_FOUND: 40301,
    Code.CONTEXT_LENGTH_EXCEEDED: 40303,
    Code.REQUEST_TOO_LARGE: 40302,
    Code.FORBIDDEN: 40103,
    Code.RATE_LIMIT_EXCEEDED: 42901,
    Code.INSUFFICIENT_QUOTA: 42902,
    Code.QUEUE_FULL: 42903,
    Code.NO_WORKER: 50005,
    Code.QUEUE_TIMEOUT: 50006,
}


class Turn(Schema):
    role: Literal["system", "user", "assistant"]
    """Who wrote it."""
    content: str
    """The text. `<image>` marks where a picture goes."""
    image: list[str] = Field([], fail_fast=True)
    """Pictures, in base64. Those with no mark go first."""

    def for_template(self) -> dict[str, Any]:
        """InternVL's clients may mark where each image goes; any others go first."""
        texts = self.content.replace("<image>\n", "<image>").split("<image>", len(self.image))
        parts = [None] * (len(self.image) - len(texts) + 1) + [part for text in texts for part in (None, text)][1:]
        return {"role": self.role, "content": as_content([part for part in parts if part != ""])}


class GenerateRequest(SamplingRequest):
    """Generate text. An error comes under status 200, with an `error_code` other than 0."""

    model: str = _ANY_MODEL
    """One of the names in `/v1/models`. It may be left out if only one model writes text."""
    stream: bool = False
    """It has no effect: the route decides."""
    prompt: str | Annotated[list[Turn], Field(fail_fast=True)]
    """A text that the client has put through the chat template, or InternVL's list of turns."""
    images: list[str] = Field([], fail_fast=True)
    """Pictures in base64, one for each `<image>` in a text prompt."""
    max_input_tiles: int | None = Field(None, ge=1)
    """The most tiles that a picture is cut into."""
    max_new_tokens: Count = Field(256, ge=0)
    """The most tokens to generate."""
    echo: bool = True
    """Begin the reply with the prompt, if that is a text."""
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    """Give each token's log-probability, and this many of the likeliest tokens at each position."""
    n: Literal[1] = 1
    """There is only one reply."""

    @field_validator("stream", mode="before")
    @classmethod
    def _is_up_to_the_route(cls, _: object) -> object:
        return cls.model_fields["stream"].default

    def to_job(self, dialect: str) -> Job:
        common: dict[str, Any] = {"logprobs": self.logprobs, "max_tiles": self.max_input_tiles}
        if isinstance(self.prompt, list):
            if not self.prompt:
                raise refusal("prompt", "The list of turns is empty")
            return self._sampled(dialect, messages=[turn.for_template() for turn in self.prompt], **common)
        prompt = self.prompt.replace("$$<image>$$", "<image>")
        return self._sampled(dialect, prompts=[prompt], is_rendered=True, echo=self.echo, **common)

    def image_urls(self) -> list[tuple[str, str]]:
        if isinstance(self.prompt, str):
            return [(f"images[{index}]", image) for index, image in enumerate(self.images)]
        return [(f"prompt[{index}].image", image) for index, turn in enumerate(self.prompt) for image in turn.image]


class GenerateStreamRequest(GenerateRequest):
    """Generate text as a stream. Each frame is JSON with all the text so far, followed by a zero byte. An error comes
    under status 200, with an `error_code` other than 0."""

    stream: bool = True
    """It has no effect: the route decides."""


class Frame(TypedDict):
    text: str
    """All the text so far."""
    error_code: int
    """Always 0."""
    usage: dict[str, int]
    """`prompt_tokens`, `completion_tokens` and `total_tokens`."""
    finish_reason: str | None
    """Why it ended. It is null until then."""
    logprobs: CompletionLogprobs | None
    """Null unless the request asked for them."""


class ErrorFrame(TypedDict):
    text: str
    """What went wrong."""
    error_code: int
    """FastChat's number for the cause."""


class FrameReply(StreamedReply):
    """Each frame holds all the text so far."""

    media_type, keep_alive = "application/octet-stream", b"\0"

    def __init__(self, job_id: str, job: Job, request: Any) -> None:
        super().__init__(job_id, job, request)
        self._so_far = Delta(0)

    def whole(self, result: Result) -> Frame:
        return _frame(result.choices[0], result.tally)

    def events(self, chunk: Chunk) -> list[bytes]:
        self.tally.count(chunk)
        [self._so_far] = merge([self._so_far, *chunk.choices])
        return [encode(_frame(self._so_far, self.tally)) + b"\0"] if chunk.choices else []

    def end(self, error: Failure | None) -> bytes:
        return encode(_error_frame(error)) + b"\0" if error else b"\0"

    def end_with_timings(self, error: Failure | None, timings: dict[str, Any]) -> bytes:
        """A frame holds all the text so far, so to repeat the last changes nothing."""
        frame = _error_frame(error) if error else _frame(self._so_far, self.tally)
        return encode({**frame, "timings": timings}) + b"\0"


def _frame(delta: Delta, tally: Tally) -> Frame:
    usage = {"prompt_tokens": tally.prompt_tokens, "completion_tokens": tally.completion_tokens}
    return {
        "text": delta.text,
        "error_code": 0,
        "usage": usage | {"total_tokens": sum(usage.values())},
        "finish_reason": delta.finish_reason,
        "logprobs": completion_logprobs(delta.scores) if delta.scores else None,
    }


def _error_frame(failure: Failure) -> ErrorFrame:
    is_memory = failure.code == Code.GENERATION_FAILED and "memory" in failure.message
    return {"text": failure.message, "error_code": _ERROR_CODES.get(failure.code, 50002 if is_memory else 50001)}


def _refuse(failure: Failure, _request: Headers, headers: dict[str, str]) -> Response:
    """A worker's errors come under status 200."""
    return (
        error_response(failure, headers)
        if STATUS.get(failure.code) == 401
        else json_response(_error_frame(failure), 200, headers)
    )


def _refuse_stream(failure: Failure, request: Headers, headers: dict[str, str]) -> Response:
    whole = _refuse(failure, request, headers)
    return (
        Response(bytes(whole.body) + b"\0", 200, headers, FrameReply.media_type) if whole.status_code == 200 else whole
    )


class WorkerEmbeddingRequest(EmbeddingRequest):
    """Turn texts into vectors. An error comes under status 200, with an `error_code` other than 0."""

    model: str = _ANY_MODEL
    """One of the names in `/v1/models`. It may be left out if only one model makes embeddings."""


class WorkerEmbeddings(TypedDict):
    embedding: list[list[float] | bytes]
    """One vector for each text."""
    token_num: int
    """The tokens that the model read."""


class WorkerEmbeddingReply(Reply):
    def whole(self, result: Result) -> WorkerEmbeddings:
        return {"embedding": vectors(self.job, result), "token_num": result.tally.prompt_tokens}


class CountTokenRequest(GenerationRequest):
    """Count a text's tokens. An error comes under status 200, with an `error_code` other than 0."""

    model: str = _ANY_MODEL
    """One of the names in `/v1/models`. It may be left out if only one is served."""
    stream: Literal[False] = False
    """This reply cannot be streamed."""
    prompt: str
    """The text to count."""

    def to_job(self, dialect: str) -> Job:
        return self._job_of(TokenizeJob, dialect, prompts=[self.prompt])


class CountedTokens(TypedDict):
    count: int
    """Its tokens."""
    error_code: int
    """Always 0."""


class CountTokenReply(Reply):
    def whole(self, result: Result) -> CountedTokens:
        return {"count": len(result.choices[0].ids), "error_code": 0}


class LooseChatRequest(ChatRequest):
    """Chat with a model. This is `/v1/chat/completions`, except that `messages` may be a text."""

    messages: Annotated[list[Message], Field(fail_fast=True)] | str = Field(min_length=1)  # type: ignore[assignment]
    """The conversation so far, or a text that is the whole prompt."""

    def to_job(self, dialect: str) -> Job:
        if isinstance(self.messages, list):
            return super().to_job(dialect)
        job = self.model_copy(update={"messages": []}).to_job(dialect)
        return msgspec.structs.replace(job, prompts=[self.messages], is_rendered=True)

    def image_urls(self) -> list[tuple[str, str]]:
        return super().image_urls() if isinstance(self.messages, list) else []


_of_worker = partial(Dialect, refuse=_refuse, error_reply_schema=ErrorFrame, tag="FastChat")
COUNT = _of_worker("fastchat_count", "/count_token", CountTokenRequest, CountTokenReply, CountedTokens)
DIALECTS = (
    _of_worker(
        "fastchat_stream",
        "/worker_generate_stream",
        GenerateStreamRequest,
        FrameReply,
        Frame,
        Frame,
        refuse=_refuse_stream,
    ),
    _of_worker("fastchat", "/worker_generate", GenerateRequest, FrameReply, Frame),
    _of_worker(
        "fastchat_embeddings", "/worker_get_embeddings", WorkerEmbeddingRequest, WorkerEmbeddingReply, WorkerEmbeddings
    ),
    COUNT,
    Dialect(
        "fastchat_chat",
        "/api/v1/chat/completions",
        LooseChatRequest,
        ChatReply,
        ChatCompletion,
        ChatCompletionChunk,
        tag="FastChat",
    ),
)
