"""The fields that tell a chat template how much to think, in the spellings of every server."""

from typing import Any

from pydantic import AliasChoices, Field, field_validator

from api.dialects.base import Schema, reasoning_options
from api.dialects.constraints import OutputConfig


class Reasoning(Schema):
    effort: str | None = None
    enabled: bool | None = Field(None, exclude=True)


class Thinking(Schema):
    type: str = Field("", description="enabled, adaptive or disabled: the template is told whether to think.")


class TemplateFields(Schema):
    reasoning_effort: str | None = None
    reasoning: Reasoning = Reasoning()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] = Field(
        {},
        validation_alias=AliasChoices("chat_template_kwargs", "chat_template_args"),
        description="Variables for the model's chat template.",
    )

    @field_validator("reasoning", mode="before", json_schema_input_type=Reasoning)
    @classmethod
    def _as_reasoning(cls, given: object) -> object:
        return {"enabled" if isinstance(given, bool) else "effort": given} if isinstance(given, bool | str) else given

    @field_validator("thinking", mode="before", json_schema_input_type=Thinking)
    @classmethod
    def _as_thinking(cls, given: object) -> object:
        return {"type": "enabled" if given else "disabled"} if isinstance(given, bool) else given

    def template_options(self) -> dict[str, Any]:
        options = reasoning_options(self.reasoning_effort or self.reasoning.effort or self.output_config.effort)
        thinks = self.thinking.type != "disabled" if self.thinking.type else None
        for switch in (thinks, self.reasoning.enabled, self.enable_thinking):
            options |= {} if switch is None else {"enable_thinking": switch}
        return options | self.chat_template_kwargs
