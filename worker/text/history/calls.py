"""Mends for templates that are particular about tools, past calls and their results."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count, groupby
from typing import Any

from pydantic_core import from_json

from worker.text.history.turns import SYSTEM_ROLES, Message, Messages, joined
from worker.text.scanner import parsed

_INSTRUCTIONS = (
    "You can call these functions:\n{tools}\n\nTo call one, write exactly this, once for each call:\n"
    '<tool_call>\n{{"name": "the function", "arguments": {{"a parameter": "its value"}}}}\n</tool_call>\n'
    "Its result will come in <tool_response> tags. If you need no function, just answer."
)
_NO_RESULT = "No result was given."


def _exchanges(messages: Messages) -> Iterator[tuple[Message | None, list[Message], Messages]]:
    """Each message that is no result, its calls, and the results that follow it. Results may open a chat."""
    head: Message | None = None
    results: Messages = []
    for message in messages:
        if message["role"] == "tool":
            results.append(message)
            continue
        if head or results:
            yield head, head.get("tool_calls", []) if head else [], results
        head, results = message, []
    yield head, head.get("tool_calls", []) if head else [], results


def _rebuilt(messages: Messages, change: Callable[[Message, list[Message], Messages], Messages]) -> Messages:
    """`change` is given each message that has calls, those calls, and the results that follow."""
    return [
        message
        for head, calls, results in _exchanges(messages)
        for message in (change(head, calls, results) if head and calls else filter(None, [head, *results]))
    ]


def _with_arguments(messages: Messages, change: Callable[[str], Any]) -> Messages:
    def one(call: Message) -> Message:
        return call | {"function": call["function"] | {"arguments": change(call["function"]["arguments"])}}

    return _rebuilt(messages, lambda head, calls, results: [head | {"tool_calls": list(map(one, calls))}, *results])


def paired(messages: Messages) -> Messages:
    """Some clients send no ids. Their results are paired with the calls in order."""
    numbers = count()

    def change(head: Message, calls: list[Message], results: Messages) -> Messages:
        claimed = {call.get("id") for call in calls} & {result.get("tool_call_id") for result in results}
        calls = [call if call.get("id") else call | {"id": f"call_{next(numbers)}"} for call in calls]
        free = (call["id"] for call in calls if call["id"] not in claimed)
        results = [one if one.get("tool_call_id") else one | {"tool_call_id": next(free, "")} for one in results]
        return [head | {"tool_calls": calls}, *results]

    return _rebuilt(messages, change)


def strays_to_user(messages: Messages) -> Messages:
    """A result that does not follow its call, as when a client has cut its history short, becomes the user's text."""
    mended: Messages = []
    for head, calls, results in _exchanges(messages):
        open_ids, own, strays = {call["id"] for call in calls}, list[Message](), list[Message]()
        for result in results:
            (own if result.get("tool_call_id") in open_ids else strays).append(result)
            open_ids.discard(result.get("tool_call_id"))
        texts = [joined("", "A tool's result: ", stray["content"]) for stray in strays]
        mended += filter(None, [head, *own, {"role": "user", "content": joined("\n\n", *texts)} if texts else None])
    return mended


def answer_calls(messages: Messages) -> Messages:
    def change(head: Message, calls: list[Message], results: Messages) -> Messages:
        answered = {result.get("tool_call_id") for result in results}
        missing = [call["id"] for call in calls if call["id"] not in answered]
        return [head, *results, *({"role": "tool", "tool_call_id": one, "content": _NO_RESULT} for one in missing)]

    return _rebuilt(messages, change)


def results_in_order(messages: Messages) -> Messages:
    """Where a prompt has no ids, only its place says which call a result answers."""

    def change(head: Message, calls: list[Message], results: Messages) -> Messages:
        places = {call["id"]: place for place, call in reversed(list(enumerate(calls)))}
        last = max((places.get(result.get("tool_call_id"), 0) for result in results), default=0)
        _, *filled = answer_calls([head | {"tool_calls": calls[:last]}, *results])
        return [head, *sorted(filled, key=lambda result: places.get(result.get("tool_call_id"), len(calls)))]

    return _rebuilt(messages, change)


def name_results(messages: Messages) -> Messages:
    def change(head: Message, calls: list[Message], results: Messages) -> Messages:
        names = {call["id"]: call["function"]["name"] for call in calls}
        return [head, *({"name": names.get(result["tool_call_id"], "tool")} | result for result in results)]

    return _rebuilt(messages, change)


def text_before_calls(messages: Messages) -> Messages:
    """For templates that show either a turn's text or its calls."""

    def change(head: Message, calls: list[Message], results: Messages) -> Messages:
        said = [{"role": "assistant", "content": head["content"]}] if head["content"] else []
        return [*said, head | {"content": ""}, *results]

    return _rebuilt(messages, change)


def text_into_result(messages: Messages) -> Messages:
    """The same, where the assistant may not have two turns in a row."""

    def change(head: Message, calls: list[Message], results: Messages) -> Messages:
        if not head["content"]:
            return [head, *results]
        first, *others = results or [{"role": "tool", "tool_call_id": calls[0]["id"], "content": _NO_RESULT}]
        content = joined("", "(With this call you wrote: ", head["content"], ")\n", first["content"])
        return [head | {"content": ""}, first | {"content": content}, *others]

    return _rebuilt(messages, change)


def one_call_a_turn(messages: Messages) -> Messages:
    """Split the turn, and put each result after its call."""

    def change(head: Message, calls: list[Message], results: Messages) -> Messages:
        if len(calls) == 1:
            return [head, *results]
        by_id, split = {result["tool_call_id"]: result for result in results}, list[Message]()
        for number, call in enumerate(calls):
            split.append(({"role": "assistant", "content": ""} if number else head) | {"tool_calls": [call]})
            split += filter(None, [by_id.pop(call["id"], None)])
        placed = set(map(id, split))
        return split + [result for result in results if id(result) not in placed]

    return _rebuilt(messages, change)


