"""A line of text takes the place of an image that the model cannot see, so that one picture cannot end a chat."""

from collections.abc import Callable
from itertools import count
from typing import Any

from shared.errors import RequestError
from shared.jobs import PromptJob


def with_stand_ins(
    job: PromptJob, check: Callable[[bytes, int], object] | None
) -> tuple[list[dict[str, Any]], list[bytes]]:
    """`check` refuses a file that cannot be shown, and is None for a text model. In the message that is to be
    answered, that refusal stands, as the user can still be told."""
    newest = job.newest_user_turn
    numbers, kept = count(1), list[bytes]()

    def shown(part: dict[str, str], is_new: bool) -> dict[str, str]:
        if part["type"] != "image":
            return part
        file = job.images[(number := next(numbers)) - 1]
        try:
            if check is None:
                return {"type": "text", "text": "[An image is left out here: this model reads only text.]"}
            check(file, number)
        except RequestError as error:
            if is_new:
                raise
            problem = error.failure.message.removeprefix(f"Image {number} ")
            return {"type": "text", "text": f"[An image is left out here: it {problem}]"}
        kept.append(file)
        return part

    def change(number: int, message: dict[str, Any]) -> dict[str, Any]:
        if isinstance(message["content"], str):
            return message
        parts = [shown(part, number == newest) for part in message["content"]]
        has_image = any(part["type"] == "image" for part in parts)
        return message | {"content": parts if has_image else "\n".join(part["text"] for part in parts)}

    return [change(number, message) for number, message in enumerate(job.messages)], kept
