"""OpenAI's `/v1/responses`: the items of its input, and the messages that they make."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from api.dialects.base import JsonSchema, Schema, as_content, as_json, call_message, text_as_part
from api.dialects.constraints import unwrapped
from api.dialects.custom_tools import as_arguments
from api.dialects.documents import FileFields, Unsupported
from api.dialects.openai import responses_compaction as compaction
from api.dialects.openai.responses_tools import TOOL_SEARCH, Offers, Toolbox
from api.dialects.sampling import Reasoning
from api.http.images import stand_in

MAX_ITEMS = 8192
# How everything starts that OpenAI has encrypted.
_ENCRYPTED = "gAAAAA"

Message = dict[str, Any]


class InputText(Schema):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal"]
    text: str = Field("", validation_alias=AliasChoices("text", "refusal"))
    """The text."""


class InputImage(Schema):
    type: Literal["input_image"]
    image_url: str = "file:"
    """A data URL, or an http(s) one on a host that `--image-hosts` allows. Unset: the picture cannot be read, as a
    `file_id` is not supported."""
    detail: str = "auto"
    """If every image of a request says `low`, none is cut into tiles. Other values have no effect."""


class InputFile(FileFields):
    type: Literal["input_file"]


class InputMedia(Unsupported):
    """Not supported. In the user's last message it gets a 400, and elsewhere a note stands in for it."""

    type: Literal["input_audio", "input_video"]


class Encrypted(Schema):
    """Codex passes on in this what one of its agents wrote to another. Only OpenAI's server encrypts it."""

    type: Literal["encrypted_content"]
    encrypted_content: str
    """The model is shown it as text, unless it really is encrypted."""

    @property
    def text(self) -> str:
        is_encrypted = self.encrypted_content.startswith(_ENCRYPTED)
        return stand_in("A text", "Another server encrypted it") if is_encrypted else self.encrypted_content


Part = InputText | InputImage | InputFile | InputMedia | Encrypted
Content = Annotated[
    list[Annotated[Part, Field(discriminator="type")]],
    Field(max_length=1024, fail_fast=True),
    text_as_part("input_text"),
]


class MessageItem(Schema):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    """Who wrote it. `developer` is read as `system`."""
    content: Content
    """Text, or a list of parts."""


class AgentMessage(Schema):
    """From one of Codex's agents to another."""

    type: Literal["agent_message"]
    content: Content
    """The model reads it as a user's message."""


class CallItem(Schema):
    type: Literal["function_call"]
    call_id: str = ""
    """The id that its output refers to."""
    name: str
    """The function that was called."""
    namespace: str | None = None
    """The namespace that the function is in."""
    arguments: str = ""
    """Its arguments, as JSON text."""


class CustomCallItem(Schema):
    type: Literal["custom_tool_call"]
    call_id: str = ""
    """The id that its output refers to."""
    name: str
    """The tool that was called."""
    namespace: str | None = None
    """The namespace that the tool is in."""
    input: str = ""
    """The text that it was given."""

    @property
    def arguments(self) -> str:
        return as_arguments(self.input)


class OutputItem(Schema):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    """The call that this answers."""
    content: Content = Field(alias="output")
    """What the tool gave: text, or a list of parts."""


class BuiltInCall(Schema):
    """A call of one of OpenAI's own tools, as a conversation has that began there."""

    type: Literal[
        "tool_search_call",
        "local_shell_call",
        "shell_call",
        "apply_patch_call",
        "computer_call",
        "clock_call",
        "web_search_call",
        "file_search_call",
        "code_interpreter_call",
        "image_generation_call",
        "mcp_call",
    ]
    call_id: str = Field("", validation_alias=AliasChoices("call_id", "id"))
    """The id that its output refers to."""
    name: str = ""
    """The name that the model is shown. Unset: the type, without `_call`."""
    given: Any = Field(
        {}, validation_alias=AliasChoices("arguments", "action", "operation", "code", "queries", "revised_prompt")
    )
    """What the tool was given."""
    result: Any = Field("", validation_alias=AliasChoices("output", "outputs", "results", "error", "status"))
    """What it gave. This is read only for a tool that OpenAI's server runs itself."""

    @property
    def is_hosted(self) -> bool:
        """The server ran it, so no item with its output follows."""
        return self.type.startswith(("web_", "file_", "code_", "image_", "mcp_"))

    @property
    def arguments(self) -> str:
        is_json_already = self.type == "mcp_call" and isinstance(self.given, str)
        return as_json(self.given if isinstance(self.given, dict) or is_json_already else {"input": self.given})


class BuiltInOutput(Schema):
    type: Literal[
        "local_shell_call_output",
        "shell_call_output",
        "apply_patch_call_output",
        "computer_call_output",
        "clock_call_output",
    ]
    call_id: str = Field("", validation_alias=AliasChoices("call_id", "id"))
    """The call that this answers."""
    result: Any = Field("", validation_alias=AliasChoices("output", "status"))
    """What the tool gave. A note stands in for a screenshot."""

    @property
    def text(self) -> str:
        if self.type == "computer_call_output":
            return stand_in("A screenshot", "Baton has no computer tool")
        return as_json(self.result)


class AddedTools(Schema):
    type: Literal["additional_tools", "tool_search_output"]
    call_id: str = ""
    """In a `tool_search_output`: the search that this answers."""
    tools: Offers = []
    """More tools that the model may call."""


class ReasoningItem(Schema):
    type: Literal["reasoning"]
    content: Content = []
    """What the model thought in an earlier turn."""