def whole_arguments(messages: Messages) -> Messages:
    """Arguments that were cut short, or are no object, become one."""

    def change(text: str) -> str:
        if isinstance(parsed(text or "{}", None), dict):
            return text
        whole: Any = None
        with suppress(ValueError):
            whole = from_json(text, allow_partial="trailing-strings", allow_inf_nan=False)
        return json.dumps(whole if whole and isinstance(whole, dict) else {"arguments": text}, ensure_ascii=False)

    return _with_arguments(messages, change)


def arguments_as_objects(messages: Messages) -> Messages:
    """Most templates expect an object, where the APIs have JSON text."""
    return _with_arguments(messages, _as_object)


def _as_object(text: str) -> Any:
    return parsed(text or "{}", text)


def short_ids(messages: Messages) -> Messages:
    """Mistral's templates refuse an id that is not nine letters and digits."""

    def short(call_id: str) -> str:
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]

    def change(message: Message) -> Message:
        if calls := message.get("tool_calls"):
            return message | {"tool_calls": [call | {"id": short(call["id"])} for call in calls]}
        is_result = message["role"] == "tool"
        return message | {"tool_call_id": short(message.get("tool_call_id", ""))} if is_result else message

    return list(map(change, messages))


def names_in_ids(messages: Messages) -> Messages:
    """Kimi's templates show only a call's id, which its models write with the tool's name in it."""
    numbers = count()

    def change(head: Message, calls: list[Message], results: Messages) -> Messages:
        named = [call | {"id": f"functions.{call['function']['name']}:{next(numbers)}"} for call in calls]
        ids = {call["id"]: new["id"] for call, new in zip(calls, named, strict=True)}
        results = [one | {"tool_call_id": ids.get(one["tool_call_id"], one["tool_call_id"])} for one in results]
        return [head | {"tool_calls": named}, *results]

    return _rebuilt(messages, change)


def as_harmony(messages: Messages) -> Messages:
    """Its template calls reasoning `thinking`, and takes no text beside a call."""

    def change(head: Message, calls: list[Message], results: Messages) -> Messages:
        thinking = head.get("reasoning_content") or head["content"]
        turn = {"role": "assistant", "content": "", "tool_calls": calls}
        return [turn | ({"thinking": thinking} if thinking else {}), *results]

    return _rebuilt(one_call_a_turn(messages), change)


def as_glm4(messages: Messages) -> Messages:
    """A call is a turn of its own, with the tool's name as its metadata."""

    def change(message: Message) -> Messages:
        if message["role"] == "tool":
            return [{"role": "observation", "content": message["content"]}]
        calls = [
            {"role": "assistant", "metadata": call["function"]["name"], "content": call["function"]["arguments"]}
            for call in message.get("tool_calls", ())
        ]
        return [message, *calls] if message["content"] or not calls else calls

    return [new for message in messages for new in change(message)]


def spelled_out(messages: Messages) -> Messages:
    """For a template that knows nothing of tools, calls and results become text, in the Hermes format."""
    spelled: Messages = []
    for are_results, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        if are_results:
            results = [joined("", "<tool_response>\n", one["content"], "\n</tool_response>") for one in run]
            spelled.append({"role": "user", "content": joined("\n", *results)})
            continue
        follows_results = bool(spelled)
        for role, group in groupby(run, key=lambda message: message["role"]):
            if role == "user" and follows_results:  # Some templates insist that turns alternate.
                spelled[-1]["content"] = joined("\n\n", spelled[-1]["content"], *(one["content"] for one in group))
            else:
                spelled += map(_with_calls_as_text, group)
            follows_results = False
    return spelled


def _with_calls_as_text(message: Message) -> Message:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [{"name": function["name"], "arguments": _as_object(function["arguments"])} for function in functions]
    texts = [f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in calls]
    plain = {name: value for name, value in message.items() if name != "tool_calls"}
    return plain | {"content": joined("\n", message["content"], *texts)}


def with_instructions(messages: Messages, tools: list[Message]) -> Messages:
    """Tells a model whose template knows nothing of tools which there are, and how to call them."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    instructions, (first, *others) = _INSTRUCTIONS.format(tools=listing), messages
    if first["role"] in SYSTEM_ROLES:
        return [first | {"content": joined("\n\n", first["content"], instructions)}, *others]
    return [{"role": "system", "content": instructions}, *messages]


def with_simple_schema(tool: Message) -> Message:
    """Templates that walk a schema trip over all but the simplest. So each parameter's is told in its description."""
    function = tool["function"]
    properties, required = function["parameters"].get("properties"), function["parameters"].get("required")
    rest = {
        name: part for name, part in function["parameters"].items() if name not in ("type", "properties", "required")
    }

    def simple(schema: Any) -> Message:
        kind = schema.get("type") if isinstance(schema, dict) else None
        is_scalar = kind in ("string", "integer", "number", "boolean")
        typed = {"type": kind} if is_scalar else {"type": "object", "additionalProperties": {"type": "string"}}
        return typed | {"description": json.dumps(schema, ensure_ascii=False)}

    parameters = {
        "type": "object",
        "properties": {name: simple(one) for name, one in properties.items()} if isinstance(properties, dict) else {},
        "required": required if isinstance(required, list) else [],
    }
    description = joined("\n", function["description"], rest and json.dumps(rest, ensure_ascii=False))
    return tool | {"function": function | {"description": description, "parameters": parameters}}
