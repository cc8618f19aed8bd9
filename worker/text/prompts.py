"""Turns a job's messages or prompts into token ids, or says why they cannot be run."""

from typing import NamedTuple

from shared.errors import Code, RequestError, brief
from shared.jobs import PromptJob
from worker.engine.protocol import EngineInfo, Images
from worker.text.profile import Chat, TextProfile


class Prompt(NamedTuple):
    ids: list[int]
    images: Images | None = None


def check_embedded(ids: list[int], profile: TextProfile, engine: EngineInfo, field: str) -> None:
    """A tokeniser may know tokens that its model has no row for."""
    if (last := max(ids, default=0)) >= engine.vocab_size:
        message = f"{field}: It holds {profile.vocabulary.decode([last])}, a token that this model cannot read."
        raise RequestError(Code.INVALID_REQUEST, message, field)


def read_prompts(job: PromptJob, profile: TextProfile, context_length: int, *, needs_room: bool) -> list[Prompt]:
    """`needs_room` keeps a token of the context for the reply."""
    field = "messages" if job.messages else "prompt"
    longest = context_length - 1 if needs_room else context_length

    def too_long(size: int, bound: str = "") -> RequestError:
        message = (
            f"This model's maximum context length is {context_length} tokens, for the prompt and its reply together. "
            f"The prompt has {bound}{size} tokens."
        )
        return RequestError(Code.CONTEXT_LENGTH_EXCEEDED, message, field, (size, longest))

    def read(given: str | list[int]) -> Prompt:
        prompt = tokenise(given) if isinstance(given, str) else Prompt(given)
        if len(prompt.ids) > longest:
            raise too_long(len(prompt.ids))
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
            raise too_long(at_least, "at least ")
        add_special_tokens = _lacks_frame(text, job, profile)
        if images:
            return Prompt(*images.read(text, job.images, job.max_tiles, add_special_tokens=add_special_tokens))
        return Prompt(profile.vocabulary.encode(text, add_special_tokens=add_special_tokens))

    if job.messages:
        return [read(_render_chat(job, profile))]
    return [read(_render_prompt(one, job, profile) if isinstance(one, str) else one) for one in job.prompts]


def _render_prompt(text: str, job: PromptJob, profile: TextProfile) -> str:
    if profile.completion_template and not job.is_rendered:
        text = profile.completion_template(text)
    return profile.images.with_own_placeholder(text) if job.images and profile.images else text


def _lacks_frame(text: str, job: PromptJob, profile: TextProfile) -> bool:
    """Whether the tokeniser should add its special tokens. Most chat templates write their own, and any may."""
    if job.messages and not profile.frames_chat:
        return False
    is_rendered = job.messages or job.is_rendered or profile.completion_template
    start = profile.bos_id is not None and profile.vocabulary.decode([profile.bos_id])
    return not (is_rendered and start and text.startswith(start))


def _render_chat(job: PromptJob, profile: TextProfile) -> str | list[int]:
    if profile.chat_template is None:
        message = f"{job.name} has no chat template; send it a prompt at /v1/completions, or give it a --chat-template."
        raise RequestError(Code.INVALID_REQUEST, message, "messages")
    messages = profile.images.for_template(job.messages) if profile.images else job.messages
    try:
        tools = [tool.for_template() for tool in job.tools]
        return profile.chat_template(Chat(messages, job.created, tools, job.template_options, job.is_continued))
    except Exception as error:  # A template is a program, and refuses a conversation with any exception it likes.
        message = f"The model's chat template refuses these messages: {brief(error)}."
        raise RequestError(Code.INVALID_REQUEST, message, "messages") from error
