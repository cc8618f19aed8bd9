"""Anthropic's `/v1/messages`: messages and their blocks, and the turns that they make."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic_core import from_json

from api.dialects.base import Schema, ToolName, as_content, as_json, call_message, text_as_part
from api.dialects.documents import Document, Unsupported
from api.dialects.openai.chat_input import CalledFunction, ToolCall
from shared.jobs import Tool

Turn = dict[str, Any]


class Text(Schema):
    type: Literal["text"]
    text: str
    """The text."""


class ImageSource(Schema):
    type: Literal["base64", "url", "file"]
    """`base64` has the picture in `data`, and `url` in `url`. A `file` is not supported."""
    data: str = ""
    """The picture, in base64. Its format is read from its bytes."""
    url: str = ""
    """An http(s) URL on a host that `--image-hosts` allows."""


class Image(Schema):
    type: Literal["image"]
    source: ImageSource
    """The picture. The model must have vision."""

    @property
    def url(self) -> str:
        return "file:" if self.source.type == "file" else self.source.url or self.source.data


class PlainText(Schema):
    type: Literal["text"]
    data: str
    """The document's text."""


class ContentSource(Schema):
    type: Literal["content"]
    content: Annotated[
        list[Annotated[Text | Image, Field(discriminator="type")]], Field(fail_fast=True), text_as_part("text")
    ]
    """The document, as text or as blocks of text and pictures."""


class FileSource(Document):
    type: Literal["base64", "url", "file"]
    """Only `base64` can be read. A file's URL or id is not supported."""
    data: str | None = None
    """A PDF or a text file, in base64."""

    @property
    def encoded(self) -> str | None:
        return self.data


class DocumentBlock(Schema):
    type: Literal["document"]
    source: PlainText | ContentSource | FileSource = Field(discriminator="type")
    """The document. The model is shown its text."""
    title: str = ""
    """It is shown to the model before the document."""
    context: str = ""
    """It is shown to the model after the title."""


class SearchResult(Schema):
    type: Literal["search_result"]
    title: str
    """The result's title."""
    source: str
    """Where it was found. The model is shown this, and nothing is fetched."""
    content: list[Text] = Field(fail_fast=True)
    """The result's text."""

    @property
    def text(self) -> str:
        return "\n".join([self.title, self.source, *(part.text for part in self.content)])


class ToolReference(Schema):
    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")
    """A deferred tool, which the model may call from now on."""


class BrowserState(Schema):
    type: Literal["browser_state"]
    tabs: Any = []
    """The browser's open tabs. The model is shown them as JSON."""

    @property
    def text(self) -> str:
        return as_json(self.tabs)


class Compaction(Schema):
    type: Literal["compaction"]
    text: str = Field("", alias="content")
    """A summary of the conversation before it. The model reads it as text."""


class ContainerUpload(Unsupported):
    """Not supported. In the user's last message it gets a 400, and elsewhere a note stands in for it."""

    type: Literal["container_upload"]


Shown = Text | Image | DocumentBlock | SearchResult | ToolReference | BrowserState | Compaction | ContainerUpload


class ToolUse(Schema):
    type: Literal["tool_use", "server_tool_use", "mcp_tool_use"]
    id: str
    """The id that its result refers to."""
    name: str
    """The tool that was called."""
    input: Any = {}
    """Its arguments."""


class ToolResult(Schema):
    type: Literal["tool_result", "mcp_tool_result"]
    tool_use_id: str
    """The call that this answers."""
    content: Annotated[
        list[Annotated[Shown, Field(discriminator="type")]], Field(fail_fast=True), text_as_part("text")
    ] = []
    """What the tool gave: text, or a list of blocks."""
    is_error: bool = False
    """If true, the model is shown `Error:` before the content."""
    status: Literal["running", "completed", "failed"] = "completed"
    """`failed` is the same as `is_error`. The others have no effect."""

    @property
    def parts(self) -> list[str | None]:
        opening = ["Error:"] if self.is_error or self.status == "failed" else []
        return [*opening, *(part for block in self.content for part in _parts(block))]


class ServerToolResult(Schema):
    """From one of Anthropic's own tools, as a conversation has that began there."""

    type: Literal[
        "web_search_tool_result",
        "web_fetch_tool_result",
        "code_execution_tool_result",
        "bash_code_execution_tool_result",
        "text_editor_code_execution_tool_result",
        "tool_search_tool_result",
        "advisor_tool_result",
    ]
    tool_use_id: str
    """The call that this answers."""
    content: Any = ""
    """The model is shown it as JSON, without what is encrypted or in base64."""

    @property
    def parts(self) -> list[str | None]:
        return [as_json(_legible(self.content))]


class Thinking(Schema):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    """What the model thought in this turn. No signature is checked."""


class CustomTool(Schema):
    type: Literal["custom"] = "custom"
    """Anthropic's own server tools cannot be offered."""
    name: ToolName
    """The name that the model calls it by."""
    description: str = ""
    """What it does, and when to use it. The model reads this."""
    input_schema: dict[str, Any]
    """A JSON Schema of its arguments."""
    input_examples: list[dict[str, Any]] = []
    """Sample arguments, which are added to the description."""
    strict: bool = False
    """Hold its arguments to the schema even when the call is not forced."""
    defer_loading: bool = False
    """The model is shown it only once a block has referred to it."""

    def to_tool(self) -> Tool:
        examples = [f"Example input: {as_json(example)}" for example in self.input_examples]
        return Tool(self.name, "\n".join(filter(None, [self.description, *examples])), self.input_schema, self.strict)


