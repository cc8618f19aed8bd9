"""Ollama's `/api/generate`."""

import re
from collections.abc import Sequence
from typing import Any, NotRequired

import msgspec
from pydantic import Field

from api.dialects.base import refusal
from api.dialects.ollama.chat import OllamaMessage
from api.dialects.ollama.common import ollama_dialect
from api.dialects.ollama.generation import Line, LineReply, TextRequest
from shared.chunks import Delta
from shared.jobs import GenerateJob, Job
from shared.queue.job_queue import Card

_PROMPT_ALONE = re.compile(r"\{\{-?\s*\.Prompt\s*-?\}\}")
_IMAGE_MARK = re.compile(r"\[img-([0-9]{1,3})\]")


class OllamaGenerateLine(Line):
    response: str
    """The answer. In a stream, what is new."""
    thinking: NotRequired[str]
    """What the model thought before it answered."""


class GenerateReply(LineReply):
    @staticmethod
    def output(delta: Delta, ids: Sequence[str]) -> dict[str, Any]:
        return {"response": delta.text} | ({"thinking": delta.reasoning} if delta.reasoning else {})


class OllamaGenerateRequest(TextRequest):
    """Answer one prompt. The reply is a stream of JSON lines, unless `stream` is false."""

    prompt: str = ""
    """The user's message. With an empty one, the request only loads the model, or unloads it if `keep_alive` is 0."""
    suffix: str = ""
    """Fill in the middle: the text that is to follow the reply."""
    system: str = ""
    """The system prompt."""
    template: str = ""
    """Only `{{ .Prompt }}` is supported, which is the same as `raw`."""
    images: list[str] = Field([], fail_fast=True)
    """Pictures, in base64. A raw prompt marks the place of each with `[img-N]`."""
    raw: bool = False
    """Take the prompt as it is, with no chat template."""
    context: list[Any] = []
    """Not supported unless it is empty: send a conversation to `/api/chat`."""

    reply, route = GenerateReply, "generate"

    @property
    def is_empty(self) -> bool:
        return not self.prompt

    def to_work(self, dialect: str) -> Job:
        if self.context:
            raise refusal("context", "Baton does not support it; send the conversation to /api/chat")
        if self.template and (self.raw or not _PROMPT_ALONE.fullmatch(self.template)):
            raise refusal("template", "Baton applies the model's own; to use another, render the prompt and set raw")
        if self.raw or self.template:
            for field in ("system", "suffix"):
                if getattr(self, field):
                    raise refusal(field, f"raw mode does not support {field}, as it has no template to place it")
            return self._text_job(dialect, prompts=[self._with_placeholders()], is_rendered=True)
        if self.suffix:
            if self.images:
                raise refusal("images", "They cannot go with a suffix")
            return self._text_job(dialect, prompts=[self.prompt], suffix=self.suffix)
        messages = [OllamaMessage(role="system", content=self.system)] if self.system else []
        messages.append(OllamaMessage(role="user", content=self.prompt, images=self.images))
        return self._text_job(dialect, messages=[message.for_template() for message in messages])

    def for_model(self, job: Job, card: Card) -> Job:
        job = super().for_model(job, card)
        if self.suffix:
            self.require(card, "insert", "insert (suffix)")
        if isinstance(job, GenerateJob) and job.messages and card.get("chat") == "0":
            if self.system:
                raise refusal("system", f"{self.model} has no chat template to place it")
            return msgspec.structs.replace(job, messages=[], prompts=[self._with_placeholders()])
        return job

    def image_urls(self) -> list[tuple[str, str]]:
        return [(f"images[{index}]", image) for index, image in enumerate(self.images)]

    def _with_placeholders(self) -> str:
        """For a prompt that no template will place the images in."""
        if not self.images:
            return self.prompt
        if list(map(int, _IMAGE_MARK.findall(self.prompt))) != list(range(len(self.images))):
            raise refusal("prompt", "It must mark each of the images once and in order, from [img-0]")
        return _IMAGE_MARK.sub("<image>", self.prompt)


DIALECTS = (
    ollama_dialect(
        "ollama_generate", "/api/generate", OllamaGenerateRequest, GenerateReply, OllamaGenerateLine, OllamaGenerateLine
    ),
)
