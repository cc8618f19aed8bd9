"""Turns a job's messages or prompts into token ids, or says why they cannot be run."""

import os
from bisect import bisect_left
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from shared.errors import Code, RequestError, brief
from shared.jobs import GenerateJob, PromptJob
from worker.engine.protocol import EngineInfo, Images
from worker.text.images import DamagedImageError, as_seen, open_image
from worker.text.profile import Chat, TextProfile
from worker.text.stand_ins import with_stand_ins
from worker.text.vocabulary import ESCAPE, visibly_escaped

# A chat that is shortened to fit leaves up to this part of the context for its reply.
_REPLY_SHARE = 8
# Models lean on their first tokens, so a chat that loses tokens keeps these.
_KEPT_AT_START = 4


class Prompt(NamedTuple):
    ids: list[int]
    images: Images | None = None


def check_embedded(ids: list[int], profile: TextProfile, engine: EngineInfo, field: str) -> None:
    """A tokeniser may know tokens that its model has no row for."""
    if (last := max(ids, default=0)) >= engine.vocab_size:
        message = f"{field}: It holds {profile.vocabulary.decode([last])}, a token that this model cannot read."
        raise RequestError(Code.INVALID_REQUEST, message, field)


def read_prompts(
    job: PromptJob, profile: TextProfile, context_length: int, *, needs_room: bool, accepted_size: int | None = None
) -> list[Prompt]:
    """`needs_room` keeps a token of the context for the reply. `accepted_size` is the number of tokens that an earlier
    worker made of them: a truncated prompt must stay the same, whatever this worker's context."""

    def read(*, decodes: bool) -> list[Prompt]:
        reader = _Reader(_with_stand_ins(job, profile, decodes=decodes), profile, context_length, needs_room=needs_room)
        return list(map(reader.checked, reader.truncated(accepted_size) if job.truncation else reader.whole()))

    try:
        return read(decodes=False)
    except DamagedImageError:  # Its header did not show it. This is rare, so only now is each decoded an extra time.
        return read(decodes=True)


def _with_stand_ins(job: PromptJob, profile: TextProfile, *, decodes: bool) -> PromptJob:
    if not (job.messages and job.images):
        return job

    def check(file: bytes, number: int) -> None:
        assert profile.images
        image = open_image(file, number, profile.images.max_pixels)
        if decodes:
            as_seen(image, number)

    messages, files = with_stand_ins(job, check if profile.images else None)
    return msgspec.structs.replace(job, messages=messages, images=files)


class _TooLongError(RequestError):
    pass