class CompactionItem(Schema):
    type: Literal["compaction", "compaction_summary", "context_compaction"]
    encrypted_content: str = ""
    """A summary, as a compaction gave it. A note stands in for one from another server."""


class CompactionTrigger(Schema):
    """As the last item, it asks for a summary of the conversation in place of an answer."""

    type: Literal["compaction_trigger"]


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    """`text` is free, `json_object` is any JSON object, and `json_schema` must fit `schema`."""
    description: str | None = None
    """It is only repeated in the reply."""

    @model_validator(mode="before")
    @classmethod
    def _take_chats_form(cls, given: Any) -> Any:
        nested = given.get("json_schema") if isinstance(given, dict) else None
        return given | unwrapped(nested) if isinstance(nested, dict) else given


class TextOptions(Schema):
    format: TextFormat = TextFormat()
    """Hold the answer to JSON or to a schema."""
    verbosity: Literal["low", "medium", "high"] = "medium"
    """It is only repeated in the reply."""


class ConfigurationUpdate(Schema):
    type: Literal["configuration_update"]
    reasoning: Reasoning = Reasoning()
    """Its `effort` overrides the request's."""
    text: TextOptions | None = None
    """It overrides the request's `text.format`."""
    tools: None = None
    """Not supported: use the request's own `tools`, or an `additional_tools` item."""


class TimeReminder(Schema):
    type: Literal["current_time_reminder"]
    current_time: str
    """The model is told that this is the time."""


class Bookkeeping(Schema):
    """What another server noted for itself. It says nothing to a model."""

    type: Literal["mcp_list_tools", "mcp_approval_request", "mcp_approval_response", "reasoning_deadline"]


WithContent = MessageItem | AgentMessage | OutputItem | ReasoningItem
Item = Annotated[
    WithContent
    | CallItem
    | CustomCallItem
    | BuiltInCall
    | BuiltInOutput
    | AddedTools
    | CompactionItem
    | CompactionTrigger
    | ConfigurationUpdate
    | TimeReminder
    | Bookkeeping,
    Field(discriminator="type"),
]


def as_items(given: object) -> object:
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list):
        return items
    return [one | {"type": one.get("type") or "message"} if isinstance(one, dict) else one for one in items]


Items = Annotated[
    list[Item],
    Field(max_length=MAX_ITEMS, fail_fast=True),
    BeforeValidator(as_items, json_schema_input_type=str | list[Item]),
]


def role_of(item: Item) -> str:
    """As far as it matters for whether the user has spoken last."""
    if isinstance(item, MessageItem):
        return item.role
    is_setting = isinstance(item, ConfigurationUpdate | TimeReminder | Bookkeeping) or item.type == "additional_tools"
    return "system" if is_setting else "assistant"


def parts_of(items: list[Item]) -> Iterator[tuple[int, str, Part]]:
    """Each with its item's place, and its field."""
    for number, item in enumerate(items):
        if isinstance(item, MessageItem | AgentMessage | OutputItem):
            field = "output" if isinstance(item, OutputItem) else "content"
            for index, part in enumerate(item.content):
                yield number, f"input[{number}].{field}[{index}]", part


def messages_of(items: list[Item], tools: Toolbox) -> list[Message]:
    """One turn of the assistant's may be several items: its reasoning, its text and each of its calls."""
    messages: list[Message] = []

    def own_turn(*, must_be_empty: bool) -> Message:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or (must_be_empty and (last["content"] or "tool_calls" in last)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    def call(call_id: str, name: str, arguments: str) -> None:
        [shaped] = call_message([(call_id, name, arguments)])["tool_calls"]
        own_turn(must_be_empty=False).setdefault("tool_calls", []).append(shaped)

    def result(call_id: str, content: object) -> None:
        messages.append({"role": "tool", "tool_call_id": call_id, "content": content})

    for item in items:
        match item:
            case MessageItem(role="assistant"):
                if item.content and (content := _content(item)):
                    own_turn(must_be_empty=True)["content"] = content
            case ReasoningItem():
                if thought := "\n".join(part.text for part in item.content if isinstance(part, InputText)):
                    turn = own_turn(must_be_empty=True)
                    turn["reasoning_content"] = "\n".join(filter(None, [turn.get("reasoning_content"), thought]))
            case MessageItem():
                messages.append({"role": item.role, "content": _content(item)})
            case AgentMessage():
                messages.append({"role": "user", "content": _content(item)})
            case CallItem() | CustomCallItem():
                call(item.call_id, tools.name_of(item.namespace, item.name), item.arguments)
            case OutputItem():
                result(item.call_id, _content(item))
            case BuiltInCall():
                call(item.call_id, item.name or item.type.removesuffix("_call"), item.arguments)
                if item.is_hosted:
                    result(item.call_id, as_json(item.result))
            case BuiltInOutput():
                result(item.call_id, item.text)
            case AddedTools(type="tool_search_output"):
                found = ", ".join(tools.names_in(item.tools))
                result(item.call_id, f"You can now call: {found}" if found else f"{TOOL_SEARCH} found nothing.")
            case CompactionItem() if item.encrypted_content:
                messages.append({"role": "user", "content": compaction.unpack(item.encrypted_content)})
            case TimeReminder():
                messages.append({"role": "developer", "content": f"The time is {item.current_time}."})
    return messages


def _content(item: MessageItem | AgentMessage | OutputItem) -> str | list[dict[str, str]]:
    return as_content([None if isinstance(part, InputImage) else part.text for part in item.content])
