"""OpenAI's `/v1/chat/completions`. Its completions API builds on the same request and reply."""

from abc import abstractmethod
from typing import Any, ClassVar, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from api.dialects.base import (
    MAX_TOOLS,
    Context,
    Dialect,
    Function,
    Schema,
    StreamedReply,
    as_content,
    call_message,
    data_event,
    one_line,
    refusal,
    tiles_for,
    tool_fields,
)
from api.dialects.constraints import OutputConfig
from api.dialects.custom_tools import InputReader
from api.dialects.documents import Attached, with_documents
from api.dialects.openai.chat_input import (
    AllowedTools,
    AnyTool,
    FilePart,
    FreeFormTool,
    ImagePart,
    ImageUrl,
    Message,
    Named,
    NamedTool,
    ThinkingPart,
)
from api.dialects.sampling import SamplingRequest
from api.http.errors import error_body
from api.http.large_replies import each
from api.results import Result
from shared.chunks import CallPart, Candidate, Chunk, Delta, Tally, TokenScore, join_calls
from shared.errors import Failure
from shared.jobs import Job, PromptJob, newest_user_turn

MAX_CHOICES = 256
MAX_LOGPROBS = 20


class StreamOptions(Schema):
    include_usage: bool = False
    """End the stream with an event that has the token counts and no choices."""


class OpenAIRequest(SamplingRequest):
    stream_options: StreamOptions = StreamOptions()
    """Settings that apply when `stream` is true."""


def for_template(given: Message) -> dict[str, Any]:
    message = given.model_dump(exclude_none=True, include={"name", "reasoning_content", "tool_call_id"})
    calls = [(call.id, call.function) for call in given.tool_calls]
    calls += [("", given.function_call)] if given.function_call else []
    message["role"] = "tool" if given.role == "function" else given.role
    if thoughts := [one.text for part in given.content if isinstance(part, ThinkingPart) for one in part.thinking]:
        message.setdefault("reasoning_content", "\n".join(thoughts))
    parts = [None if isinstance(part, ImagePart) else part.text for part in given.content if part.type != "thinking"]
    message["content"] = as_content([*parts, given.refusal] if given.refusal else parts)
    return message | call_message([(call_id, called.name, called.arguments) for call_id, called in calls])


class ChatRequest(OpenAIRequest):
    """Chat with a model. This is OpenAI's Chat Completions API, with pictures, files, tools and structured output. A
    stream is made of server-sent events, and ends with `[DONE]`."""

    messages: list[Message] = Field(min_length=1, max_length=4096, fail_fast=True)
    """The conversation so far, oldest first."""
    logprobs: bool = False
    """Give the log-probability of each token of the reply, before temperature, bias and penalties."""
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    """Also give this many of the likeliest tokens at each position. It needs `logprobs`."""
    tools: list[AnyTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    """The tools that the model may call. The client runs them, and sends each result as a `tool` message."""
    tool_choice: Literal["auto", "none", "required"] | NamedTool | AllowedTools = "auto"
    """`auto` lets the model decide, `none` hides the tools, and `required` forces a call. An object forces one tool, or
    allows only some."""
    parallel_tool_calls: bool = True
    """False allows at most one call in a reply."""
    functions: list[Function] = Field([], max_length=MAX_TOOLS)
    """The older form of `tools`. It has no effect if those are given."""
    function_call: Literal["auto", "none"] | Named = "auto"
    """The older form of `tool_choice`, for `functions`."""
    text: OutputConfig = OutputConfig()
    """The Responses API's place for the reply's `format`. An `effort` here has no effect."""
    continue_final_message: bool = False
    """Go on from the last message, which is the assistant's, in place of starting a new one."""
    add_generation_prompt: bool | None = None
    """If it is given, it must be the opposite of `continue_final_message`."""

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
            self.text.format.constraint("text.format") if self.text.format else None,
            messages=list(map(for_template, self.messages)),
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
        if not files:
            return []
        roles = [message.role for message in self.messages]
        newest = newest_user_turn(roles, is_continued=self.continue_final_message)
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


class PromptTokensDetails(TypedDict):
    cached_tokens: int
    """The prompt's tokens that came from the prefix cache."""


class Usage(TypedDict):
    prompt_tokens: int
    """The tokens that the model read."""
    completion_tokens: int
    """The tokens that it generated, reasoning included."""
    total_tokens: int
    """The sum of the two."""
    prompt_tokens_details: PromptTokensDetails
    """More about the prompt's tokens."""
    completion_tokens_details: dict[str, int]
    """`reasoning_tokens` counts those that were reasoning."""


class Envelope(TypedDict):
    id: str
    """A prefix, and the job's id."""
    object: str
    """The kind of reply, such as `chat.completion`."""
    created: int
    """When the request arrived, in Unix time."""
    model: str
    """The model that answered."""


class TopLogprob(TypedDict):
    token: str
    """Its text. A token that is only part of a character is spelled out after `bytes:`."""
    logprob: float | None
    """The natural logarithm of its probability."""
    bytes: list[int]
    """Its bytes, in UTF-8."""


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]
    """The likeliest tokens at this position."""


class ChatLogprobs(TypedDict):
    content: list[TokenLogprob]
    """One for each token."""


class AssistantMessage(TypedDict, total=False):
    role: Literal["assistant"]
    """Who wrote it."""
    content: str | None
    """The answer. It is null if the model only called tools."""
    reasoning_content: str
    """What the model thought before it answered."""
    tool_calls: list[dict[str, Any]]
    """Each has an `id`, and a `function` with its `name` and its `arguments` as JSON text."""
    function_call: dict[str, str]
    """The call, if the request gave `functions`."""


class ChatChoice(TypedDict):
    index: int
    """Its place among the choices, from 0."""
    message: AssistantMessage
    """What the model wrote."""
    logprobs: ChatLogprobs | None
    """Null unless the request asked for them."""
    finish_reason: str | None
    """Why it ended: `stop`, `length`, `tool_calls` or `function_call`."""


class ChatChunkChoice(TypedDict):
    index: int
    """The choice that this adds to."""
    delta: AssistantMessage
    """What is new since the last event."""
    logprobs: ChatLogprobs | None
    """Null unless the request asked for them."""
    finish_reason: str | None
    """Null until the choice's last event."""


class ChatCompletion(Envelope):
    choices: list[ChatChoice]
    """The replies, `n` of them."""
    usage: Usage
    """The tokens that the request used."""


class ChatCompletionChunk(Envelope):
    choices: list[ChatChunkChoice]
    """The next piece of one reply."""
    usage: NotRequired[Usage | None]
    """In the last event, if `stream_options.include_usage` is true."""


class OpenAIReply(StreamedReply):
    """The envelope, the usage and the end of a stream, which are the same for a completion."""

    whole_object: ClassVar[str]
    event_object: ClassVar[str]

    def __init__(self, job_id: str, job: Job, request: OpenAIRequest | None) -> None:
        super().__init__(job_id, job, request)
        self._envelope = Envelope(id=self.id, object=self.event_object, created=job.created, model=job.name)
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


class ChatReply(OpenAIReply):
    id_prefix, whole_object, event_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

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
