"""Fill-in-the-middle, as Mistral's `/v1/fim/completions` and llama.cpp's `/infill` have it."""

from typing import Any, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from api.dialects.base import Count, Dialect, Schema, StreamedReply, data_event
from api.dialects.openai.chat import ChatCompletion, ChatCompletionChunk, ChatReply, OpenAIRequest
from api.dialects.sampling import SamplingRequest
from api.http.errors import error_body
from api.results import Result
from shared.chunks import Chunk, Delta
from shared.errors import Failure
from shared.jobs import Job, Truncation


class FimRequest(OpenAIRequest):
    """Fill in the middle, as Mistral does. The model must have been trained for it. The reply has a chat's shape."""

    prompt: str
    """The text before the gap."""
    suffix: str = ""
    """The text after the gap."""

    def to_job(self, dialect: str) -> Job:
        return self._sampled(dialect, prompts=[self.prompt], suffix=self.suffix)


class ContextFile(Schema):
    filename: str = "file"
    """The file's name."""
    text: str
    """Its contents."""


class InfillRequest(SamplingRequest):
    """Fill in the middle, as llama.cpp does. The model must have been trained for it. A prompt that is too long is
    shortened."""

    model: str = ""
    """One of the names in `/v1/models`. It may be left out if only one model writes text."""
    input_prefix: str
    """The text before the gap."""
    input_suffix: str
    """The text after the gap."""
    prompt: str = ""
    """It follows `input_prefix`. Editors put the cursor's line here."""
    input_extra: list[ContextFile] = Field([], max_length=1024, fail_fast=True)
    """Other files to show to the model."""
    max_tokens: Count | None = Field(None, ge=0)
    """Another name for `max_completion_tokens`."""
    n: Literal[1] = 1
    """There is only one reply."""
    n_indent: int = 0
    """It has no effect. It is accepted because editors always send it."""
    t_max_predict_ms: float = 0
    """It has no effect. It is accepted because editors always send it."""

    not_honoured = SamplingRequest.not_honoured | {"samplers": ([], ["top_k", "top_p", "infill"])}

    def to_job(self, dialect: str) -> Job:
        # As in llama.cpp, an editor may send more than fits.
        cuts: dict[str, Any] = {} if self.truncate_prompt_tokens else {"truncation": Truncation("tokens")}
        return self._sampled(
            dialect,
            prompts=[self.input_prefix + self.prompt],
            suffix=self.input_suffix,
            context_files=[(file.filename, file.text) for file in self.input_extra],
            **cuts,
        )


class Infilled(TypedDict):
    index: int
    """Always 0."""
    content: str
    """The text for the gap. In a stream, what is new."""
    stop: bool
    """The reply has ended. Only then are the other fields given."""
    model: NotRequired[str]
    """The model that answered."""
    stop_type: NotRequired[Literal["eos", "word", "limit"]]
    """What ended it: the model's end token, a stop string or the limit on tokens."""
    stopping_word: NotRequired[str]
    """The stop string that ended it, if one did."""
    tokens_evaluated: NotRequired[int]
    """The tokens that the model read."""
    tokens_predicted: NotRequired[int]
    """The tokens that it generated."""
    tokens_cached: NotRequired[int]
    """The prompt's tokens that came from the prefix cache."""


class InfillReply(StreamedReply):
    def whole(self, result: Result) -> Infilled:
        self.tally = result.tally
        return self._piece(result.choices[0])

    def events(self, chunk: Chunk) -> list[bytes]:
        self.tally.count(chunk)
        return [data_event(self._piece(delta)) for delta in chunk.choices if delta.text or delta.finish_reason]

    def end(self, error: Failure | None) -> bytes:
        return data_event(error_body(error)) if error else b""

    def _piece(self, delta: Delta) -> Infilled:
        if not delta.finish_reason:
            return {"index": 0, "content": delta.text, "stop": False}
        return {
            "index": 0,
            "content": delta.text,
            "stop": True,
            "model": self.job.name,
            "stop_type": "limit" if delta.finish_reason == "length" else "word" if delta.stop else "eos",
            "stopping_word": delta.stop or "",
            "tokens_evaluated": self.tally.prompt_tokens,
            "tokens_predicted": self.tally.completion_tokens,
            "tokens_cached": self.tally.cached_tokens,
        }


DIALECTS = (
    Dialect("fim", "/v1/fim/completions", FimRequest, ChatReply, ChatCompletion, ChatCompletionChunk),
    Dialect("infill", "/infill", InfillRequest, InfillReply, Infilled, Infilled),
)
