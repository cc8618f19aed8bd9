"""Anthropic's `/v1/messages` and its `count_tokens`: the requests."""

from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from api.dialects.anthropic.messages_content import (
    Block,
    CustomTool,
    Image,
    Message,
    Result,
    Text,
    ToolChange,
    ToolReference,
    ToolUse,
    Turn,
    in_order,
    turns_of,
    walk,
)
from api.dialects.anthropic.messages_reply import (
    CountReply,
    MessageError,
    MessageEvent,
    MessageObject,
    MessageReply,
    TokenCount,
    refuse,
)
from api.dialects.base import (
    MAX_TOOLS,
    Context,
    Count,
    Dialect,
    Schema,
    reasoning_options,
    refusal,
    text_as_part,
    tool_fields,
)
from api.dialects.constraints import OutputConfig
from api.dialects.documents import Attached, Document, with_documents
from api.dialects.sampling import SamplingRequest
from shared.jobs import GenerateJob, Job, TokenizeJob, Tool, newest_user_turn

# Claude Code opens its system prompt with this line, which changes with each request and means nothing to a model.
_BILLING = "x-anthropic-billing-header:"


class ToolChoice(Schema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    """`auto` lets the model decide, `any` forces a call, `tool` forces the one in `name`, and `none` hides the
    tools."""
    name: str = ""
    """The tool to force."""
    disable_parallel_tool_use: bool = False
    """Allow at most one call in a reply."""


class ThinkingTurns(Schema):
    type: Literal["thinking_turns", "all"]
    value: int | None = Field(None, ge=1)
    """How many of the assistant's last turns keep their reasoning. Unset: all."""


class ClearThinking(Schema):
    type: Literal["clear_thinking_20251015"]
    """This edit leaves out earlier reasoning. Anthropic's other edits get a 400."""
    keep: Annotated[
        ThinkingTurns,
        BeforeValidator(lambda given: {"type": given} if given == "all" else given, ThinkingTurns | Literal["all"]),
    ] = ThinkingTurns(type="thinking_turns", value=1)
    """How much reasoning to keep."""


class ContextManagement(Schema):
    edits: list[ClearThinking] = Field([], max_length=8)
    """What to leave out of the conversation before the model reads it."""


class MessageOutputConfig(OutputConfig):
    task_budget: None = None
    """Not supported: any value but null gets a 400."""


class CountRequest(SamplingRequest):
    """Count a message's tokens. It takes the fields of `/v1/messages`, but those for sampling have no effect."""

    messages: list[Message] = Field(min_length=1, max_length=8192, fail_fast=True)
    """The conversation so far. Messages of one role in a row are one turn, and the reply goes on from a last one that
    is the assistant's."""
    system: Annotated[list[Text], Field(fail_fast=True), text_as_part("text")] = []
    """The system prompt: text, or a list of text blocks."""
    tools: list[CustomTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    """The tools that the model may call. The client runs them."""
    tool_choice: ToolChoice = ToolChoice()
    """Whether the model must call a tool, and which."""
    parallel_tool_calls: bool = True
    """False allows at most one call in a reply."""
    context_management: ContextManagement = ContextManagement()
    """Edits that shorten the conversation."""
    output_config: MessageOutputConfig = MessageOutputConfig()
    """The reply's format, and the reasoning effort."""
    max_tokens: Count | None = Field(None, ge=0)
    """It has no effect on the count."""
    n: Literal[1] = 1
    """A message has only one reply."""
    stream: Annotated[bool, BeforeValidator(lambda _: False)] = False
    """It has no effect: a count is never streamed."""

    not_honoured = SamplingRequest.not_honoured | dict.fromkeys(["thread", "compaction"], ())

    def to_job(self, dialect: str) -> Job:
        return self._generation(dialect).recast(TokenizeJob, constraint=None)

    async def complete(self, job: Job, context: Context) -> Job:
        if files := await context.share.run(self._files):
            job = await with_documents(job, self, files, context)
        return await super().complete(job, context)

    def image_urls(self) -> list[tuple[str, str]]:
        if not (fields := {id(block): field for _, field, block in self._blocks() if isinstance(block, Image)}):
            return []
        # The model reads blocks in another order than the request has them in.
        return [
            (fields[id(block)], block.url)
            for _, blocks in self._runs()
            for _, block in walk(blocks, "")
            if isinstance(block, Image)
        ]

    def template_options(self) -> dict[str, Any]:
        """A system message may change the effort from there on."""
        efforts = [message.output_config.effort for message in self.messages if message.output_config.effort]
        return (
            super().template_options() | (reasoning_options(efforts[-1]) if efforts else {}) | self.chat_template_kwargs
        )

    def _generation(self, dialect: str) -> GenerateJob:
        for index, message in enumerate(self.messages):
            if message.role != "system" and not ("content" in message.model_fields_set or message.blocks):
                raise refusal(f"messages[{index}].content", "Field required")
        texts = [text for block in self.system if (text := _without_billing(block.text))]
        messages = [{"role": "system", "content": "\n\n".join(texts)}] if texts else []
        messages += [turn for role, blocks in self._runs() for turn in turns_of(role, blocks)]
        if not messages:
            raise refusal("messages", "They hold nothing to answer")
        for edit in self.context_management.edits:
            _clear_thinking(messages, edit.keep.value)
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
                self._shown_tools(),
                choice.type if choice.type == "auto" or choice.type == "none" else "required",
                forced=choice.name if choice.type == "tool" else None,
                parallel=self.parallel_tool_calls and not choice.disable_parallel_tool_use,
            ),
        )

    def _runs(self) -> list[tuple[str, list[Block]]]:
        """Messages of one role in a row are one turn."""
        last_user = max((index for index, one in enumerate(self.messages) if one.role == "user"), default=0)
        shown = [one for index, one in enumerate(self.messages) if one.clear_at == "never" or index >= last_user]
        return [
            (role, in_order(role, [block for message in run for block in message.blocks]))
            for role, run in groupby(shown, key=lambda message: message.role)
        ]

    def _blocks(self) -> Iterator[tuple[int, str, Any]]:
        """Each block as it was sent, after its message's number and its field."""
        for number, message in enumerate(self.messages):
            for field, block in walk(message.content, f"messages[{number}].content"):
                yield number, field, block

    def _files(self) -> list[Attached]:
        newest = newest_user_turn([message.role for message in self.messages], is_continued=True)
        # Claude Code puts a PDF that its tool has read beside the result, and not inside it.
        if newest is not None and any(isinstance(block, Result) for block in self.messages[newest].blocks):
            newest = None
        return [
            Attached(field, block, number == newest)
            for number, field, block in self._blocks()
            if isinstance(block, Document)
        ]

    def _shown_tools(self) -> list[Tool]:
        """Those that are not deferred, and then those that the conversation has brought in."""
        known = {tool.name: tool for tool in self.tools}
        added: dict[str, CustomTool | None] = {}
        for _, block in walk([block for message in self.messages for block in message.blocks], ""):
            if isinstance(block, ToolChange):
                name = block.tool.definition.name if block.tool.definition else block.tool.name
                known |= {name: block.tool.definition} if block.tool.definition else {}
                added[name] = known.get(name) if block.type == "tool_addition" else None
            elif isinstance(block, ToolReference | ToolUse):
                name = block.text if isinstance(block, ToolReference) else block.name
                added.setdefault(name, known.get(name))
        eager = [tool for tool in self.tools if not tool.defer_loading or tool.name == self.tool_choice.name]
        names = {tool.name for tool in eager}
        tools = [added.get(tool.name, tool) for tool in eager] + [added[name] for name in added if name not in names]
        if len(shown := [tool.to_tool() for tool in tools if tool]) > MAX_TOOLS:
            raise refusal("tools", f"There may be {MAX_TOOLS} in all, and the request has {len(shown)}")
        return shown