class ChangedTool(Schema):
    type: Literal["tool_reference", "tool_definition"]
    name: str = ""
    """The name of one of the request's tools."""
    definition: CustomTool | None = None
    """A tool that the request's `tools` do not have."""


class ToolChange(Schema):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool
    """The tool that the model gains or loses."""


class Bookkeeping(Schema):
    """What Anthropic's server noted for itself. It says nothing to a model."""

    type: Literal["mcp_tool_listing", "fallback"]


Result = ToolResult | ServerToolResult
Block = Shown | ToolUse | Result | Thinking | ToolChange | Bookkeeping


class Effort(Schema):
    effort: str | None = None
    """How much to think. The last message that has one overrides the request's."""


class Message(Schema):
    role: Literal["user", "assistant", "system"]
    """Who wrote it."""
    content: Annotated[
        list[Annotated[Block, Field(discriminator="type")]],
        Field(max_length=1024, fail_fast=True),
        text_as_part("text"),
    ] = []
    """Text, or a list of blocks."""
    clear_at: Literal["next_user_message", "never"] = "never"
    """With `next_user_message`, it is left out once a user's message follows it."""
    output_config: Effort = Effort()
    """Changes the reasoning effort."""
    # Chat's fields, which mean here what they mean there.
    name: str | None = None
    """It has no effect."""
    reasoning_content: str = ""
    """The same as a `thinking` block."""
    tool_calls: list[ToolCall] = Field([], max_length=1024)
    """The same as `tool_use` blocks."""
    function_call: CalledFunction | None = None
    """The older form of `tool_calls`."""
    tool_call_id: str | None = None
    """Makes the content a result of this call."""

    @property
    def blocks(self) -> list[Block]:
        if self.tool_call_id is not None:
            shown = [block for block in self.content if isinstance(block, Shown)]
            result = ToolResult.model_construct(type="tool_result", tool_use_id=self.tool_call_id, content=shown)
            return [result, *(block for block in self.content if not isinstance(block, Shown))]
        thoughts = [Thinking(type="thinking", thinking=self.reasoning_content)] if self.reasoning_content else []
        calls = [(call.id, call.function) for call in self.tool_calls]
        calls += [("", self.function_call)] if self.function_call else []
        return [*thoughts, *self.content, *(_as_use(*call) for call in calls)]


def _as_use(call_id: str, called: CalledFunction) -> ToolUse:
    try:
        given = from_json(called.arguments, allow_partial="trailing-strings")
    except ValueError:
        given = called.arguments
    return ToolUse(type="tool_use", id=call_id, name=called.name, input=given)


def walk(blocks: list[Any], field: str) -> Iterator[tuple[str, Any]]:
    """Each block and all that is inside it, with its field."""
    for index, block in enumerate(blocks):
        yield (own := f"{field}[{index}]"), block
        if isinstance(block, ToolResult):
            yield from walk(block.content, f"{own}.content")
        elif isinstance(block, DocumentBlock):
            yield f"{own}.source", block.source
            if isinstance(block.source, ContentSource):
                yield from walk(block.source.content, f"{own}.source.content")


def in_order(role: str, blocks: list[Block]) -> list[Block]:
    """As the model reads them. Results answer the turn before, unless a server tool gave them within this one."""
    return blocks if role == "assistant" else sorted(blocks, key=lambda block: not isinstance(block, Result))


def turns_of(role: str, blocks: list[Block]) -> list[Turn]:
    """A job has each tool's result as a message of its own."""
    turns: list[Turn] = []
    said: list[Block] = []
    for block in blocks:
        if isinstance(block, Result):
            turns += [_turn(role, said)] if said else []
            turns.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": as_content(block.parts)})
            said = []
        elif not isinstance(block, ToolChange | Bookkeeping):
            said.append(block)
    return [*turns, _turn(role, said)] if said or not (turns or role == "system") else turns


def _turn(role: str, blocks: list[Block]) -> Turn:
    shown = [part for block in blocks if isinstance(block, Shown) for part in _parts(block)]
    uses = [(use.id, use.name, json.dumps(use.input, ensure_ascii=False)) for use in blocks if isinstance(use, ToolUse)]
    thinking = "".join(block.thinking for block in blocks if isinstance(block, Thinking))
    turn = {"role": role, "content": as_content(shown)} | call_message(uses)
    return turn | ({"reasoning_content": thinking} if thinking else {})


def _parts(block: Shown) -> list[str | None]:
    if not isinstance(block, DocumentBlock):
        return [None if isinstance(block, Image) else block.text]
    heading, source = [text for text in (block.title, block.context) if text], block.source
    if isinstance(source, ContentSource):
        parts: list[str | None] = [*heading, *(part for inner in source.content for part in _parts(inner))]
        # Beside an image, a template puts nothing between two texts.
        runs = groupby(parts, key=lambda part: part is None)
        return [part for is_image, run in runs for part in (run if is_image else ["\n".join(map(str, run))])]
    return ["\n".join(filter(None, [*heading, source.data if isinstance(source, PlainText) else source.text]))]


def _legible(value: Any) -> Any:
    """Without what is encrypted or in base64."""
    if isinstance(value, list):
        return list(map(_legible, value))
    if not isinstance(value, dict):
        return value
    hidden = ("encrypted_", "data") if value.get("type") == "base64" else ("encrypted_",)
    return {name: _legible(inner) for name, inner in value.items() if not name.startswith(hidden)}
