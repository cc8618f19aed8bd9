"""What `/api/chat` and `/api/generate` have in common: the fields that shape a reply, and its lines of JSON."""

import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NotRequired

import msgspec
from pydantic import Field, field_validator
from typing_extensions import TypedDict

from api.dialects.base import StreamedReply, one_line, reasoning_options, refusal
from api.dialects.ollama.common import Durations, OllamaRequest, capabilities, error_of, timestamp
from api.dialects.ollama.options import OllamaOptions
from api.dialects.openai.chat import MAX_LOGPROBS, TokenLogprob, token_logprob
from api.http.large_replies import each
from api.results import Result
from shared.chunks import CallPart, Chunk, Delta, Tally, join_calls
from shared.errors import Failure
from shared.jobs import Constraint, GenerateJob, Job, Truncation
from shared.models.facts import Facts
from shared.queue.job_queue import Card


class Line(TypedDict):
    """Only the last has a reason, durations and counts."""

    model: str
    """The model, as the request named it."""
    created_at: str
    """When this line was made."""
    done: bool
    """It is the last line."""
    logprobs: NotRequired[list[TokenLogprob]]
    """One for each token, if the request asked for them."""
    done_reason: NotRequired[Literal["stop", "length", "load", "unload"]]
    """Why the reply ended."""
    total_duration: NotRequired[int]
    """The time that the request took. Durations are in nanoseconds."""
    load_duration: NotRequired[int]
    """The time outside the engine, such as a wait for a worker."""
    prompt_eval_count: NotRequired[int]
    """The tokens that the model read."""
    prompt_eval_duration: NotRequired[int]
    """The time that it took to read them."""
    eval_count: NotRequired[int]
    """The tokens that it generated."""
    eval_duration: NotRequired[int]
    """The time that it took to generate them."""
    timings: NotRequired[dict[str, Any]]
    """With `Prefer: timings`: where the time went."""


class LineReply(StreamedReply):
    media_type = "application/x-ndjson"

    def __init__(self, job_id: str, job: Job, request: Any) -> None:
        super().__init__(job_id, job, request)
        self._model, self._started_ns = job.rendering["model"], time.monotonic_ns()
        # A call is sent whole, so its parts wait here.
        self._calls: list[CallPart] = []
        self._last = Delta(0)
        # Clients parse every line, so this is one with no text.
        self.keep_alive = _encoded(self.line(self._model, Delta(0)))

    @staticmethod
    @abstractmethod
    def output(delta: Delta, ids: Sequence[str]) -> dict[str, Any]:
        """The fields that hold what the model wrote. `ids` has one for each of its calls."""

    @classmethod
    def line(cls, model: str, delta: Delta, done_reason: str | None = None, ids: Sequence[str] = ()) -> dict[str, Any]:
        line = {"model": model, "created_at": timestamp(), **cls.output(delta, ids), "done": done_reason is not None}
        if delta.scores:
            line["logprobs"] = each(token_logprob, delta.scores)
        return line | ({"done_reason": done_reason} if done_reason else {})

    def whole(self, result: Result) -> dict[str, Any]:
        return self._last_line(result.choices[0], result.tally)

    def events(self, chunk: Chunk) -> list[bytes]:
        self.tally.count(chunk)
        lines = []
        for delta in chunk.choices:
            self._calls += delta.calls
            self._last = Delta(0, finish_reason=delta.finish_reason)
            delta = msgspec.structs.replace(delta, calls=self._calls if delta.finish_reason else [])
            if delta.text or delta.reasoning or delta.scores or delta.calls:
                lines.append(_encoded(self._line_of(delta)))
        return lines

    def end(self, error: Failure | None) -> bytes:
        return _encoded(error_of(error) if error else self._last_line(self._last, self.tally))

    def end_with_timings(self, error: Failure | None, timings: dict[str, Any]) -> bytes:
        line = error_of(error) if error else self._last_line(self._last, self.tally)
        return _encoded({**line, "timings": timings})

    def _line_of(self, delta: Delta, done_reason: str | None = None) -> dict[str, Any]:
        ids = [self.call_id(0, call.index) for call in join_calls(delta.calls)]
        return self.line(self._model, delta, done_reason, ids)

    def _last_line(self, delta: Delta, tally: Tally) -> dict[str, Any]:
        if not isinstance(self.job, GenerateJob):
            return self.line(self._model, Delta(0), "load")
        durations = Durations.since(self._started_ns, tally)
        return self._line_of(delta, "length" if delta.finish_reason == "length" else "stop") | {
            "total_duration": durations.total,
            "load_duration": durations.load,
            "prompt_eval_count": tally.prompt_tokens,
            "prompt_eval_duration": durations.prefill,
            "eval_count": tally.completion_tokens,
            "eval_duration": durations.decode,
        }


