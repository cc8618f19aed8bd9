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
    """Continue a text. This is OpenAI's Completions API. No chat template is applied."""

    prompt: list[str | list[int]]
    """Text, token ids, or a list of either. Choice `p * n + k` is the k-th reply to prompt `p`."""
    max_tokens: Count | None = Field(None, ge=0)
    """The most tokens to generate. Unset: the model's default, or 16. 0 only scores the prompt."""
    max_completion_tokens: Count | None = Field(None, ge=0)
    """Another name for `max_tokens`, which it overrides."""
    echo: bool = False
    """Begin the reply with the prompt. With `logprobs`, the prompt is scored too."""
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    """Give each token's log-probability, and this many of the likeliest tokens at each position."""
    best_of: int | None = None
    """If it is given, it must equal `n`."""
    add_special_tokens: bool = True
    """Let the tokeniser add its own tokens to a text, such as a start token."""
    suffix: str | None = None
    """Fill in the middle: the text that is to follow the reply."""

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
    """Each token's text."""
    token_logprobs: list[float | None]
    """Each token's log-probability. That of an echoed prompt's first token is null."""
    top_logprobs: list[dict[str, float | None] | None]
    """For each position, the likeliest tokens and the chosen one."""
    text_offset: list[int]
    """Where each token begins in the text."""


class CompletionChoice(TypedDict):
    index: int
    """Its place among the choices, from 0."""
    text: str
    """What the model wrote. In a stream, what is new."""
    logprobs: CompletionLogprobs | None
    """Null unless the request asked for them."""
    finish_reason: FinishReason | None
    """Why it ended. In a stream it is null until then."""


class Completion(Envelope):
    choices: list[CompletionChoice]
    """The replies, `n` for each prompt."""
    usage: Usage
    """The tokens that the request used."""


class CompletionChunk(Envelope):
    choices: list[CompletionChoice]
    """The next piece of one reply."""
    usage: NotRequired[Usage | None]
    """In the last event, if `stream_options.include_usage` is true."""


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
