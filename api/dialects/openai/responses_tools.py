"""OpenAI's `/v1/responses`: its tools, and what the model is shown of them."""

from collections import Counter
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from pydantic import Field, model_validator

from api.dialects.base import MAX_TOOLS, Function, Schema, refusal, tool_fields
from api.dialects.custom_tools import Custom
from api.dialects.openai.chat_input import AllowedSet
from shared.jobs import Tool

TOOL_SEARCH = "tool_search"
# Codex's namespace for the tools that have none.
_DEFAULT_NAMESPACE = "functions"


class _MayBeNested(Schema):
    """Chat has the same fields one level down, under the name of the type. That form is taken here too."""

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, given: Any) -> Any:
        nested = given.get(str(given.get("type"))) if isinstance(given, dict) else None
        return nested | given if isinstance(nested, dict) else given


class FunctionTool(Function, _MayBeNested):
    type: Literal["function"]
    function: Function | None = Field(None, exclude=True)
    """The same fields one level down, as a chat has them."""
    defer_loading: bool = Field(False, exclude=True)
    """If the request has a `tool_search` that the client runs, the model is shown this only once it is found."""


class FreeTextTool(Custom, _MayBeNested):
    type: Literal["custom"]
    defer_loading: bool = Field(False, exclude=True)
    """If the request has a `tool_search` that the client runs, the model is shown this only once it is found."""


class Namespace(Schema):
    type: Literal["namespace"]
    name: str
    """The name of a group of tools. Two groups may have a tool of the same name."""
    description: str = ""
    """What the group is for. The model reads this with its first tool."""
    tools: list[Annotated[FunctionTool | FreeTextTool, Field(discriminator="type")]] = Field(max_length=MAX_TOOLS)
    """The tools in it."""


class ToolSearch(Schema):
    """If the client runs it, deferred tools are shown once it has found them. Otherwise all are shown."""

    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    """With `client`, the model can call it. With `server`, it has no effect."""
    description: str = ""
    """What the search finds. The model reads this."""
    parameters: dict[str, Any] = {}
    """A JSON Schema of its arguments."""

    def to_tool(self) -> Tool:
        return Function(name=TOOL_SEARCH, description=self.description, parameters=self.parameters).to_tool()


class WebSearch(Schema):
    """Coding agents offer it unasked. The model is not told of it."""

    type: Literal["web_search", "web_search_preview", "web_search_2025_08_26", "web_search_preview_2025_03_11"]


Offer = Annotated[FunctionTool | FreeTextTool | Namespace | ToolSearch | WebSearch, Field(discriminator="type")]
Offers = Annotated[list[Offer], Field(max_length=MAX_TOOLS, fail_fast=True)]


class NamedChoice(_MayBeNested):
    type: Literal["function", "custom"]
    name: str
    """The name of one of the request's tools."""
    namespace: str | None = Field(None, exclude=True)
    """The namespace that the tool is in."""


class AllowedTools(_MayBeNested):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedSet | None = Field(None, exclude=True)
    """The same fields one level down, as a chat has them."""
    mode: Literal["auto", "required", "none"] = "auto"
    """`auto` lets the model decide, `none` hides the tools, and `required` forces a call."""
    tools: list[NamedChoice | WebSearch] = Field(max_length=MAX_TOOLS)
    """The only tools that the model is shown."""


Choice = Literal["auto", "none", "required"] | NamedChoice | AllowedTools


class _Entry(NamedTuple):
    tool: FunctionTool | FreeTextTool | ToolSearch
    namespace: Namespace | None


class Toolbox:
    """The tools that a request offers, in `tools` and in later items of its input."""

    def __init__(self, offered: list[Offer], added: list[Offer]) -> None:
        names = Counter(key for key, _ in _entries(offered))
        if twice := [name for (_, name), count in names.items() if count > 1]:
            raise refusal("tools", f"Two are called {twice[0]}")
        self._offered, later = dict(_entries(offered)), dict(_entries(added))
        every = self._offered | later
        if len(every) > MAX_TOOLS:
            raise refusal("tools", f"There may be {MAX_TOOLS} in all, and the request has {len(every)}")
        uses = Counter(name for _, name in every)
        # Two namespaces may use the same name.
        self._names = {key: ".".join(key) if key[0] and uses[key[1]] > 1 else key[1] for key in every}
        can_search = any(isinstance(entry.tool, ToolSearch) for entry in every.values())
        self._every = every
        self._hidden = {
            key
            for key, entry in self._offered.items()
            if can_search and key not in later and getattr(entry.tool, "defer_loading", False)
        }

    def name_of(self, namespace: str | None, name: str) -> str:
        """What the model knows a tool as."""
        return self._names.get(_key(namespace, name), name)

    def names_in(self, offers: list[Offer]) -> list[str]:
        return [self._names[key] for key, _ in _entries(offers)]

    def job_fields(self, choice: Choice, *, parallel: bool) -> dict[str, Any]:
        if isinstance(choice, NamedChoice):
            forced = self.name_of(choice.namespace, choice.name)
            return tool_fields(self._shown(forced), "required", parallel=parallel, forced=forced)
        if isinstance(choice, AllowedTools):
            allowed = {self.name_of(one.namespace, one.name) for one in choice.tools if isinstance(one, NamedChoice)}
            return tool_fields(self._shown(), choice.mode, parallel=parallel, allowed=allowed)
        return tool_fields(self._shown(), choice, parallel=parallel)

    def rendering(self) -> dict[str, Any]:
        """What turns the model's calls back into items."""
        named = [(self._names[key], key[1], entry) for key, entry in self._every.items()]
        return {
            "namespaces": {shown: (entry.namespace.name, name) for shown, name, entry in named if entry.namespace},
            "tool_types": {shown: entry.tool.type for shown, _, entry in named if entry.tool.type != "function"},
        }

    def repeated(self) -> list[dict[str, Any]]:
        """A response's `tools`. Open Responses has no namespaces, so each tool names its own."""
        return [
            tool.model_dump() | ({"namespace": namespace.name} if namespace else {})
            for tool, namespace in self._offered.values()
        ]

    def _shown(self, forced: str | None = None) -> list[Tool]:
        tools, described = [], set()
        for key, (given, namespace) in self._every.items():
            if key in self._hidden and self._names[key] != forced:
                continue
            tool = given.to_tool()
            description = tool.description
            # Templates have no place for a namespace's description, so its first tool carries it.
            if namespace and namespace.description and namespace.name not in described:
                described.add(namespace.name)
                description = f"{description}\n\nAbout the {namespace.name} tools: {namespace.description}".lstrip()
            tools.append(msgspec.structs.replace(tool, name=self._names[key], description=description))
        return tools


def _key(namespace: str | None, name: str) -> tuple[str, str]:
    return ("" if namespace in (None, _DEFAULT_NAMESPACE) else str(namespace), name)


def _entries(offers: list[Offer]) -> list[tuple[tuple[str, str], _Entry]]:
    entries = []
    for offer in offers:
        if isinstance(offer, Namespace):
            entries += [(_key(offer.name, tool.name), _Entry(tool, offer)) for tool in offer.tools]
        elif isinstance(offer, FunctionTool | FreeTextTool):
            entries.append((_key(None, offer.name), _Entry(offer, None)))
        elif isinstance(offer, ToolSearch) and offer.execution == "client":
            entries.append((_key(None, TOOL_SEARCH), _Entry(offer, None)))
    return entries
