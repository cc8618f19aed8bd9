"""OpenAI's `custom` tools, whose input is free text. Models know only functions, so each is one of a single string."""

import json
import re
from typing import Any, Literal

from pydantic import model_validator

from api.dialects.base import Schema, ToolName
from shared.jobs import Tool

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_LONGEST_OPENING = 256
_HEX = "[0-9a-fA-F]"
_HIGH_SURROGATE = rf"\\u[dD][89abAB]{_HEX}{{2}}"
_PIECE = re.compile(rf'[^"\\]+|{_HIGH_SURROGATE}\\u[dD][c-fC-F]{_HEX}{{2}}|\\u{_HEX}{{4}}|\\.', re.DOTALL)
_UNFINISHED_ESCAPE = re.compile(rf"(?:{_HIGH_SURROGATE})?(?:\\(?:u{_HEX}{{0,3}})?)?")


class InputFormat(Schema):
    type: Literal["text", "grammar"] = "text"
    """`text` allows any input, and `grammar` gives its form in `definition`."""
    syntax: Literal["lark", "regex"] = "lark"
    """A `regex` is enforced. A `lark` grammar is only shown to the model."""
    definition: str = ""
    """The regular expression or the grammar."""

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, given: Any) -> Any:
        """Chat has the grammar one level down."""
        is_nested = isinstance(given, dict) and isinstance(given.get("grammar"), dict)
        return given["grammar"] | given if is_nested else given


class Custom(Schema):
    name: ToolName
    """The name that the model calls it by."""
    description: str = ""
    """What it does, and when to use it. The model reads this."""
    format: InputFormat = InputFormat()
    """The form that its input must have."""

    def to_tool(self) -> Tool:
        """A regular expression is enforced. A Lark grammar is only shown, as the model writes its text escaped."""
        grammar = self.format.definition if self.format.type == "grammar" else ""
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        if is_strict := bool(grammar) and self.format.syntax == "regex":
            text["pattern"] = "^(?:" + re.sub(r"\A\^|(?<!\\)\$\Z", "", grammar) + ")$"
        elif grammar:
            text["description"] += f" It must follow this Lark grammar:\n{grammar}"
        schema = {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
        return Tool(self.name, self.description, schema, is_strict)


def as_arguments(text: str) -> str:
    """An earlier call's input, as the model wrote it."""
    return json.dumps({"input": text}, ensure_ascii=False)


class InputReader:
    """Takes the input out of a call's arguments as they arrive. How they are cut into pieces makes no difference."""

    def __init__(self) -> None:
        self._state: Literal["before", "inside", "after"] = "before"
        self._held = ""

    def feed(self, arguments: str) -> str:
        if self._state == "after":
            return ""
        self._held += arguments
        if self._state == "before":
            if not (opening := _OPENING.match(self._held, 0, _LONGEST_OPENING)):
                return ""
            self._state, self._held = "inside", self._held[opening.end() :]
        held, at, pieces = self._held, 0, []
        while not _UNFINISHED_ESCAPE.fullmatch(held, at) and (piece := _PIECE.match(held, at)):
            pieces.append(_unescaped(piece[0]) if piece[0].startswith("\\") else piece[0])
            at = piece.end()
        self._held = held[at:]
        if self._held.startswith('"'):
            self._state = "after"
        return "".join(pieces)

    def finish(self) -> str:
        """A model may have given the parameter another name, or written the input bare."""
        state, self._state = self._state, "after"
        if state != "before":
            return ""
        try:
            given = json.loads(self._held)
        except (ValueError, RecursionError):
            return "" if '{"input":'.startswith("".join(self._held.split())) else self._held
        if isinstance(given, dict) and ("input" in given or len(given) <= 1):
            given = given.get("input", next(iter(given.values()), ""))
        return _whole_characters(given) if isinstance(given, str) else self._held


def _unescaped(escape: str) -> str:
    try:
        return _whole_characters(json.loads(f'"{escape}"'))
    except ValueError:
        return escape


def _whole_characters(text: str) -> str:
    return re.sub("[\ud800-\udfff]", "\ufffd", text)
