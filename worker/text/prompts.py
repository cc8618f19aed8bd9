"""Turns a job's messages or prompts into token ids, or says why they cannot be run."""

from contextlib import suppress
from typing import Any

import msgspec

from shared.errors import Code, RequestError, brief
from shared.jobs import Job
from worker.text.profile import TextProfile


def read_prompts(job: Job, profile: TextProfile, context_length: int) -> list[list[int]]:
    field = "messages" if job.messages else "prompt"
    longest = context_length if job.max_tokens == 0 else context_length - 1

    def too_long(size: str) -> RequestError:
        message = (
            f"This model's maximum context length is {context_length} tokens, for the prompt and its reply together. "
            f"The prompt has {size} tokens."
        )
        return RequestError(Code.CONTEXT_LENGTH_EXCEEDED, message, field)

    def to_ids(prompt: str | list[int]) -> list[int]:
        if isinstance(prompt, str):
            # Tokenising megabytes takes seconds, so what cannot fit in any case is refused by its length alone.
            if (at_least := len(prompt) // profile.vocabulary.longest_token) > context_length:
                raise too_long(f"at least {at_least}")
            # A chat template writes its own special tokens.
            prompt = profile.vocabulary.encode(prompt, add_special_tokens=not job.messages)
        if len(prompt) > longest:
            raise too_long(str(len(prompt)))
        if prompt:
            return prompt
        if profile.bos_id is None:
            raise RequestError(Code.INVALID_REQUEST, "The prompt is empty, and this model has no start token.", field)
        return [profile.bos_id]

    return [to_ids(prompt) for prompt in ([_render_chat(job, profile)] if job.messages else job.prompts)]


def _render_chat(job: Job, profile: TextProfile) -> str | list[int]:
    if profile.chat_template is None:
        message = f"{job.model} has no chat template; send it a prompt at /v1/completions."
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
