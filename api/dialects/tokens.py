"""`/tokenize` and `/detokenize`, as vLLM's and LocalAI's clients send them."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field
from typing_extensions import TypedDict

from api.dialects.base import Dialect, GenerationRequest, Reply, refusal
from api.dialects.openai.chat import ChatRequest
from api.dialects.openai.chat_input import Message
from api.results import Result
from shared.jobs import Job, TokenizeJob


class TokenizeRequest(ChatRequest):
    """Turn text into tokens. Give either a `prompt` or `messages`. It takes a chat's fields, but those for sampling
    have no effect."""

    stream: Literal[False] = False
    """This reply cannot be streamed."""
    messages: list[Message] = Field([], max_length=4096, fail_fast=True)
    """A conversation, which is put through the model's chat template first."""
    prompt: str | None = Field(None, validation_alias=AliasChoices("prompt", "content"))
    """A text, which is taken as it is."""
    add_special_tokens: bool = True
    """Let the tokeniser add its own tokens to a `prompt`. A chat has those that its template writes."""

    def to_job(self, dialect: str) -> Job:
        if (self.prompt is None) == (not self.messages):
            raise refusal("prompt", "Give either a prompt or messages")
        prompts = [] if self.prompt is None else [self.prompt]
        return super().to_job(dialect).recast(TokenizeJob, prompts=prompts, adds_special_tokens=self.add_special_tokens)


class Tokens(TypedDict):
    tokens: list[int]
    """The token ids."""
    count: int
    """How many they are."""
    max_model_len: int
    """The most tokens that the model's context holds."""


class TokensReply(Reply):
    def whole(self, result: Result) -> Tokens:
        ids = result.choices[0].ids
        return {"tokens": ids, "count": len(ids), "max_model_len": result.tally.context_length}


class DetokenizeRequest(GenerationRequest):
    """Turn tokens into text."""

    stream: Literal[False] = False
    """This reply cannot be streamed."""
    tokens: list[Annotated[int, Field(ge=0, lt=2**31)]] = Field(fail_fast=True)
    """Token ids of this model."""

    def to_job(self, dialect: str) -> Job:
        return self._job_of(TokenizeJob, dialect, prompts=[self.tokens])


class Detokenized(TypedDict):
    prompt: str
    """Their text."""


class DetokenizedReply(Reply):
    def whole(self, result: Result) -> Any:
        return Detokenized(prompt=result.choices[0].text)


DIALECTS = (
    Dialect("tokenize", "/v1/tokenize", TokenizeRequest, TokensReply, Tokens, other_paths=("/tokenize",)),
    Dialect(
        "detokenize", "/v1/detokenize", DetokenizeRequest, DetokenizedReply, Detokenized, other_paths=("/detokenize",)
    ),
)