class MessageRequest(CountRequest):
    """Create a message. This is Anthropic's Messages API. Its errors have Anthropic's shape."""

    stream: bool = False
    """Send the reply as server-sent events, as it is made."""
    max_tokens: Count = Field(ge=0)
    """The most tokens to generate, reasoning included. 0 only fills the prefix cache."""

    def to_job(self, dialect: str) -> Job:
        return self._generation(dialect)


def _clear_thinking(messages: list[Turn], num_kept: int | None) -> None:
    """All that the assistant does between two messages of the user's counts as one turn."""
    turns = (list(run) for _, run in groupby(messages, key=lambda message: message["role"] == "user"))
    thoughtful = [turn for turn in turns if any("reasoning_content" in message for message in turn)]
    for turn in thoughtful[:-num_kept] if num_kept else ():
        for message in turn:
            message.pop("reasoning_content", None)


def _without_billing(text: str) -> str:
    return text.partition("\n")[2].lstrip("\n") if text.startswith(_BILLING) else text


_SHARED: dict[str, Any] = {"refuse": refuse, "error_schema": MessageError, "tag": "Messages"}
DIALECTS = (
    Dialect("messages", "/v1/messages", MessageRequest, MessageReply, MessageObject, MessageEvent, **_SHARED),
    Dialect("count_tokens", "/v1/messages/count_tokens", CountRequest, CountReply, TokenCount, **_SHARED),
)
