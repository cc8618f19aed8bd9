"""OpenAI's `/v1/chat/completions`: the reply."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from api.dialects.openai.common import Envelope, OpenAIReply, OpenAIRequest, Usage, token_name
from shared.chunks import CallPart, Candidate, Delta, join_calls
from shared.jobs import Job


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

    def whole_choice(self, delta: Delta) -> ChatChoice:
        message: AssistantMessage = {"role": "assistant", "content": delta.text or (None if delta.calls else "")}
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        message.update(self._calls(delta.index, join_calls(delta.calls)))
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
        if delta.calls:
            choices += [_piece(delta.index, self._calls(delta.index, [part])) for part in join_calls(delta.calls)]
        if delta.finish_reason:
            choices.append(_piece(delta.index, {}, reason=self._reason(delta)))
        return choices

    def _calls(self, choice: int, parts: list[CallPart]) -> AssistantMessage:
        calls: list[dict[str, Any]] = []
        for part in parts:
            start = {"id": self.call_id(choice, part.index), "type": "function"} if part.name else {}
            function = ({"name": part.name} if part.name else {}) | {"arguments": part.arguments}
            calls.append({"index": part.index, **start, "function": function})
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
    return {"content": [{**_entry(one.token), "top_logprobs": list(map(_entry, one.top))} for one in delta.scores]}


def _entry(candidate: Candidate) -> TopLogprob:
    return {"token": token_name(candidate), "logprob": candidate.logprob, "bytes": list(candidate.piece)}
