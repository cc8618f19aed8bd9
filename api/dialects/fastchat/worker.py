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
    content: str
    image: list[str] = Field([], fail_fast=True)

    def for_template(self) -> dict[str, Any]:
        """InternVL's clients may mark where each image goes; any others go first."""
        texts = self.content.replace("<image>\n", "<image>").split("<image>", len(self.image))
        parts = [None] * (len(self.image) - len(texts) + 1) + [part for text in texts for part in (None, text)][1:]
        return {"role": self.role, "content": as_content([part for part in parts if part != ""])}


class GenerateRequest(SamplingRequest):
    model: str = _ANY_MODEL
    prompt: str | Annotated[list[Turn], Field(fail_fast=True)] = Field(
        description="Rendered by the client; or InternVL's list of turns."
    )
    images: list[str] = Field([], fail_fast=True, description="In base64, one for each <image> in the prompt.")
    max_input_tiles: int | None = Field(None, ge=1)
    max_new_tokens: Count = Field(256, ge=0)
    echo: bool = True
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    n: Literal[1] = 1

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
    stream: bool = True


class Frame(TypedDict):
    text: str
    error_code: int
    usage: dict[str, int]
    finish_reason: str | None
    logprobs: CompletionLogprobs | None


class ErrorFrame(TypedDict):
    text: str
    error_code: int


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
    model: str = _ANY_MODEL


class WorkerEmbeddings(TypedDict):
    embedding: list[list[float] | bytes]
    token_num: int


class WorkerEmbeddingReply(Reply):
    def whole(self, result: Result) -> WorkerEmbeddings:
        return {"embedding": vectors(self.job, result), "token_num": result.tally.prompt_tokens}


class CountTokenRequest(GenerationRequest):
    model: str = _ANY_MODEL
    stream: Literal[False] = False
    prompt: str

    def to_job(self, dialect: str) -> Job:
        return self._job_of(TokenizeJob, dialect, prompts=[self.prompt])


class CountedTokens(TypedDict):
    count: int
    error_code: int


class CountTokenReply(Reply):
    def whole(self, result: Result) -> CountedTokens:
        return {"count": len(result.choices[0].ids), "error_code": 0}


class LooseChatRequest(ChatRequest):
    messages: Annotated[list[Message], Field(fail_fast=True)] | str = Field(  # type: ignore[assignment]
        min_length=1, description="A string is the prompt itself."
    )

    def to_job(self, dialect: str) -> Job:
        if isinstance(self.messages, list):
            return super().to_job(dialect)
        job = self.model_copy(update={"messages": []}).to_job(dialect)
        return msgspec.structs.replace(job, prompts=[self.messages], is_rendered=True)

    def image_urls(self) -> list[tuple[str, str]]:
        return super().image_urls() if isinstance(self.messages, list) else []


_of_worker = partial(Dialect, refuse=_refuse, error_reply_schema=ErrorFrame)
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
        "fastchat_chat", "/api/v1/chat/completions", LooseChatRequest, ChatReply, ChatCompletion, ChatCompletionChunk
    ),
)
