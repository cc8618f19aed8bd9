"""What OpenAI's chat and completions APIs have in common."""

import re
import secrets
import time
from abc import abstractmethod
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, field_validator, model_validator
from typing_extensions import TypedDict

from api.dialects.base import GenerationRequest, Result, Schema, StreamedReply, Tally
from api.errors import error_body
from shared.chunks import Candidate, Chunk, Delta, encode
from shared.errors import Code, Failure, RequestError
from shared.jobs import Job, Sampling

MAX_CHOICES = 256
MAX_LOGPROBS = 20
_LARGEST_INT = 2**31 - 1

# Fields of OpenAI's and vLLM's that would change the answer, and the values of each that ask for nothing.
_NOT_HONOURED: dict[str, tuple[object, ...]] = {
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "skip_special_tokens": (True,),
    "add_generation_prompt": (True,),
    **dict.fromkeys(["tools", "functions", "audio", "suffix", "stop_token_ids", "min_tokens", "use_beam_search"], ()),
    **dict.fromkeys(["chat_template", "chat_template_kwargs", "continue_final_message", "truncate_prompt_tokens"], ()),
    **dict.fromkeys(["include_stop_str_in_output", "bad_words", "allowed_token_ids", "structured_outputs"], ()),
    **dict.fromkeys(["grammar", "guided_json", "guided_regex", "guided_choice", "guided_grammar"], ()),
}

# Any limit beyond the context means the same, so a huge one is cut to what JSON and Lua carry exactly.
Count = Annotated[int, BeforeValidator(lambda value: min(value, _LARGEST_INT) if type(value) is int else value)]
StopString = Annotated[str, Field(max_length=1024)]


class StreamOptions(Schema):
    include_usage: bool = False


class OpenAIRequest(GenerationRequest):
    temperature: float | None = Field(None, ge=0, le=2, description="0 is greedy. Unset: the model's default, or 1.")
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: Count | None = Field(None, ge=-1, description="0 and -1 keep every token.")
    min_p: float | None = Field(None, ge=0, le=1)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=10, description="Counts the prompt's tokens too.")
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    n: int = Field(1, ge=1, le=128)
    stop: list[StopString] = Field([], max_length=64, description="A string, or a list of them.")
    ignore_eos: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_is_not_honoured(cls, data: dict[str, Any]) -> dict[str, Any]:
        unused = {"tools", "functions"} if data.get("tool_choice") == "none" else set()
        for field in sorted((data.keys() & _NOT_HONOURED.keys()) - unused):
            value, harmless = data[field], _NOT_HONOURED[field]
            if value is not None and (value not in harmless if harmless else value):
                raise RequestError(Code.INVALID_REQUEST, f"{field}: Baton does not support this, as it was set.", field)
        return data

    @field_validator("stop", mode="before", json_schema_input_type=StopString | list[StopString])
    @classmethod
    def _as_list(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias")
    @classmethod
    def _has_ids_for_keys(cls, bias: dict[str, float]) -> dict[str, float]:
        if not all(re.fullmatch(r"-?[0-9]{1,10}", key) for key in bias):
            raise ValueError("Its keys must be token ids")
        return bias

    def _job(self, dialect: str, **particulars: Any) -> Job:
        values = {name: getattr(self, name) for name in Sampling.__struct_fields__}
        values["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        return Job(
            model=self.model,
            dialect=dialect,
            created=int(time.time()),
            # Fixed here, so that a worker that takes over draws what the first one would have.
            seed=secrets.randbits(48) if self.seed is None else self.seed,
            n=self.n,
            sampling=Sampling(**values),
            stop=self.stop,
            ignore_eos=self.ignore_eos,
            **particulars,
        )


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class Envelope(TypedDict):
    id: str
    object: str
    created: int
    model: str


class OpenAIReply(StreamedReply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    event_object: ClassVar[str]

    def __init__(self, job_id: str, job: Job, request: OpenAIRequest | None) -> None:
        super().__init__(job_id, job, request)
        self._envelope = Envelope(
            id=f"{self.id_prefix}-{job_id}", object=self.event_object, created=job.created, model=job.name
        )
        self._includes_usage = bool(request and request.stream_options.include_usage)
        self._tally = Tally(job)
        # All that surrounds the choice is the same in every event, so it is encoded once.
        empty = {**self._envelope, "choices": [], **({"usage": None} if self._includes_usage else {})}
        before, _, after = _event(empty).rpartition(b"[]")
        self._before, self._after = before + b"[", b"]" + after

    @abstractmethod
    def whole_choice(self, delta: Delta) -> object: ...

    @abstractmethod
    def streamed_choices(self, delta: Delta) -> list[Any]:
        """One for each event."""

    def whole(self, result: Result) -> object:
        choices = [self.whole_choice(delta) for delta in result.choices]
        return {**self._envelope, "object": self.whole_object, "choices": choices, "usage": _usage(result.tally)}

    def events(self, chunk: Chunk) -> list[bytes]:
        self._tally.count(chunk)
        events = []
        for delta in chunk.choices:
            for choice in self.streamed_choices(delta):
                events.append(self._before + _one_line(choice) + self._after)
        if self._includes_usage and chunk.done and not chunk.error:
            events.append(_event({**self._envelope, "choices": [], "usage": _usage(self._tally)}))
        return events

    def end(self, error: Failure | None) -> bytes:
        return (_event(error_body(error)) if error else b"") + b"data: [DONE]\n\n"


def token_name(candidate: Candidate) -> str:
    """A token that is only part of a character is spelled out, as OpenAI does, so that two never read the same."""
    try:
        return candidate.piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in candidate.piece)


def _event(payload: object) -> bytes:
    return b"data: %b\n\n" % _one_line(payload)


def _one_line(payload: object) -> bytes:
    data = encode(payload)
    if not data.isascii():
        # Legal in JSON and in SSE, but clients that use str.splitlines would break the event at them.
        for separator in "\x85\u2028\u2029":
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return data


def _usage(tally: Tally) -> Usage:
    return {
        "prompt_tokens": tally.prompt_tokens,
        "completion_tokens": tally.completion_tokens,
        "total_tokens": tally.prompt_tokens + tally.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": tally.cached_tokens},
    }
