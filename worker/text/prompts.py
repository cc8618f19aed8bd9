"""Turns a job's messages or prompts into token ids, or says why they cannot be run."""

from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from shared.errors import Code, RequestError, brief
from shared.jobs import Job
from worker.engine.protocol import Images
from worker.text.profile import TextProfile


class Prompt(NamedTuple):
    ids: list[int]
    images: Images | None = None


def read_prompts(job: Job, profile: TextProfile, context_length: int) -> list[Prompt]:
    field = "messages" if job.messages else "prompt"
    longest = context_length if job.max_tokens == 0 else context_length - 1

    def too_long(size: str) -> RequestError:
        message = (
            f"This model's maximum context length is {context_length} tokens, for the prompt and its reply together. "
            f"The prompt has {size} tokens."
        )
        return RequestError(Code.CONTEXT_LENGTH_EXCEEDED, message, field)

    def read(given: str | list[int]) -> Prompt:
        prompt = tokenise(given) if isinstance(given, str) else Prompt(given)
        if len(prompt.ids) > longest:
            raise too_long(str(len(prompt.ids)))
        if prompt.ids:
            return prompt
        if profile.bos_id is None:
            raise RequestError(Code.INVALID_REQUEST, "The prompt is empty, and this model has no start token.", field)
        return Prompt([profile.bos_id])

    def tokenise(text: str) -> Prompt:
        images = profile.images if job.images else None
        # Tokenising megabytes takes seconds, so what cannot fit in any case is refused by its size alone.
        at_least = len(text) // profile.vocabulary.longest_token
        if (at_least := at_least + (images.count_tokens(job.images, job.max_tiles) if images else 0)) > context_length:
            raise too_long(f"at least {at_least}")
        add_special_tokens = not job.messages or _lacks_frame(text, profile)
        if images:
            return Prompt(*images.read(text, job.images, job.max_tiles, add_special_tokens=add_special_tokens))
        return Prompt(profile.vocabulary.encode(text, add_special_tokens=add_special_tokens))

    return [read(prompt) for prompt in ([_render_chat(job, profile)] if job.messages else job.prompts)]


def _lacks_frame(chat: str, profile: TextProfile) -> bool:
    """Most templates write their own special tokens."""
    start = profile.bos_id is not None and profile.vocabulary.decode([profile.bos_id])
    return profile.frames_chat and not (start and chat.startswith(start))


def _render_chat(job: Job, profile: TextProfile) -> str | list[int]:
    if profile.chat_template is None:
        message = f"{job.name} has no chat template; send it a prompt at /v1/completions, or give it a --chat-template."
        raise RequestError(Code.INVALID_REQUEST, message, "messages")
    try:
        return profile.chat_template([_for_template(message) for message in job.messages], job.created)
    except Exception as error:  # A template is a program, and refuses a conversation with any exception it likes.
        message = f"The model's chat template refuses these messages: {brief(error)}."
        raise RequestError(Code.INVALID_REQUEST, message, "messages") from error


def _for_template(message: dict[str, Any]) -> dict[str, Any]:
    """Templates expect a past call's arguments as an object, where the API has them as JSON text."""
    calls = []
    for call in message.get("tool_calls", ()):
        function = dict(call["function"])
        with suppress(msgspec.DecodeError, RecursionError):
            function["arguments"] = msgspec.json.decode(function["arguments"])
        calls.append(call | {"function": function})
    return message | {"tool_calls": calls} if calls else message
