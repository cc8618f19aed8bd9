"""OpenAI's `/v1/chat/completions`."""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field, field_validator
from typing_extensions import TypedDict

from api.dialects.base import Dialect, Schema, as_content
from api.dialects.openai import MAX_LOGPROBS, Count, Envelope, OpenAIReply, OpenAIRequest, Usage, token_name
from shared.chunks import Candidate, Delta, FinishReason
from shared.errors import Code, RequestError
from shared.jobs import Job


class TextPart(Schema):
    type: Literal["text"]
    text: str


class ImageUrl(Schema):
    url: str = Field(description="A data URL, or an http(s) one on a host that the operator has allowed.")
    detail: str = Field("auto", description="If every image of a request says low, none is cut into tiles.")


class ImagePart(Schema):
    type: Literal["image_url"]
    image_url: ImageUrl

    @field_validator("image_url", mode="before", json_schema_input_type=ImageUrl | str)
    @classmethod
    def _as_object(cls, image: object) -> object:
        return {"url": image} if isinstance(image, str) else image


Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]


class CalledFunction(Schema):
    name: str
    arguments: str


class ToolCall(Schema):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Part] = Field([], max_length=1024, fail_fast=True)
    name: str | None = None
    tool_calls: list[ToolCall] | None = Field(None, max_length=1024)
    tool_call_id: str | None = None

    @field_validator("content", mode="before", json_schema_input_type=str | list[Part] | None)
    @classmethod
    def _as_parts(cls, content: object) -> object:
        if not isinstance(content, str | list):
            raise ValueError("Input should be a string or a list of parts")
        return [TextPart(type="text", text=content)] if isinstance(content, str) else content

    def for_template(self) -> dict[str, Any]:
        content = as_content([part.text if isinstance(part, TextPart) else None for part in self.content])
        return self.model_dump(exclude_none=True, exclude={"content"}) | {"content": content}


class ChatRequest(OpenAIRequest):
    messages: list[Message] = Field(min_length=1, max_length=4096, fail_fast=True)
    max_completion_tokens: Count | None = Field(None, ge=1, description="Unset: until the context is full.")
    max_tokens: Count | None = Field(None, ge=1, description="The older name of max_completion_tokens.")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    def to_job(self, dialect: str) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise RequestError(Code.INVALID_REQUEST, "top_logprobs: It needs logprobs to be true.", "top_logprobs")
        for index, message in enumerate(self.messages):
            if message.role != "assistant" and "content" not in message.model_fields_set:
                field = f"messages[{index}].content"
                raise RequestError(Code.INVALID_REQUEST, f"{field}: Field required.", field)
        return self._job(
            dialect,
            messages=[message.for_template() for message in self.messages],
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
            max_tiles=1 if {image.detail for image in self._images().values()} == {"low"} else None,
        )

    def image_urls(self) -> list[tuple[str, str]]:
        return [(field, image.url) for field, image in self._images().items()]

    def _images(self) -> dict[str, ImageUrl]:
        return {
            f"messages[{turn}].content[{index}].image_url": part.image_url
            for turn, message in enumerate(self.messages)
            for index, part in enumerate(message.content)
            if isinstance(part, ImagePart)
        }


class TopLogprob(TypedDict):
    token: str
    logprob: float | None
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]


class AssistantMessage(TypedDict, total=False):
    role: Literal["assistant"]
    content: str


class ChatChoice(TypedDict):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None


class ChatChunkChoice(TypedDict):
    index: int
    delta: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason | None


class ChatCompletion(Envelope):
    choices: list[ChatChoice]
    usage: Usage


class ChatCompletionChunk(Envelope):
    choices: list[ChatChunkChoice]
    usage: NotRequired[Usage | None]


class ChatReply(OpenAIReply):
    id_prefix, whole_object, event_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, job_id: str, job: Job, request: OpenAIRequest | None) -> None:
        super().__init__(job_id, job, request)
        self._started: set[int] = set()

    def whole_choice(self, delta: Delta) -> ChatChoice:
        return {
            "index": delta.index,
            "message": {"role": "assistant", "content": delta.text},
            "logprobs": _logprobs(delta),
            "finish_reason": delta.finish_reason,
        }

    def streamed_choices(self, delta: Delta) -> list[ChatChunkChoice]:
        choices = []
        if delta.index not in self._started:
            self._started.add(delta.index)
            choices.append(_piece(delta.index, {"role": "assistant", "content": ""}))
        if delta.text or delta.scores:
            choices.append(_piece(delta.index, {"content": delta.text}, _logprobs(delta)))
        if delta.finish_reason:
            choices.append(_piece(delta.index, {}, reason=delta.finish_reason))
        return choices


def _piece(
    index: int, message: AssistantMessage, logprobs: ChatLogprobs | None = None, reason: FinishReason | None = None
) -> ChatChunkChoice:
    return {"index": index, "delta": message, "logprobs": logprobs, "finish_reason": reason}


def _logprobs(delta: Delta) -> ChatLogprobs | None:
    if not delta.scores:
        return None
    return {"content": [{**_entry(one.token), "top_logprobs": list(map(_entry, one.top))} for one in delta.scores]}


def _entry(candidate: Candidate) -> TopLogprob:
    return {"token": token_name(candidate), "logprob": candidate.logprob, "bytes": list(candidate.piece)}


DIALECT = Dialect("chat", "/v1/chat/completions", ChatRequest, ChatReply, ChatCompletion, ChatCompletionChunk)
