"""OpenAI's `/v1/completions`."""

from typing import NotRequired

from pydantic import Field, field_validator
from typing_extensions import TypedDict

from api.dialects.base import Count, Dialect, refusal
from api.dialects.openai.chat import (
    MAX_CHOICES,
    MAX_LOGPROBS,
    Envelope,
    OpenAIReply,
    OpenAIRequest,
    Usage,
    token_name,
)
from api.http.large_replies import each
from shared.chunks import Delta, FinishReason, TokenScore
from shared.jobs import Job, in_slices

_DEFAULT_MAX_TOKENS = 16  # As OpenAI's.


def _is_ids(value: object) -> bool:
    if not (isinstance(value, list) and value):
        return False
    return all(set(map(type, ids)) == {int} and max(map(abs, ids)) < 2**63 for ids in in_slices(value))


class CompletionRequest(OpenAIRequest):
    prompt: list[str | list[int]]
    max_tokens: Count | None = Field(None, ge=0, description=f"Unset: {_DEFAULT_MAX_TOKENS}. 0 only scores the prompt.")
    max_completion_tokens: Count | None = Field(None, ge=0, description="Another name for max_tokens.")
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    best_of: int | None = Field(None, description="If given, it must equal n.")
    add_special_tokens: bool = True
    suffix: str | None = Field(None, description="Fill in the middle: the text that is to follow the reply.")

    @field_validator("prompt", mode="plain", json_schema_input_type=str | list[int] | list[str] | list[list[int]])
    @classmethod
    def _as_list_of_prompts(cls, prompt: object) -> object:
        if isinstance(prompt, str) or _is_ids(prompt):
            return [prompt]
        if isinstance(prompt, list) and len(prompt) > MAX_CHOICES:
            raise ValueError(f"A request may have at most {MAX_CHOICES} prompts")
        if isinstance(prompt, list) and prompt and all(isinstance(one, str) or _is_ids(one) for one in prompt):
            return prompt
        raise ValueError("Input should be a string, a list of token ids, or a list of either; no list may be empty")

    def to_job(self, dialect: str) -> Job:
        if self.best_of not in (None, self.n):
            raise refusal("best_of", "Baton supports it only when it equals n")
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise refusal("n", f"Prompts times n may be at most {MAX_CHOICES}")
        return self._sampled(
            dialect,
            prompts=self.prompt,
            adds_special_tokens=self.add_special_tokens,
            suffix=self.suffix or None,
            usual_max_tokens=_DEFAULT_MAX_TOKENS,
            echo=self.echo,
            logprobs=self.logprobs,
        )


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float | None] | None]
    text_offset: list[int]


class CompletionChoice(TypedDict):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason | None


class Completion(Envelope):
    choices: list[CompletionChoice]
    usage: Usage


class CompletionChunk(Envelope):
    choices: list[CompletionChoice]
    usage: NotRequired[Usage | None]


class CompletionReply(OpenAIReply):
    id_prefix, whole_object, event_object = "cmpl-", "text_completion", "text_completion"

    def whole_choice(self, delta: Delta) -> CompletionChoice:
        logprobs = completion_logprobs(delta.scores) if delta.scores else None
        return {"index": delta.index, "text": delta.text, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    def streamed_choices(self, delta: Delta) -> list[CompletionChoice]:
        return [self.whole_choice(delta)] if delta.text or delta.scores or delta.finish_reason else []


def completion_logprobs(scores: list[TokenScore]) -> CompletionLogprobs:
    def top(score: TokenScore) -> dict[str, float | None] | None:
        if score.token.logprob is None:
            return None
        return {token_name(candidate): candidate.logprob for candidate in [*score.top, score.token]}

    return {
        "tokens": each(lambda score: token_name(score.token), scores),
        "token_logprobs": each(lambda score: score.token.logprob, scores),
        "top_logprobs": each(top, scores),
        "text_offset": each(lambda score: score.offset, scores),
    }


DIALECTS = (
    Dialect(
        "completions",
        "/v1/completions",
        CompletionRequest,
        CompletionReply,
        Completion,
        CompletionChunk,
        ("/completions",),
    ),
)
