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


class InputImage(Schema):
    type: Literal["input_image"]
    image_url: str = Field("file:", description="Baton takes no file_id.")
    detail: str = "auto"


class InputFile(FileFields):
    type: Literal["input_file"]


class InputMedia(Unsupported):
    type: Literal["input_audio", "input_video"]


class Encrypted(Schema):
    """Codex passes on in this what one of its agents wrote to another. Only OpenAI's server encrypts it."""

    type: Literal["encrypted_content"]
    encrypted_content: str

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
    content: Content


class AgentMessage(Schema):
    """From one of Codex's agents to another."""

    type: Literal["agent_message"]
    content: Content


class CallItem(Schema):
    type: Literal["function_call"]
    call_id: str = ""
    name: str
    namespace: str | None = None
    arguments: str = ""


class CustomCallItem(Schema):
    type: Literal["custom_tool_call"]
    call_id: str = ""
    name: str
    namespace: str | None = None
    input: str = ""

    @property
    def arguments(self) -> str:
        return as_arguments(self.input)


class OutputItem(Schema):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    content: Content = Field(alias="output")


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
    name: str = ""
    given: Any = Field(
        {}, validation_alias=AliasChoices("arguments", "action", "operation", "code", "queries", "revised_prompt")
    )
    result: Any = Field("", validation_alias=AliasChoices("output", "outputs", "results", "error", "status"))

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
    result: Any = Field("", validation_alias=AliasChoices("output", "status"))

    @property
    def text(self) -> str:
        if self.type == "computer_call_output":
            return stand_in("A screenshot", "Baton has no computer tool")
        return as_json(self.result)


class AddedTools(Schema):
    type: Literal["additional_tools", "tool_search_output"]
    call_id: str = ""
    tools: Offers = []


class ReasoningItem(Schema):
    type: Literal["reasoning"]
    content: Content = []


class CompactionItem(Schema):
    type: Literal["compaction", "compaction_summary", "context_compaction"]
    encrypted_content: str = ""


class CompactionTrigger(Schema):
    type: Literal["compaction_trigger"]


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    description: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _take_chats_form(cls, given: Any) -> Any:
        nested = given.get("json_schema") if isinstance(given, dict) else None
        return given | unwrapped(nested) if isinstance(nested, dict) else given


class TextOptions(Schema):
    format: TextFormat = TextFormat()
    verbosity: Literal["low", "medium", "high"] = Field("medium", description="A hint that no open model knows.")


class ConfigurationUpdate(Schema):
    type: Literal["configuration_update"]
    reasoning: Reasoning = Reasoning()
    text: TextOptions | None = None
    tools: None = Field(None, description="Send the request's own tools, or an additional_tools item.")


class TimeReminder(Schema):
    type: Literal["current_time_reminder"]
    current_time: str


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
