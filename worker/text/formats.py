"""How each family of models writes its reasoning and its tool calls."""

import dataclasses
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import getitem
from typing import Any

from worker.text.parts import Parts
from worker.text.scanner import Parsing, Scanner, parsed

_ARGUMENT_FIELDS = ("arguments", "parameters")
# Qwen's templates show past arguments as Python writes them, so its models write them so too.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True)
class Format:
    name: str
    parse: Callable[[Scanner, Parts], Parsing[None]]
    # The strings that its parser looks for. Those that are special tokens must be kept when the reply is decoded.
    markers: tuple[str, ...]
    # A forced call is: opening, head, arguments, tail, then any more after `between`, then closing.
    opening: str
    head: str
    tail: str = ""
    between: str | None = None
    closing: str = ""
    # What comes before and after reasoning, and before the answer.
    thought: tuple[str, str] | None = None
    answer_start: str = ""
    # Tokens that end a turn, beside the model's own.
    ends: tuple[str, ...] = ()


def _json_call(reply: Scanner, parts: Parts, *, must_be_known: bool = False) -> Parsing[bool]:
    """`{"name": …, "arguments": {…}}`. If that is not what comes next, nothing is read."""
    start, name, early = reply.at, None, None
    is_open = yield from reply.take("{")
    while is_open and (yield from reply.peek()) == '"':
        field = yield from reply.json_value()
        yield from reply.take(":")
        if field in _ARGUMENT_FIELDS and name and (yield from reply.peek()) == "{":
            yield from reply.json_text(parts.arguments)
        elif field in _ARGUMENT_FIELDS:
            early = yield from reply.json_value()
        elif field == "name" and not name:
            name = yield from reply.json_value()
            if not isinstance(name, str) or (must_be_known and name not in parts.schemas):
                name = None
                break
            parts.begin_call(name)
        else:
            yield from reply.json_value()
        yield from reply.take(",")
    if not name:
        reply.at = start
        return False
    if early is not None:
        parts.arguments(early if isinstance(early, str) else json.dumps(early, ensure_ascii=False))
    parts.end_call(was_cut=not (yield from reply.take("}")))
    return True


def _named_call(reply: Scanner, parts: Parts, name: str) -> Parsing[None]:
    parts.begin_call(name)
    yield from reply.json_text(parts.arguments)