class TextRequest(OllamaRequest):
    stream: bool = True
    """Send the reply as lines of JSON, as it is made."""
    options: OllamaOptions = OllamaOptions()
    """Settings for sampling. Those for loading a model, such as `num_gpu`, are accepted and have no effect."""
    format: Literal["", "json"] | dict[str, Any] = ""
    """`json` holds the reply to a JSON object, and a JSON Schema holds it to that schema."""
    think: bool | Literal["low", "medium", "high", "max"] | None = None
    """Turn reasoning on or off, or say how much. Unset: on, if the model can."""
    logprobs: bool = False
    """Give the log-probability of each token of the reply."""
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    """Also give this many of the likeliest tokens at each position. It needs `logprobs`."""

    reply: ClassVar[type[LineReply]]
    # What a model that writes no text does not support.
    route: ClassVar[str]

    @field_validator("format", "think", mode="wrap")
    @classmethod
    def _with_every_choice_named(cls, given: object, validate: Any, about: Any) -> Any:
        try:
            return validate(given)
        except ValueError:
            choices = {"format": '"json" or a JSON schema', "think": "true, false, low, medium, high or max"}
            raise ValueError(f"Input should be {choices[about.field_name]}") from None

    def reply_without_job(self) -> object | None:
        return self.reply.line(self.model, Delta(0), "unload") if self.unloads else None

    def for_model(self, job: Job, card: Card) -> Job:
        self.require(card, "completion", self.route)
        if self.think:
            self.require(card, "thinking", "thinking")
        if not isinstance(job, GenerateJob):
            return job
        if job.needs_vision:
            self.require(card, "vision", "vision (images)")
        if job.truncation and 0 < int(card.get("context_length", 0)) <= (job.truncation.to or 0):
            # Such a `num_ctx` limits nothing, and without it an older worker may take the job.
            job = msgspec.structs.replace(job, truncation=Truncation("messages"))
        think = capabilities(card).get("thinking") or None if self.think is None else self.think
        sampling = self.options.sampling(Facts.of(card))
        return msgspec.structs.replace(job, sampling=sampling, template_options=_template_options(think))

    def _text_job(self, dialect: str, **payload: Any) -> GenerateJob:
        if self.top_logprobs and not self.logprobs:
            raise refusal("top_logprobs", "It needs logprobs to be true")
        options, schema = self.options, {"type": "object"} if self.format == "json" else self.format
        return self._job(
            dialect,
            options.seed if options.seed >= 0 else None,
            max_tokens=options.max_tokens,
            stop=options.stop,
            constraint=None if schema == "" else Constraint("format", "json", schema),
            logprobs=self.top_logprobs if self.logprobs else None,
            truncation=Truncation("messages", options.context_length) if self.truncate else None,
            **payload,
        )


def _template_options(think: bool | str | None) -> dict[str, Any]:
    if not think:
        return {} if think is None else reasoning_options("none")
    return reasoning_options(None if think is True else think) | {"enable_thinking": True}


def _encoded(line: object) -> bytes:
    return one_line(line) + b"\n"
