"""What OpenAI's chat and completions APIs have in common."""

import re
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field, field_validator
from pydantic_core import from_json
from typing_extensions import TypedDict

from api.dialects.base import (
    Count,
    GenerationRequest,
    JsonSchema,
    Probability,
    Schema,
    Seed,
    StopString,
    StreamedReply,
    Temperature,
    json_constraint,
    one_line,
    refusal,
)
from api.http.errors import error_body
from api.results import Result
from shared.chunks import Candidate, Chunk, Delta, Tally
from shared.errors import Failure
from shared.jobs import Constraint, Job, Sampling

MAX_CHOICES = 256
MAX_LOGPROBS = 20


class StreamOptions(Schema):
    include_usage: bool = False


class SamplingRequest(GenerationRequest):
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: Count | None = Field(None, ge=-1, description="0 and -1 keep every token.")
    min_p: Probability | None = None
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=10, description="Counts the prompt's tokens too.")
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024, fail_fast=True)
    seed: Seed | None = None
    n: int = Field(1, ge=1, le=128)
    stop: list[StopString] = Field([], max_length=64, description="A string, or a list of them.")
    stop_token_ids: list[Annotated[int, Field(ge=0, lt=2**31)]] = Field([], max_length=64)
    ignore_eos: bool = False

    @field_validator("stop", mode="before", json_schema_input_type=StopString | list[StopString])
    @classmethod
    def _as_list(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias")
    @classmethod
    def _has_ids_for_keys(cls, bias: dict[str, float]) -> dict[str, float]:
        if not all(re.fullmatch(r"-?[0-9]{1,10}", token) for token in bias):
            raise ValueError("Its keys must be token ids")
        return bias

    def _sampled(self, dialect: str, **payload: Any) -> Job:
        values = {name: getattr(self, name) for name in Sampling.__struct_fields__}
        values["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()}
        limits = self.model_dump(include={"n", "stop", "stop_token_ids", "ignore_eos"})
        return self._job(dialect, self.seed, sampling=Sampling(**values), **limits, **payload)


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


Choices = Annotated[list[str], Field(min_length=1, max_length=4096)]
SchemaOrItsText = Annotated[
    dict[str, Any], BeforeValidator(lambda given: from_json(given) if isinstance(given, str) else given)
]


class StructuredOutputs(Schema):
    model_config = ConfigDict(extra="forbid")

    json_: SchemaOrItsText | None = Field(None, alias="json")
    regex: str | None = None
    choice: Choices | None = None


class OpenAIRequest(SamplingRequest):
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: SchemaOrItsText | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None

    not_honoured = {
        "modalities": (["text"],),
        "skip_special_tokens": (True,),
        "web_search_options": (None,),  # Even an empty object asks for a search.
        **dict.fromkeys(["audio", "suffix", "min_tokens", "use_beam_search", "chat_template", "bad_words"], ()),
        **dict.fromkeys(["truncate_prompt_tokens", "include_stop_str_in_output", "allowed_token_ids"], ()),
        **dict.fromkeys(["grammar", "guided_grammar", "moderation"], ()),
    }

    @property
    def constraint(self) -> Constraint | None:
        given, outputs = self.response_format, self.structured_outputs
        if given.type == "json_schema" and given.json_schema is None:
            raise refusal("response_format.json_schema", "Field required")
        every = [
            json_constraint("response_format", given.type, given.json_schema.schema_ if given.json_schema else {}),
            Constraint("structured_outputs.json", "json", outputs.json_),
            Constraint("structured_outputs.regex", "regex", outputs.regex),
            Constraint("structured_outputs.choice", "choice", outputs.choice),
            Constraint("guided_json", "json", self.guided_json),
            Constraint("guided_regex", "regex", self.guided_regex),
            Constraint("guided_choice", "choice", self.guided_choice),
        ]
        first, second, *_ = [*(one for one in every if one and one.value is not None), None, None]
        if first and second:
            raise refusal(second.field, f"A reply can have one constraint, and {first.field} gives another")
        return first


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: dict[str, int]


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
        self.tally.count(chunk)
        events = []
        for delta in chunk.choices:
            for choice in self.streamed_choices(delta):
                events.append(self._before + one_line(choice) + self._after)
        if self._includes_usage and chunk.done and not chunk.error:
            events.append(_event({**self._envelope, "choices": [], "usage": _usage(self.tally)}))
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
    return b"data: %b\n\n" % one_line(payload)


def _usage(tally: Tally) -> Usage:
    return {
        "prompt_tokens": tally.prompt_tokens,
        "completion_tokens": tally.completion_tokens,
        "total_tokens": tally.total_tokens,
        "prompt_tokens_details": {"cached_tokens": tally.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": tally.reasoning_tokens},
    }