def _tagged_call(reply: Scanner, parts: Parts) -> Parsing[bool]:
    """Each argument in tags of its own, as GLM-4.5 and Qwen3-Coder write them."""
    start = reply.at
    text, is_closed = yield from reply.gather("</tool_call>")
    named = re.match(r"\s*(?:<function=([\w.-]+)>|([\w.-]+)\s*(?=<arg_key>|$))", text)
    if not (named and (is_closed or "</function>" in text)):
        reply.at = start
        return False
    name = named[1] or named[2]
    pairs = re.findall(r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>", text, re.DOTALL)
    pairs += re.findall(r"<parameter=(.*?)>\n?(.*?)\n?</parameter>", text, re.DOTALL)
    arguments = {field: _typed(value, parts.schemas.get(name), field) for field, value in pairs}
    parts.begin_call(name)
    parts.arguments(json.dumps(arguments, ensure_ascii=False))
    return True


def _typed(value: str, schema: Any, field: str) -> Any:
    """Only the tool's schema can tell the text "1" from the number."""
    try:
        own = schema["properties"][field]
        options = [_followed(option, schema) for option in own.get("anyOf") or own.get("oneOf") or [own]]
        is_text = any("string" in option.get("type", "") or value in option.get("enum", ()) for option in options)
    except (LookupError, TypeError, AttributeError):
        is_text = False
    return value if is_text else parsed(_PYTHON_WORDS.get(value, value), value)


def _followed(option: Any, root: Any) -> Any:
    return reduce(getitem, option["$ref"].split("/")[1:], root) if "$ref" in option else option


def _parse_hermes(reply: Scanner, parts: Parts) -> Parsing[None]:
    while (yield from reply.until("<tool_call>", into=parts.text)):
        if (yield from _json_call(reply, parts)):
            yield from reply.take("</tool_call>")
        elif not (yield from _tagged_call(reply, parts)):
            parts.text("<tool_call>")


def _parse_llama3(reply: Scanner, parts: Parts) -> Parsing[None]:
    while True:
        while (yield from _json_call(reply, parts, must_be_known=True)):
            yield from reply.take(";")
        if not (yield from reply.until("<|python_tag|>", into=parts.text)):
            return


def _parse_mistral(reply: Scanner, parts: Parts) -> Parsing[None]:
    while (yield from reply.until("[TOOL_CALLS]", into=parts.text)):
        if (yield from reply.take("[")):
            while (yield from _json_call(reply, parts)):
                yield from reply.take(",")
            yield from reply.take("]")
        else:
            head, marker = yield from reply.gather("[ARGS]")
            if marker:
                yield from _named_call(reply, parts, head.partition("[CALL_ID]")[0].strip())
            else:
                parts.text(head)


def _parse_glm4(reply: Scanner, parts: Parts) -> Parsing[None]:
    """A turn whose first line is a tool's name is a call."""
    while True:
        if line := (yield from reply.take(*(f"{name}\n" for name in parts.schemas))):
            yield from _named_call(reply, parts, line.strip())
        parts.trim_start()
        if not (yield from reply.until("<|assistant|>", into=parts.text)):
            return


def _parse_harmony(reply: Scanner, parts: Parts) -> Parsing[None]:
    while True:
        header, marker = yield from reply.gather("<|message|>")
        if not marker:
            parts.text("" if "<|" in header else header)
            return
        if recipient := re.search(r"to=(?:functions\.)?([\w.-]+)", header):
            parts.begin_call(recipient[1])
            yield from reply.until("<|end|>", "<|call|>", into=parts.arguments)
        else:
            yield from reply.until("<|end|>", into=parts.reasoning if "analysis" in header else parts.text)


HERMES = Format(
    "Hermes",
    _parse_hermes,
    markers=("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    opening="<tool_call>",
    head='\n{"name": "NAME", "arguments": ',
    tail="}\n</tool_call>",
    between="\n<tool_call>",
)
LLAMA3 = Format(
    "Llama 3",
    _parse_llama3,
    markers=("<|python_tag|>",),
    opening="",
    head='{"name": "NAME", "parameters": ',
    tail="}",
    ends=("<|eom_id|>",),
)
MISTRAL = Format(
    "Mistral",
    _parse_mistral,
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    opening="[TOOL_CALLS]",
    head="NAME[ARGS]",
    between="[TOOL_CALLS]",
)
_MISTRAL_LISTS = dataclasses.replace(
    MISTRAL, opening="[TOOL_CALLS][", head='{"name": "NAME", "arguments": ', tail="}", between=", ", closing="]"
)
GLM4 = Format(
    "GLM-4",
    _parse_glm4,
    markers=("<|assistant|>",),
    opening="",
    head="NAME\n",
    between="<|assistant|>",
    ends=("<|observation|>",),
)
HARMONY = Format(
    "Harmony",
    _parse_harmony,
    markers=("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"),
    opening="<|channel|>commentary to=functions.",
    head="NAME <|constrain|>json<|message|>",
    thought=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    answer_start="<|channel|>final<|message|>",
    ends=("<|call|>", "<|return|>"),
)

# A model's format is recognised by a string in its chat template. The first match wins.
_SIGNS = {
    "<|channel|>": HARMONY,
    "<tool_call>": HERMES,
    "[ARGS]": MISTRAL,
    "[TOOL_CALLS]": _MISTRAL_LISTS,
    "<|start_header_id|>ipython": LLAMA3,
    "<|python_tag|>": LLAMA3,
    "[gMASK]": GLM4,
}
# The marker that opens reasoning, any plain text that belongs to it, and the marker that closes it.
_THOUGHTS = (("<think>", "", "</think>"), ("[THINK]", "", "[/THINK]"), ("<|channel>", "thought", "<channel|>"))


def known_format(template: str) -> Format | None:
    return next((known for sign, known in _SIGNS.items() if sign in template), None)


def with_thought(known: Format, template: str, is_token: Callable[[str], bool]) -> Format:
    thought = next((one for one in _THOUGHTS if one[-1] in template or is_token(one[-1])), None)
    if known.thought or not thought:
        return known
    opening, label, closing = thought
    return dataclasses.replace(known, thought=(opening + label, closing), markers=(*known.markers, opening, closing))