class _Reader:
    def __init__(self, job: PromptJob, profile: TextProfile, context_length: int, *, needs_room: bool) -> None:
        self._job, self._profile = job, profile
        self._context_length, self._longest = context_length, context_length - needs_room
        self._field = "messages" if job.messages else "prompt"

    def whole(self) -> list[Prompt]:
        if self._job.messages:
            return [self._tokenised(self._rendered(self._job.messages), self._job.images)]
        return [self._completion(given, None) for given in self._job.prompts]

    def truncated(self, accepted_size: int | None) -> list[Prompt]:
        job = self._job
        assert job.truncation
        most = room = min(job.truncation.to or self._longest, self._longest)
        if isinstance(job, GenerateJob) and (job.truncation.by == "messages" or not job.truncation.to):
            share = self._context_length // _REPLY_SHARE
            room = min(most, self._context_length - min(share if job.max_tokens is None else job.max_tokens, share))
        if accepted_size:
            most = room = accepted_size
        if self._job.messages:
            return [self._shortened_chat(room, most)]
        prompts = [self._completion(given, room) for given in job.prompts]
        if accepted_size and len(prompts) > 1:  # The size is their sum, and one limit held for each.
            sizes = [len(prompt.ids) for prompt in prompts]
            room = bisect_left(range(room), accepted_size, key=lambda one: sum(min(size, one) for size in sizes))
            prompts = [self._completion(given, room) for given in job.prompts]
        return prompts

    def checked(self, prompt: Prompt) -> Prompt:
        if len(prompt.ids) > self._longest:
            raise self._too_long(len(prompt.ids))
        if prompt.ids:
            return prompt
        if self._profile.bos_id is None:
            message = "The prompt is empty, and this model has no start token."
            raise RequestError(Code.INVALID_REQUEST, message, self._field)
        return Prompt([self._profile.bos_id])

    def _shortened_chat(self, room: int, most: int) -> Prompt:
        """Turns are dropped to get within `room`, but what is left is cut only if it is over `most`."""
        assert self._job.truncation
        messages, starts = self._job.messages, [0]
        if self._job.truncation.by == "messages":
            # A result goes with its call.
            starts += [number for number, one in enumerate(messages) if number and one["role"] in ("user", "assistant")]

        question = max((number for number, one in enumerate(messages) if one["role"] == "user"), default=None)

        def kept_from(start: int) -> tuple[list[dict[str, Any]], list[bytes]]:
            files, kept, kept_files = iter(self._job.images), [], []
            for number, message in enumerate(messages):
                parts = message["content"] if isinstance(message["content"], list) else []
                own = [next(files) for part in parts if part["type"] == "image"]
                if number >= start or number == question or message["role"] in ("system", "developer"):
                    kept.append(message)
                    kept_files += own
            return kept, kept_files

        def within(start: int, limit: int) -> Prompt | None:
            kept, files = kept_from(start)
            try:
                prompt = self._tokenised(self._rendered(kept), files, limit)
            except _TooLongError:
                return None
            return prompt if len(prompt.ids) <= limit else None

        if prompt := within(0, room):
            return prompt
        first = bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: within(start, room) is not None)
        if prompt := within(starts[first], most):
            return prompt
        kept, files = kept_from(starts[-1])
        text = self._rendered(kept)
        if self._job.truncation.by == "tokens":
            return self._cut(text, files, room)
        # The longest message loses its start, but not its header: a user's text must not end up in the system's turn.
        longest = max(kept, key=lambda message: len(message["content"]))
        other = self._rendered([one | {"content": "\0"} if one is longest else one for one in kept])
        return self._cut(text, files, room, len(os.path.commonprefix([text, other])))  # noqa: RUF071  They are no paths.

    def _completion(self, given: str | list[int], room: int | None) -> Prompt:
        job, profile = self._job, self._profile
        if job.suffix is not None:
            return self._infill(given if isinstance(given, str) else profile.vocabulary.decode(given), room)
        if isinstance(given, list):
            return Prompt(given[-room:] if room else given)
        if profile.completion_template and not job.is_rendered:
            given = profile.completion_template(given)
        if job.images and profile.images:
            given = profile.images.with_own_placeholder(given)
        return self._cut(given, job.images, room) if room else self._tokenised(given, job.images)

    def _infill(self, prefix: str, room: int | None) -> Prompt:
        profile, vocabulary = self._profile, self._profile.vocabulary
        assert profile.infill
        framed = self._job.adds_special_tokens and vocabulary.encode("", add_special_tokens=True)[:1] == [
            profile.bos_id
        ]
        start = [profile.bos_id] if framed and profile.bos_id is not None else []
        readable = ((room or self._context_length) + 1) * vocabulary.longest_token
        size = len(prefix) + len(self._job.suffix or "") + sum(len(text) for _, text in self._job.context_files)
        if room is None and size > readable:
            raise self._too_long(size // vocabulary.longest_token, "at least ")

        def encode(marker: str, text: str) -> list[int]:
            return self._encoded(marker + profile.escaper.text(text[:readable]), add_special_tokens=False)

        return Prompt(start + profile.infill.prompt(prefix[-readable:], self._job, encode, room and room - len(start)))

    def _cut(self, text: str, files: list[bytes], room: int, gap: int = 0) -> Prompt:
        """Leaves out the tokens that follow the character at `gap`. If those before it take over half of the room, some
        of them go too. A prompt with images is left whole."""
        if files:
            return self._tokenised(text, files)
        # An escape takes up characters that are no part of a token.
        readable = (room + 1) * (self._profile.vocabulary.longest_token + len(ESCAPE) * (ESCAPE in text))
        head, rest = (
            one if len(one) <= 2 * readable else one[:readable] + one[-readable:] for one in (text[:gap], text[gap:])
        )
        ids = self._encoded(head + rest, self._lacks_frame(text))
        if len(ids) <= room:
            return Prompt(ids)
        head_size = min(len(self._encoded(head, self._lacks_frame(text))), len(ids)) if head else 0
        num_last = min(len(ids) - head_size, room - min(head_size, room // 2))
        num_first = min(_KEPT_AT_START, room - num_last)
        before_gap = ids[head_size - (room - num_last - num_first) : head_size]
        return Prompt(ids[:num_first] + before_gap + ids[len(ids) - num_last :])

    def _tokenised(self, text: str, files: list[bytes], limit: int | None = None) -> Prompt:
        job, images = self._job, self._profile.images if files else None
        # Tokenising megabytes takes seconds, so what cannot fit in any case is refused by its size alone.
        at_least = (len(text) - text.count(ESCAPE) * len(ESCAPE)) // self._profile.vocabulary.longest_token
        at_least += images.count_tokens(files, job.max_tiles) if images else 0
        if at_least > (limit or self._context_length):
            raise self._too_long(at_least, "at least ")
        add_special_tokens = self._lacks_frame(text)
        if images:
            text = visibly_escaped(text)
            return Prompt(*images.read(text, files, job.max_tiles, add_special_tokens=add_special_tokens))
        return Prompt(self._encoded(text, add_special_tokens))

    def _encoded(self, text: str, add_special_tokens: bool) -> list[int]:
        vocabulary = self._profile.vocabulary
        if ESCAPE in text:
            return vocabulary.encode_escaped(text, self._profile.escaper.control, add_special_tokens=add_special_tokens)
        return vocabulary.encode(text, add_special_tokens=add_special_tokens)

    def _lacks_frame(self, text: str) -> bool:
        """Whether the tokeniser should add its special tokens. Most templates write their own, and any may."""
        job, profile = self._job, self._profile
        if not (profile.frames_chat if job.messages else job.adds_special_tokens):
            return False
        is_rendered = job.messages or job.is_rendered or profile.completion_template
        start = profile.bos_id is not None and profile.vocabulary.decode([profile.bos_id])
        return not (is_rendered and start and text.startswith(start))

    def _rendered(self, messages: list[dict[str, Any]]) -> str:
        job, profile = self._job, self._profile
        if profile.chat_template is None:
            remedy = "send it a prompt at /v1/completions, or give it a --chat-template"
            raise RequestError(Code.INVALID_REQUEST, f"{job.name} has no chat template; {remedy}.", "messages")
        escaper = profile.escaper
        tools, options = [escaper.tool(tool.for_template()) for tool in job.tools], escaper.data(job.template_options)
        chat = Chat(list(map(escaper.message, messages)), job.created, tools, options, job.is_continued)
        if profile.images:
            chat = replace(chat, messages=profile.images.for_template(chat.messages))
        try:
            return profile.chat_template(chat)
        except Exception as error:  # A template is a program, and refuses a conversation with any exception it likes.
            message = f"The model's chat template refuses these messages: {brief(error).replace(ESCAPE, '')}."
            raise RequestError(Code.INVALID_REQUEST, message, "messages") from error

    def _too_long(self, size: int, bound: str = "") -> RequestError:
        message = (
            f"This model's maximum context length is {self._context_length} tokens, for the prompt and its reply "
            f"together. The prompt has {bound}{size} tokens."
        )
        return _TooLongError(Code.CONTEXT_LENGTH_EXCEEDED, message, self._field, (size, self._longest))
