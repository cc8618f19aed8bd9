"""Anthropic's `/v1/messages` and its `count_tokens`: the requests."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator

from api.dialects.anthropic.messages_reply import (
    CountReply,
    MessageEvent,
    MessageObject,
    MessageReply,
    TokenCount,
    refuse,
)
from api.dialects.base import (
    MAX_TOOLS,
    Count,
    Dialect,
    Schema,
    ToolName,
    as_content,
    call_message,
    text_as_part,
    tool_fields,
)
from api.dialects.sampling import SamplingRequest
from shared.jobs import GenerateJob, Job, TokenizeJob, Tool

# Claude Code opens its system prompt with this line, which changes with each request and means nothing to a model.
_BILLING = "x-anthropic-billing-header:"


class Text(Schema):
    type: Literal["text"]
    text: str


class ImageSource(Schema):
    type: Literal["base64", "url"]
    data: str = ""
    url: str = ""


class Image(Schema):
    type: Literal["image"]
    source: ImageSource


class PlainText(Schema):
    type: Literal["text"]
    data: str


class Document(Schema):
    type: Literal["document"]
    source: PlainText
    title: str = ""
    context: str = ""

    @property
    def text(self) -> str:
        return "\n".join(filter(None, (self.title, self.context, self.source.data)))


class SearchResult(Schema):
    type: Literal["search_result"]
    title: str
    source: str
    content: list[Text] = Field(fail_fast=True)

    @property
    def text(self) -> str:
        return "\n".join([self.title, self.source, *(part.text for part in self.content)])


class ToolReference(Schema):
    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


Shown = Text | Image | Document | SearchResult | ToolReference


class ToolUse(Schema):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Any = {}


class ToolResult(Schema):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        list[Annotated[Shown, Field(discriminator="type")]], Field(fail_fast=True), text_as_part("text")
    ] = []
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


class Thinking(Schema):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class Message(Schema):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Annotated[Shown | ToolUse | ToolResult | Thinking, Field(discriminator="type")]],
        Field(max_length=1024, fail_fast=True),
        text_as_part("text"),
    ]

    @property
    def results(self) -> list[ToolResult]:
        return [block for block in self.content if isinstance(block, ToolResult)]

    def turns(self) -> Iterator[dict[str, Any]]:
        """A job has each tool's result as a message of its own."""
        for result in self.results:
            parts = ["Error:"] * (result.is_error or result.status == "failed") + list(map(_part, result.content))
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": as_content(parts)}
        shown = [_part(block) for block in self.content if isinstance(block, Shown)]
        uses = [block for block in self.content if isinstance(block, ToolUse)]
        calls = call_message([(use.id, use.name, json.dumps(use.input, ensure_ascii=False)) for use in uses])
        thinking = "".join(block.thinking for block in self.content if isinstance(block, Thinking))
        if shown or calls or not self.results:
            turn = {"role": self.role, "content": as_content(shown)} | calls
            yield turn | ({"reasoning_content": thinking} if thinking else {})


class CustomTool(Schema):
    type: Literal["custom"] = Field("custom", description="Anthropic's own server tools cannot be offered.")
    name: ToolName
    description: str = ""
    input_schema: dict[str, Any]
    strict: bool = False


class ToolChoice(Schema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class CountRequest(SamplingRequest):
    messages: list[Message] = Field(min_length=1, max_length=8192, fail_fast=True)
    system: Annotated[list[Text], Field(fail_fast=True), text_as_part("text")] = []
    tools: list[CustomTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice()
    max_tokens: Count | None = Field(None, ge=0)
    n: Literal[1] = 1
    stream: Annotated[bool, BeforeValidator(lambda _: False)] = False

    not_honoured = SamplingRequest.not_honoured | {"thread": ()}

    @field_validator("messages")
    @classmethod
    def _join_runs(cls, messages: list[Message]) -> list[Message]:
        """Messages of one role in a row are one turn."""
        return [
            Message.model_construct(role=role, content=[block for message in run for block in message.content])
            for role, run in groupby(messages, key=lambda message: message.role)
        ]

    def to_job(self, dialect: str) -> Job:
        return self._generation(dialect).recast(TokenizeJob, constraint=None)

    def _generation(self, dialect: str) -> GenerateJob:
        texts = [text for block in self.system if (text := _without_billing(block.text))]
        messages = [{"role": "system", "content": "\n\n".join(texts)}] if texts else []
        messages += [turn for message in self.messages for turn in message.turns()]
        # A last message that is the assistant's is the start of the reply.
        is_continued = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        if is_continued and not messages[-1]["content"] and len(messages) > 1:
            messages, is_continued = messages[:-1], False
        choice = self.tool_choice
        return self._sampled(
            dialect,
            messages=messages,
            is_continued=is_continued,
            **tool_fields(
                [Tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools],
                choice.type if choice.type == "auto" or choice.type == "none" else "required",
                forced=choice.name if choice.type == "tool" else None,
                parallel=not choice.disable_parallel_tool_use,
            ),
        )

    def image_urls(self) -> list[tuple[str, str]]:
        return [
            (f"messages[{number}].content", block.source.url or block.source.data)
            for number, message in enumerate(self.messages)
            for block in [*(part for result in message.results for part in result.content), *message.content]
            if isinstance(block, Image)
        ]


class MessageRequest(CountRequest):
    stream: bool = False
    max_tokens: Count = Field(ge=0, description="0 only fills the prefix cache.")

    def to_job(self, dialect: str) -> Job:
        return self._generation(dialect)


def _part(block: Shown) -> str | None:
    return None if isinstance(block, Image) else block.text


def _without_billing(text: str) -> str:
    return text.partition("\n")[2].lstrip("\n") if text.startswith(_BILLING) else text


DIALECTS = (
    Dialect("messages", "/v1/messages", MessageRequest, MessageReply, MessageObject, MessageEvent, refuse=refuse),
    Dialect("count_tokens", "/v1/messages/count_tokens", CountRequest, CountReply, TokenCount, refuse=refuse),
)
