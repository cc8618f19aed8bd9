"""Tools and constraints, as every dialect hands them to a job."""

from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import Field

from api.dialects.base import Schema, refusal
from shared.jobs import Constraint, Tool

MAX_TOOLS = 512

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")]


class Function(Schema):
    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = Field(False, description="Hold its arguments to the schema even when the call is not forced.")

    def to_tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters or {"type": "object", "properties": {}}, self.strict)


class JsonSchema(Schema):
    name: str = ""
    schema_: dict[str, Any] = Field({}, alias="schema")
    strict: bool = Field(False, description="The schema is enforced either way.")


def tool_fields(
    tools: list[Tool],
    choice: Literal["auto", "none", "required"],
    *,
    parallel: bool,
    forced: str | None = None,
    allowed: Collection[str] | None = None,
) -> dict[str, Any]:
    """The model is shown only the `allowed` ones."""
    tools = [tool for tool in tools if allowed is None or tool.name in allowed]
    names = [tool.name for tool in tools]
    if len(set(names)) < len(names):
        raise refusal("tools", f"Two are called {max(names, key=names.count)}")
    if forced is not None and forced not in names:
        raise refusal("tool_choice", f"There is no tool called {forced[:128] or '(none given)'}")
    if choice == "required" and not tools:
        raise refusal("tool_choice", "It needs tools")
    if choice == "none":
        return {}
    return {"tools": tools, "tool_choice": choice, "forced_tool": forced, "parallel_calls": parallel}


def json_constraint(field: str, kind: str, schema: dict[str, Any]) -> Constraint | None:
    """`kind` is the `type` of one of OpenAI's or Anthropic's formats."""
    return (
        None if kind == "text" else Constraint(field, "json", schema if kind == "json_schema" else {"type": "object"})
    )


def call_message(calls: list[tuple[str, str, str]]) -> dict[str, Any]:
    """The part of an assistant's message that holds calls, each given as id, name and arguments."""
    shaped = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}
        for call_id, name, text in calls
    ]
    return {"tool_calls": shaped} if calls else {}


def reasoning_options(effort: str | None) -> dict[str, Any]:
    """The variables by which chat templates are told how much to think."""
    if effort in ("none", "minimal"):
        return {"enable_thinking": False, "reasoning_effort": "low"}
    return {"reasoning_effort": effort} if effort else {}
