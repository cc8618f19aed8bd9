"""Ollama's `/api/chat`."""

import json
from collections.abc import Sequence
from typing import Any, Literal, NotRequired

import msgspec
from pydantic import Field, field_validator
from typing_extensions import TypedDict

from api.dialects.base import MAX_TOOLS, Schema, as_content, call_message, tool_fields
from api.dialects.ollama.common import ollama_dialect
from api.dialects.ollama.generation import Line, LineReply, TextRequest
from api.dialects.openai.chat_input import FunctionTool
from shared.chunks import CallPart, Delta, join_calls
from shared.jobs import Job


class OllamaCalledFunction(Schema):
    name: str
    """The function that was called."""
    arguments: dict[str, Any] | str = {}
    """Its arguments, as an object or as JSON text."""

    @property
    def text(self) -> str:
        return self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments, ensure_ascii=False)


class OllamaCall(Schema):
    id: str = ""
    """The id that the result's `tool_call_id` refers to."""
    function: OllamaCalledFunction
    """What was called, and with what."""


class OllamaMessage(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    """Who wrote it."""
    content: str = ""
    """The text."""
    thinking: str = ""
    """What the model thought in this turn."""
    images: list[str] = Field([], fail_fast=True)
    """Pictures, in base64. The model must have vision."""
    tool_calls: list[OllamaCall] = Field([], max_length=1024, fail_fast=True)
    """The calls that the assistant made in this turn."""
    tool_name: str = ""
    """In a `tool` message: the tool that gave it."""
    tool_call_id: str = ""
    """In a `tool` message: the call that it answers. Without it, results answer the calls in order."""

    @field_validator("role", mode="before")
    @classmethod
    def _in_any_case(cls, role: object) -> object:
        return role.lower() if isinstance(role, str) else role

    def for_template(self) -> dict[str, Any]:
        more = {"reasoning_content": self.thinking, "name": self.tool_name, "tool_call_id": self.tool_call_id}
        return {
            "role": self.role,
            "content": as_content([*(None for _ in self.images), *filter(None, [self.content])]),
            **{name: value for name, value in more.items() if value},
            **call_message([(call.id, call.function.name, call.function.text) for call in self.tool_calls]),
        }


class OllamaReplyMessage(TypedDict):
    role: Literal["assistant"]
    """Who wrote it."""
    content: str
    """The answer. In a stream, what is new."""
    thinking: NotRequired[str]
    """What the model thought before it answered."""
    tool_calls: NotRequired[list[dict[str, Any]]]
    """Each has an `id`, and a `function` with its `name` and its `arguments`."""


class OllamaChatLine(Line):
    message: OllamaReplyMessage
    """What the model wrote."""


class ChatReply(LineReply):
    @staticmethod
    def output(delta: Delta, ids: Sequence[str]) -> dict[str, Any]:
        message: OllamaReplyMessage = {"role": "assistant", "content": delta.text}
        if delta.reasoning:
            message["thinking"] = delta.reasoning
        for call, call_id in zip(join_calls(delta.calls), ids, strict=True):
            if (arguments := _arguments_of(call, may_be_cut=delta.finish_reason == "length")) is None:
                # The shape has no place for half a call, and a client must not run one.
                message["content"] += f"{call.name}({call.arguments}"
            else:
                calls = message.setdefault("tool_calls", [])
                function = {"index": len(calls), "name": call.name, "arguments": arguments}
                calls.append({"id": call_id, "function": function})
        return {"message": message}


def _arguments_of(call: CallPart, *, may_be_cut: bool) -> dict[str, Any] | None:
    try:
        return msgspec.json.decode(call.arguments or ("" if may_be_cut else "{}"), type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return None


class OllamaChatRequest(TextRequest):
    """Chat with a model. The reply is a stream of JSON lines, unless `stream` is false."""

    messages: list[OllamaMessage] = Field([], max_length=4096, fail_fast=True)
    """The conversation so far. With none, the request only loads the model, or unloads it if `keep_alive` is 0."""
    tools: list[FunctionTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    """The tools that the model may call. The client runs them."""

    reply, route = ChatReply, "chat"

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def to_work(self, dialect: str) -> Job:
        *earlier, last = self.messages
        # The reply goes on from an assistant's message at the end. An empty one only holds the reply's place.
        is_open = last.role == "assistant" and not (last.tool_calls or last.images)
        messages = earlier if is_open and earlier and not last.content else self.messages
        return self._text_job(
            dialect,
            messages=[message.for_template() for message in messages],
            is_continued=is_open and bool(last.content),
            **tool_fields([tool.function.to_tool() for tool in self.tools], "auto", parallel=True),
        )

    def image_urls(self) -> list[tuple[str, str]]:
        return [
            (f"messages[{number}].images[{index}]", image)
            for number, message in enumerate(self.messages)
            for index, image in enumerate(message.images)
        ]


DIALECTS = (ollama_dialect("ollama_chat", "/api/chat", OllamaChatRequest, ChatReply, OllamaChatLine, OllamaChatLine),)
