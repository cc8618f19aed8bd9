"""The messages and tools of a chat request, as OpenAI's clients send them."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Discriminator, Field, Tag, field_validator

from api.dialects.base import Function, Schema, as_json, text_as_part
from api.dialects.custom_tools import Custom, as_arguments
from api.dialects.documents import FileFields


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


class ThinkingPart(Schema):
    """Reasoning, as Mistral and some proxies return it."""

    type: Literal["thinking"]
    thinking: Annotated[list[TextPart], Field(max_length=1024, fail_fast=True), text_as_part("text")] = []


Part = Annotated[TextPart | ImagePart | FilePart | ThinkingPart, Field(discriminator="type")]


class CalledFunction(Schema):
    name: str
    arguments: Annotated[str, BeforeValidator(as_json, json_schema_input_type=str | dict[str, Any])] = "{}"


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
    refusal: str = ""
    name: str | None = None
    reasoning_content: str | None = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[AnyCall] = Field([], max_length=1024)
    tool_call_id: str | None = None
    function_call: CalledFunction | None = Field(None, description="The older form of tool_calls.")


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
