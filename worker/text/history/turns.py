"""Mends for templates that are particular about which role may follow which."""

from itertools import groupby, pairwise, takewhile
from typing import Any

Message = dict[str, Any]
Messages = list[Message]

SYSTEM_ROLES = ("system", "developer")
# These stand in for turns that a template insists on.
_USER: Message = {"role": "user", "content": "Go on."}
_ASSISTANT: Message = {"role": "assistant", "content": "OK."}
_EMPTY = "..."


def joined(separator: str, *contents: Any) -> Any:
    """Each content is a text, or a list of parts because it has an image."""
    kept = [content for content in contents if content]
    if all(isinstance(content, str) for content in kept):
        return separator.join(kept)
    return [
        part for one in kept for part in ([{"type": "text", "text": one + separator}] if isinstance(one, str) else one)
    ]


def with_one_system(messages: Messages, default: str) -> Messages:
    """Merge the leading system messages. Coding agents send several, and many templates refuse a second."""
    opening = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
    if len(opening) == 1 or not (opening or default):
        return messages
    content = joined("\n\n", *(message["content"] for message in opening)) if opening else default
    return [{"role": "system", "content": content}, *messages[len(opening) :]]


def developer_as_system(messages: Messages) -> Messages:
    return [message | {"role": "system"} if message["role"] == "developer" else message for message in messages]


def fold_late_system(messages: Messages) -> Messages:
    """A system message in mid-chat joins the turn beside it. A new user's turn would make some templates drop the
    reasoning before it, and with that the cached prefix."""
    hosts: Messages = []
    contents: list[list[Any]] = []
    waiting: list[Any] = []
    for number, message in enumerate(messages):
        if number and message["role"] in SYSTEM_ROLES:
            has_host = hosts[-1]["role"] in ("user", "tool")
            (contents[-1] if has_host else waiting).append(joined("", "System message: ", message["content"]))
            continue
        if waiting and message["role"] == "assistant":
            hosts.append(_USER)
            contents.append(waiting)
            waiting = []
        hosts.append(message)
        contents.append([*waiting, message["content"]])
        waiting = []
    folded = [host | {"content": joined("\n\n", *all_of)} for host, all_of in zip(hosts, contents, strict=True)]
    return folded + ([_USER | {"content": joined("\n\n", *waiting)}] if waiting else [])


def fold_first_system(messages: Messages) -> Messages:
    first, *others = messages
    if first["role"] not in SYSTEM_ROLES:
        return messages
    if others and others[0]["role"] == "user":
        return [others[0] | {"content": joined("\n\n", first["content"], others[0]["content"])}, *others[1:]]
    return [first | {"role": "user"}, *others]


def images_to_user(messages: Messages) -> Messages:
    """Most templates have a place for an image only in a user's turn, so one follows with the others' images."""
    moved: Messages = []
    images: list[Message] = []
    for message, following in pairwise([*messages, _USER]):
        if message["role"] != "user" and isinstance(parts := message["content"], list):
            images += [part for part in parts if part["type"] == "image"]
            message = message | {"content": "\n".join(part.get("text", "[The image follows.]") for part in parts)}
        moved.append(message)
        if images and following["role"] != "tool":
            moved.append({"role": "user", "content": images})
            images = []
    return moved


def merge_users(messages: Messages) -> Messages:
    return _merged(messages, "user")


def merge_assistants(messages: Messages) -> Messages:
    return _merged(messages, "assistant")


def _merged(messages: Messages, role: str) -> Messages:
    merged: Messages = []
    for is_role, group in groupby(messages, key=lambda message: message["role"] == role):
        if len(run := list(group)) == 1 or not is_role:
            merged += run
            continue
        texts = {name: joined("\n\n", *(one.get(name) for one in run)) for name in ("content", "reasoning_content")}
        calls = [call for message in run for call in message.get("tool_calls", ())]
        fields = {name: value for name, value in (texts | {"tool_calls": calls}).items() if value}
        merged.append({"role": role, "content": ""} | fields)
    return merged


def fill_empty(messages: Messages) -> Messages:
    return [one if one["content"] or one.get("tool_calls") else one | {"content": _EMPTY} for one in messages]


def fill_reasoning(messages: Messages) -> Messages:
    return [{"reasoning_content": ""} | one if one["role"] == "assistant" else one for one in messages]


def as_one_turn(messages: Messages) -> Messages:
    """For a template that takes nothing but one question."""
    lines = [joined("", f"{message['role'].capitalize()}: ", message["content"]) for message in messages]
    return [{"role": "user", "content": joined("\n\n", *lines)}] if len(messages) > 1 else messages


def open_with_user(messages: Messages) -> Messages:
    start = int(messages[0]["role"] in SYSTEM_ROLES)
    if messages[start:] and messages[start]["role"] == "user":
        return messages
    return [*messages[:start], _USER, *messages[start:]]


def end_with_user(messages: Messages) -> Messages:
    return [*messages, _USER] if messages[-1]["role"] == "assistant" else messages


def answer_results(messages: Messages) -> Messages:
    """Mistral's templates want the assistant to speak between a tool's result and the user."""
    answered = messages[:1]
    for before, message in pairwise(messages):
        answered += [_ASSISTANT, message] if (before["role"], message["role"]) == ("tool", "user") else [message]
    return answered
