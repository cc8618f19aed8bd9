"""The messages and tools of a chat request, as OpenAI's clients send them."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Discriminator, Field, Tag, field_validator

from api.dialects.base import Function, Schema, as_json, text_as_part
from api.dialects.custom_tools import Custom, as_arguments
from api.dialects.documents import FileFields


class TextPart(Schema):
    type: Literal["text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))
    """The text."""


class ImageUrl(Schema):
    url: str
    """A data URL, or an http(s) one on a host that `--image-hosts` allows."""
    detail: str = "auto"
    """If every image of a request says `low`, none is cut into tiles. Other values have no effect."""


class ImagePart(Schema):
    type: Literal["image_url"]
    image_url: ImageUrl
    """The picture, or just its URL. The model must have vision."""

    @field_validator("image_url", mode="before", json_schema_input_type=ImageUrl | str)
    @classmethod
    def _as_object(cls, image: object) -> object:
        return {"url": image} if isinstance(image, str) else image


class FilePart(Schema):
    type: Literal["file"]
    file: FileFields
    """A PDF or a text file. The model is shown its text."""

    @property
    def text(self) -> str:
        return self.file.text


class ThinkingPart(Schema):
    """Reasoning, as Mistral and some proxies return it."""

    type: Literal["thinking"]
    thinking: Annotated[list[TextPart], Field(max_length=1024, fail_fast=True), text_as_part("text")] = []
    """What the model thought in this turn."""


Part = Annotated[TextPart | ImagePart | FilePart | ThinkingPart, Field(discriminator="type")]


class CalledFunction(Schema):
    name: str
    """The function that was called."""
    arguments: Annotated[str, BeforeValidator(as_json, json_schema_input_type=str | dict[str, Any])] = "{}"
    """Its arguments, as JSON text or as an object."""


class ToolCall(Schema):
    id: str = ""
    """The id that the result's `tool_call_id` refers to."""
    type: Literal["function"] = "function"
    function: CalledFunction
    """What was called, and with what."""


class CalledCustom(Schema):
    name: str
    """The tool that was called."""
    input: str
    """The text that it was given."""


class CustomCall(Schema):
    id: str = ""
    """The id that the result's `tool_call_id` refers to."""
    type: Literal["custom"]
    custom: CalledCustom
    """What was called, and with what."""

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
    """Who wrote it. `developer` is read as `system`, and `function` as `tool`."""
    content: Annotated[list[Part], Field(max_length=1024, fail_fast=True), text_as_part("text")] = []
    """Text, or a list of parts. Only an `assistant` or `function` message may leave it out."""
    refusal: str = ""
    """An assistant's refusal. It is added to the content."""
    name: str | None = None
    """The author's name, or the tool's. It has an effect only if the chat template reads it."""
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    """What the model thought in this turn. The chat template decides whether it is shown again."""
    tool_calls: list[AnyCall] = Field([], max_length=1024)
    """The calls that the assistant made in this turn."""
    tool_call_id: str | None = None
    """In a `tool` message: the call that it answers."""
    function_call: CalledFunction | None = None
    """The older form of `tool_calls`."""


class FunctionTool(Schema):
    type: Literal["function"] = "function"
    function: Function
    """A function whose arguments are JSON."""


class FreeFormTool(Schema):
    type: Literal["custom"]
    function: Custom = Field(alias="custom")
    """A tool whose input is free text."""


AnyTool = Annotated[
    Annotated[FunctionTool, Tag("Function")] | Annotated[FreeFormTool, Tag("Custom")], Discriminator(_kind_of)
]


class Named(Schema):
    name: str
    """The name of one of the request's tools."""


class NamedTool(Schema):
    type: Literal["function", "custom"] = "function"
    function: Named = Field(validation_alias=AliasChoices("function", "custom"))
    """The tool that is meant."""


class AllowedSet(Schema):
    mode: Literal["auto", "required"]
    """`auto` lets the model decide, and `required` forces a call."""
    tools: list[NamedTool] = Field(fail_fast=True)
    """The only tools that the model is shown."""


class AllowedTools(Schema):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedSet
    """Which of the request's tools the model may call."""
