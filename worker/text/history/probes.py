"""Small chats that show what a template refuses or drops."""

import dataclasses
import re
from itertools import count
from typing import Any

from worker.text.history.turns import Message, Messages
from worker.text.profile import Chat, ChatTemplate
from worker.text.scanner import parsed

_MARK = re.compile(r"zq\d+qz")
_IMAGE = {"type": "image"}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A text."}}, "required": ["a"]}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "A probe.", "parameters": _PARAMETERS}}


def probe(shape: str) -> Chat:
    """Each word is a message: a role, or `call`. After a dot come its traits, as in `call.twice.text`."""
    messages: Messages = []
    numbers, unanswered = count(), list[str]()
    for role, *traits in (word.split(".") for word in shape.split()):
        content: Any = [{"type": "text", "text": "Text"}, _IMAGE] if "image" in traits else "Text"
        message: Message = {"role": role, "content": "" if "empty" in traits else content}
        if role == "call":
            arguments = '{"a": "Te' if "cut" in traits else '["Text"]' if "list" in traits else '{"a": "Text"}'
            function = {"name": "probe", "arguments": arguments}
            unanswered = [f"call_{next(numbers)}" for _ in range(2 if "twice" in traits else 1)]
            calls = [{"id": call_id, "type": "function", "function": function} for call_id in unanswered]
            message = {"role": "assistant", "content": "Text" if "text" in traits else "", "tool_calls": calls}
        elif role == "tool":
            message["tool_call_id"] = unanswered.pop(0) if unanswered else "stray"
        messages.append(message)
    return Chat(messages, tools=[_TOOL] if "call" in shape or "tool" in shape else [])


def shows_ids(template: ChatTemplate) -> bool:
    """Whether the prompt tells which of two calls a result answers, other than by its place."""
    chat = probe("user call.twice tool tool")
    *before, first, second = chat.messages
    try:
        return template(chat) != template(dataclasses.replace(chat, messages=[*before, second, first]))
    except Exception:
        return False


def num_lost(template: ChatTemplate, chat: Chat) -> int | None:
    """How many of the chat's texts and images the template leaves out. None if it refuses the chat.

    It is given a chat of the same shape with a mark for each text, since templates trim, quote and escape texts."""
    marks: list[str] = []

    def mark() -> str:
        marks.append(f"zq{len(marks)}qz")
        return marks[-1]

    def marked_call(call: Message) -> Message:
        given = parsed(call["function"]["arguments"] or "{}", None)
        shape = '{"a": "%s"}' if isinstance(given, dict) else '["%s"]' if isinstance(given, list) else '{"a": "%s'
        return call | {"function": {"name": mark(), "arguments": shape % mark()}}

    def marked(message: Message) -> Message:
        content = message["content"]
        if isinstance(content, list):
            content = [part | {"text": mark()} if part["type"] == "text" else part for part in content]
        changes = {"content": content if isinstance(content, list) else content and mark()}
        changes |= {"reasoning_content": "Hm."} if message.get("reasoning_content") else {}
        calls = message.get("tool_calls")
        return message | changes | ({"tool_calls": list(map(marked_call, calls))} if calls else {})

    outline = dataclasses.replace(chat, messages=list(map(marked, chat.messages)))
    try:
        prompt = template(outline)
        return len(set(marks) - set(_MARK.findall(prompt))) + _num_images_lost(template, outline, prompt)
    except Exception:  # A template is a program, and refuses a conversation with any exception it likes.
        return None


def _num_images_lost(template: ChatTemplate, chat: Chat, prompt: str) -> int:
    """One for each role whose images make no difference to the prompt, or come out as the data that they are."""

    def without_images(message: Message) -> Message:
        return message | {"content": [part for part in message["content"] if part != _IMAGE]}

    lost = 0
    for role in {message["role"] for message in chat.messages if isinstance(message["content"], list)} - {"user"}:
        fewer = [
            without_images(message) if message["role"] == role and isinstance(message["content"], list) else message
            for message in chat.messages
        ]
        other = template(dataclasses.replace(chat, messages=fewer))
        lost += other == prompt or other.count("type") != prompt.count("type")
    return lost
