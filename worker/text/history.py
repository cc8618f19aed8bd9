"""Fits a chat's history to what its template can take."""

import dataclasses
import hashlib
import json
from collections.abc import Callable
from itertools import groupby, takewhile
from typing import Any

from worker.text.formats import Format
from worker.text.profile import Chat, ChatTemplate, TextProfile
from worker.text.scanner import parsed

Message = dict[str, Any]

_INSTRUCTIONS = (
    "You can call these functions:\n{tools}\n\nTo call one, write exactly this, once for each call:\n"
    '<tool_call>\n{{"name": "the function", "arguments": {{"a parameter": "its value"}}}}\n</tool_call>\n'
    "Its result will come in <tool_response> tags. If you need no function, just answer."
)


def fitted(profile: TextProfile, own: Format, *, knows_tools: bool) -> ChatTemplate:
    """The profile's template, able to take any chat. Unless it `knows_tools`, they are spelled out as text."""
    template = profile.chat_template
    assert template
    try:
        takes_system = "probe" in template(
            Chat([{"role": "system", "content": "probe"}, {"role": "user", "content": "Hi"}])
        )
    except Exception:
        takes_system = False
    adapt = _ADAPTERS.get(own.name, _with_objects) if knows_tools else lambda chat: _spelled_out(chat, takes_system)
    return lambda chat: template(adapt(_with_one_system(chat, profile.system_prompt)))


def _changed(chat: Chat, change: Callable[[Message], list[Message]]) -> Chat:
    return dataclasses.replace(chat, messages=[new for message in chat.messages for new in change(message)])


def _with_one_system(chat: Chat, default: str) -> Chat:
    """Merge the leading system messages. Coding agents send several, and many templates refuse a second."""
    opening = list(takewhile(lambda message: message["role"] in ("system", "developer"), chat.messages))
    if len(opening) == 1 or not (opening or default):
        return chat
    content = _joined("\n\n", *(message["content"] for message in opening)) if opening else default
    return dataclasses.replace(chat, messages=[{"role": "system", "content": content}, *chat.messages[len(opening) :]])


def _one_call_a_turn(chat: Chat) -> Chat:
    """For templates that render only one call in a turn: split the turn, and put each result after its call."""
    results = {message.get("tool_call_id"): message for message in chat.messages if message["role"] == "tool"}
    messages: list[Message] = []
    moved: set[int] = set()
    for message in chat.messages:
        if len(calls := message.get("tool_calls", ())) < 2:
            messages += [] if id(message) in moved else [message]
            continue
        for number, call in enumerate(calls):
            messages.append(({"role": "assistant", "content": ""} if number else message) | {"tool_calls": [call]})
            if result := results.pop(call["id"], None):
                messages.append(result)
                moved.add(id(result))
    return _with_objects(dataclasses.replace(chat, messages=messages))


def _with_objects(chat: Chat) -> Chat:
    """Templates expect a past call's arguments as an object, where the APIs have them as JSON text."""

    def change(message: Message) -> list[Message]:
        calls = [
            call | {"function": call["function"] | {"arguments": _arguments(call)}}
            for call in message.get("tool_calls", ())
        ]
        return [message | {"tool_calls": calls} if calls else message]

    return _changed(chat, change)


def _for_mistral(chat: Chat) -> Chat:
    """Its templates refuse an id that is not nine letters and digits."""

    def short(call_id: str) -> str:
        return hashlib.sha256(call_id.encode()).hexdigest()[:9]

    def change(message: Message) -> list[Message]:
        if calls := message.get("tool_calls"):
            return [message | {"tool_calls": [call | {"id": short(call["id"])} for call in calls]}]
        return [
            message | {"tool_call_id": short(message.get("tool_call_id", ""))} if message["role"] == "tool" else message
        ]

    return _changed(_with_objects(chat), change)


def _for_harmony(chat: Chat) -> Chat:
    """Its template calls reasoning `thinking`."""

    def change(message: Message) -> list[Message]:
        if not (calls := message.get("tool_calls")):
            return [message]
        thinking = message.get("reasoning_content") or message["content"]
        return [
            {"role": "assistant", "content": "", "tool_calls": calls} | ({"thinking": thinking} if thinking else {})
        ]

    return _changed(_one_call_a_turn(chat), change)


def _for_glm4(chat: Chat) -> Chat:
    """A call is a turn of its own, with the tool's name as its metadata. The oldest template finds the tools in a
    message, and the later ones beside the messages."""

    def change(message: Message) -> list[Message]:
        if message["role"] == "tool":
            return [{"role": "observation", "content": message["content"]}]
        calls = [
            {"role": "assistant", "metadata": call["function"]["name"], "content": call["function"]["arguments"]}
            for call in message.get("tool_calls", ())
        ]
        return [message, *calls] if message["content"] or not calls else calls

    chat = _changed(chat, change)
    first, *others = chat.messages
    return dataclasses.replace(chat, messages=[first | {"tools": chat.tools}, *others]) if chat.tools else chat


def _spelled_out(chat: Chat, takes_system: bool) -> Chat:
    """For a template that knows nothing of tools, they become text, in the Hermes format."""
    messages: list[Message] = []
    for are_results, run in groupby(chat.messages, key=lambda message: message["role"] == "tool"):
        if are_results:
            results = [_joined("", "<tool_response>\n", one["content"], "\n</tool_response>") for one in run]
            messages.append({"role": "user", "content": _joined("\n", *results)})
            continue
        follows_results = bool(messages)
        for message in run:
            calls = [
                {"name": call["function"]["name"], "arguments": _arguments(call)}
                for call in message.get("tool_calls", ())
            ]
            texts = [f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in calls]
            if message["role"] == "user" and follows_results:  # Some templates insist that turns alternate.
                messages[-1]["content"] = _joined("\n\n", messages[-1]["content"], message["content"])
                continue
            follows_results = False
            plain = {name: value for name, value in message.items() if name != "tool_calls"}
            messages.append(plain | {"content": _joined("\n", message["content"], *texts)})
    if chat.tools:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in chat.tools)
        instructions, first = _INSTRUCTIONS.format(tools=listing), messages[0]
        if first["role"] in ("system", "developer"):
            first["content"] = _joined("\n\n", first["content"], instructions)
        elif takes_system:
            messages.insert(0, {"role": "system", "content": instructions})
        else:
            first["content"] = _joined("\n\n", instructions, first["content"])
    return dataclasses.replace(chat, messages=messages, tools=[])


def _joined(separator: str, *contents: Any) -> Any:
    """Each content is a text, or a list of parts because it has an image."""
    kept = [content for content in contents if content]
    if all(isinstance(content, str) for content in kept):
        return separator.join(kept)
    return [
        part for one in kept for part in ([{"type": "text", "text": one + separator}] if isinstance(one, str) else one)
    ]


def _arguments(call: Message) -> Any:
    text = call["function"]["arguments"]
    return parsed(text or "{}", text)


_ADAPTERS: dict[str, Callable[[Chat], Chat]] = {
    "Mistral": _for_mistral,
    "Harmony": _for_harmony,
    "Llama 3": _one_call_a_turn,
    "GLM-4": _for_glm4,
}
