"""OpenAI's `/v1/chat/completions`."""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import AliasChoices, Discriminator, Field, Tag, field_validator
from typing_extensions import TypedDict

from api.dialects.base import (
    MAX_TOOLS,
    Context,
    Dialect,
    Function,
    Schema,
    as_content,
    call_message,
    refusal,
    text_as_part,
    tiles_for,
    tool_fields,
)
from api.dialects.custom_tools import Custom, InputReader, as_arguments
from api.dialects.documents import Attached, FileFields, with_documents
from api.dialects.openai.common import MAX_LOGPROBS, Envelope, OpenAIReply, OpenAIRequest, Usage, token_name
from api.http.large_replies import each
from shared.chunks import CallPart, Candidate, Delta, TokenScore, join_calls
from shared.jobs import Job, PromptJob, newest_user_turn


class TextPart(Schema):
    type: Literal["text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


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


class FilePart(Schema):
    type: Literal["file"]
    file: FileFields

    @property
    def text(self) -> str:
        return self.file.text


Part = Annotated[TextPart | ImagePart | FilePart, Field(discriminator="type")]


class CalledFunction(Schema):
    name: str
    arguments: str


class ToolCall(Schema):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction


class CalledCustom(Schema):
    name: str
    input: str


class CustomCall(Schema):
    id: str = ""
    type: Literal["custom"]
    custom: CalledCustom

    @property
    def function(self) -> CalledFunction:
        return CalledFunction(name=self.custom.name, arguments=as_arguments(self.custom.input))


def _kind_of(given: object) -> str:
    """A tool or a call that names no type is a function."""
    return "Custom" if isinstance(given, dict) and given.get("type") == "custom" else "Function"


AnyCall = Annotated[
    Annotated[ToolCall, Tag("Function")] | Annotated[CustomCall, Tag("Custom")], Discriminator(_kind_of)
]


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[list[Part], Field(max_length=1024, fail_fast=True), text_as_part("text")] = []
    name: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[AnyCall] = Field([], max_length=1024)
    tool_call_id: str | None = None
    function_call: CalledFunction | None = Field(None, description="The older form of tool_calls.")

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(exclude_none=True, include={"name", "reasoning_content", "tool_call_id"})
        calls = [(call.id, call.function) for call in self.tool_calls]
        calls += [("", self.function_call)] if self.function_call else []
        message["role"] = "tool" if self.role == "function" else self.role
        message["content"] = as_content([None if isinstance(part, ImagePart) else part.text for part in self.content])
        return message | call_message([(call_id, called.name, called.arguments) for call_id, called in calls])


class FunctionTool(Schema):
    type: Literal["function"] = "function"
    function: Function


class FreeFormTool(Schema):
    type: Literal["custom"]
    function: Custom = Field(alias="custom")


AnyTool = Annotated[
    Annotated[FunctionTool, Tag("Function")] | Annotated[FreeFormTool, Tag("Custom")], Discriminator(_kind_of)
]


class Named(Schema):
    name: str


class NamedTool(Schema):
    type: Literal["function", "custom"] = "function"
    function: Named = Field(validation_alias=AliasChoices("function", "custom"))


class AllowedSet(Schema):
    mode: Literal["auto", "required"]
    tools: list[NamedTool] = Field(fail_fast=True)


class AllowedTools(Schema):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedSet


class ChatRequest(OpenAIRequest):
    messages: list[Message] = Field(min_length=1, max_length=4096, fail_fast=True)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: list[AnyTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | NamedTool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    functions: list[Function] = Field([], max_length=MAX_TOOLS, description="The older form of tools.")
    function_call: Literal["auto", "none"] | Named = "auto"
    continue_final_message: bool = Field(False, description="Go on from the last message, which is the assistant's.")
    add_generation_prompt: bool | None = Field(None, description="If given, the opposite of continue_final_message.")

    def to_job(self, dialect: str) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise refusal("top_logprobs", "It needs logprobs to be true")
        if self.add_generation_prompt == self.continue_final_message:
            raise refusal("add_generation_prompt", "Baton supports it only as the opposite of continue_final_message")
        for index, message in enumerate(self.messages):
            if message.role not in ("assistant", "function") and "content" not in message.model_fields_set:
                raise refusal(f"messages[{index}].content", "Field required")
        return self._sampled(
            dialect,
            messages=[message.for_template() for message in self.messages],
            is_continued=self.continue_final_message,
            logprobs=self.top_logprobs if self.logprobs else None,
            max_tiles=tiles_for(image.detail for image in self._images().values()),
            **self._tools(),
        )

    def _tools(self) -> dict[str, Any]:
        if self.functions and not self.tools:
            tools, asked = [function.to_tool() for function in self.functions], self.function_call
            forced = None if isinstance(asked, str) else asked.name
            fields = tool_fields(tools, asked if isinstance(asked, str) else "required", parallel=False, forced=forced)
            return fields | {"rendering": {"functions": True}}
        tools, choice = [tool.function.to_tool() for tool in self.tools], self.tool_choice
        if isinstance(choice, NamedTool):
            fields = tool_fields(tools, "required", parallel=False, forced=choice.function.name)
        elif isinstance(choice, AllowedTools):
            allowed = {tool.function.name for tool in choice.allowed_tools.tools}
            fields = tool_fields(tools, choice.allowed_tools.mode, parallel=self.parallel_tool_calls, allowed=allowed)
        else:
            fields = tool_fields(tools, choice, parallel=self.parallel_tool_calls)
        custom = [tool.function.name for tool in self.tools if isinstance(tool, FreeFormTool)]
        return fields | ({"rendering": {"custom": custom}} if custom else {})

    async def complete(self, job: Job, context: Context) -> Job:
        if isinstance(job, PromptJob) and job.messages and (files := await context.share.run(self._files)):
            job = await with_documents(job, self, files, context)
        return await super().complete(job, context)

    def _files(self) -> list[Attached]:
        files = [
            (number, f"messages[{number}].content[{index}].file", part.file)
            for number, message in enumerate(self.messages)
            for index, part in enumerate(message.content)
            if isinstance(part, FilePart)
        ]
        newest = newest_user_turn([message.role for message in self.messages]) if files else None
        return [Attached(field, file, number == newest) for number, field, file in files]

    def image_urls(self) -> list[tuple[str, str]]:
        return [(field, image.url) for field, image in self._images().items()]

    def _images(self) -> dict[str, ImageUrl]:
        return {
            f"messages[{number}].content[{index}].image_url": part.image_url
            for number, message in enumerate(self.messages)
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
    content: str | None
    reasoning_content: str
    tool_calls: list[dict[str, Any]]
    function_call: dict[str, str]


class ChatChoice(TypedDict):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: str | None


class ChatChunkChoice(TypedDict):
    index: int
    delta: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: str | None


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
        # For each choice that is in the middle of a custom tool's call, that call's index and its reader.
        self._inputs: dict[int, tuple[int, InputReader]] = {}

    def whole_choice(self, delta: Delta) -> ChatChoice:
        message: AssistantMessage = {"role": "assistant", "content": delta.text or (None if delta.calls else "")}
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        message.update(self._calls(self._call_pieces(delta)))
        for call in message.get("tool_calls", ()):
            del call["index"]
        return {
            "index": delta.index,
            "message": message,
            "logprobs": _logprobs(delta),
            "finish_reason": self._reason(delta),
        }

    def streamed_choices(self, delta: Delta) -> list[ChatChunkChoice]:
        choices = []
        if delta.index not in self._started:
            self._started.add(delta.index)
            choices.append(_piece(delta.index, {"role": "assistant", "content": ""}))
        if delta.reasoning:
            choices.append(_piece(delta.index, {"reasoning_content": delta.reasoning}))
        if delta.text or delta.scores:
            choices.append(_piece(delta.index, {"content": delta.text}, _logprobs(delta)))
        if delta.calls or self._inputs:
            choices += [_piece(delta.index, self._calls([call])) for call in self._call_pieces(delta)]
        if delta.finish_reason:
            choices.append(_piece(delta.index, {}, reason=self._reason(delta)))
        return choices

    def _call_pieces(self, delta: Delta) -> list[dict[str, Any]]:
        """One for each call that the delta adds to."""
        choice, parts, calls = delta.index, join_calls(delta.calls), []
        if choice in self._inputs and (parts[0].name if parts else delta.finish_reason):
            parts.insert(0, CallPart(self._inputs[choice][0]))  # Its reader may be holding text back.
        for part in parts:
            if part.name in self.job.rendering.get("custom", ()):
                self._inputs[choice] = (part.index, InputReader())
            kind, body = "function", {"arguments": part.arguments}
            if choice in self._inputs:
                kind, body = "custom", {"input": self._inputs[choice][1].feed(part.arguments)}
                if delta.finish_reason or part is not parts[-1]:
                    body["input"] += self._inputs.pop(choice)[1].finish()
            start = {"id": self.call_id(choice, part.index), "type": kind} if part.name else {}
            calls.append({"index": part.index, **start, kind: ({"name": part.name} if part.name else {}) | body})
        return calls

    def _calls(self, calls: list[dict[str, Any]]) -> AssistantMessage:
        if not calls:
            return {}
        return {"function_call": calls[0]["function"]} if self.job.rendering.get("functions") else {"tool_calls": calls}

    def _reason(self, delta: Delta) -> str | None:
        is_older_form = delta.finish_reason == "tool_calls" and self.job.rendering.get("functions")
        return "function_call" if is_older_form else delta.finish_reason


def _piece(
    index: int, message: AssistantMessage, logprobs: ChatLogprobs | None = None, reason: str | None = None
) -> ChatChunkChoice:
    return {"index": index, "delta": message, "logprobs": logprobs, "finish_reason": reason}


def _logprobs(delta: Delta) -> ChatLogprobs | None:
    if not delta.scores:
        return None
    return {"content": each(token_logprob, delta.scores)}


def token_logprob(score: TokenScore) -> TokenLogprob:
    return {**_entry(score.token), "top_logprobs": list(map(_entry, score.top))}


def _entry(candidate: Candidate) -> TopLogprob:
    return {"token": token_name(candidate), "logprob": candidate.logprob, "bytes": list(candidate.piece)}


DIALECTS = (
    Dialect(
        "chat",
        "/v1/chat/completions",
        ChatRequest,
        ChatReply,
        ChatCompletion,
        ChatCompletionChunk,
        ("/chat/completions",),
    ),
)
