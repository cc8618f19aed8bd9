"""What all of Ollama's routes have in common: errors, names, times, and requests that only load or unload a model."""

import re
import time
from abc import abstractmethod
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple, Self

import msgspec
from pydantic import Field, field_validator
from starlette.datastructures import Headers
from starlette.responses import Response
from typing_extensions import TypedDict

from api.dialects.base import Context, Dialect, GenerationRequest
from api.http.errors import error_response
from shared.chunks import Tally
from shared.errors import Code, Failure, RequestError
from shared.jobs import Job, TokenizeJob
from shared.models.facts import Facts
from shared.queue.job_queue import Card
from shared.redis.names import ModelKeys

_STATUS: dict[str, int] = {Code.QUEUE_FULL: 503, Code.CANCELLED: 499}
_NUMBER = r"(?:[0-9]++\.?[0-9]*+|\.[0-9]++)"
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_UNIT = "|".join(filter(None, _SECONDS))
_DURATION = re.compile(rf"[+-]?(?:(?:{_NUMBER}(?:{_UNIT}))+|{_NUMBER})")
_DURATION_PART = re.compile(rf"({_NUMBER})({_UNIT}|)")
# A node reads a keep_alive once the model has a worker there. An unload must not catch the next one to start.
_KEEP_ALIVE_WAITS, _UNLOAD_WAITS = 3600, 1
# Clients divide by durations, so one for which there was nothing to measure is this.
_SHORTEST_NS = 1000


class OllamaError(TypedDict):
    error: str
    """What went wrong."""


def error_of(failure: Failure) -> OllamaError:
    """The shape has no place for the field, so the text names it."""
    is_named = not failure.param or failure.param == "model" or failure.param in failure.message
    return {"error": failure.message if is_named else f"{failure.param}: {failure.message}"}


def refuse(failure: Failure, _request: Headers, headers: dict[str, str]) -> Response:
    response = error_response(failure, headers, error_of(failure))
    response.status_code = _STATUS.get(failure.code, response.status_code)
    return response


ollama_dialect = partial(Dialect, refuse=refuse, error_schema=OllamaError, tag="Ollama")


def not_found(model: str) -> RequestError:
    return RequestError(Code.MODEL_NOT_FOUND, f"model '{model[:200]}' not found", "model")


def timestamp(seconds: float | None = None) -> str:
    return datetime.fromtimestamp(time.time() if seconds is None else seconds, UTC).isoformat().replace("+00:00", "Z")


def capabilities(card: Card) -> dict[str, bool]:
    """Without those that the card does not tell."""
    if "task" not in card:
        return {}
    known = {
        "completion": card["task"] == "generate",
        "embedding": card["task"] == "embed",
        # A model whose template has no place for tools is told of them in its system prompt.
        "tools": card.get("chat") == "1",
        "insert": card.get("infill") == "1",
        "vision": card.get("vision") == "1",
    }
    return known | ({"thinking": facts.can_think} if (facts := Facts.of(card)) else {})


class Durations(NamedTuple):
    """In nanoseconds. `load` is all the time outside the engine, such as a wait for a worker."""

    total: int
    load: int
    prefill: int
    decode: int

    @classmethod
    def since(cls, started_ns: int, tally: Tally) -> "Durations":
        elapsed = time.monotonic_ns() - started_ns
        # An older worker times nothing, so all the time is put down to the reply.
        decode = tally.decode_ns if tally.prefill_ns else elapsed
        prefill, decode = max(tally.prefill_ns, _SHORTEST_NS), max(decode, _SHORTEST_NS)
        load = max(elapsed - prefill - decode, _SHORTEST_NS)
        return cls(load + prefill + decode, load, prefill, decode)


class OllamaRequest(GenerationRequest):
    model: str = Field(min_length=1)
    """The model to use: one of the names in `/api/tags`."""
    keep_alive: float | str = "5m"
    """How long a model that started on demand stays loaded after this: seconds, or a duration such as `5m`. Below 0,
    for ever. Unset: the node's `--idle-timeout`."""
    truncate: bool = True
    """Shorten an input that is too long, in place of a 400."""

    @field_validator("keep_alive")
    @classmethod
    def _is_a_duration(cls, given: float | str) -> float | str:
        if isinstance(given, str) and not (len(given) < 100 and _DURATION.fullmatch(given)):
            raise ValueError("Input should be seconds, or a duration such as 5m")
        return given

    @property
    @abstractmethod
    def is_empty(self) -> bool:
        """If so, it only loads or unloads the model."""

    @property
    def unloads(self) -> bool:
        return self.is_empty and not self.seconds_kept

    @property
    def seconds_kept(self) -> float:
        if not isinstance(given := self.keep_alive, str):
            return given
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(given))
        return -seconds if given.startswith("-") else seconds

    @abstractmethod
    def to_work(self, dialect: str) -> Job:
        """The job of a request that is not empty."""

    @abstractmethod
    def for_model(self, job: Job, card: Card) -> Job:
        """The job as this model is to run it. Raises if the model cannot."""

    @classmethod
    async def parse(cls, body: dict[str, Any], context: Context) -> tuple[Self, dict[str, Any]]:
        request, body = await super().parse(body, context)
        registry = context.registry
        name = await registry.find(request.model, context.api_key)
        if name and "task" not in registry.card_of(name):
            await registry.refresh()  # It may have loaded in the last second, and its card shapes the job.
        # A job may wait for a fleet's first worker, and its key is checked when it is submitted. An unload has no job.
        if name not in registry.cards_for(context.api_key) if request.unloads else registry.cards and not name:
            raise not_found(request.model)
        if name and "keep_alive" in request.model_fields_set:
            await request._tell_nodes(name, context)
        return request, body

    async def _tell_nodes(self, name: str, context: Context) -> None:
        card = context.registry.cards_for(context.api_key).get(name)
        if card is not None and (model := card.get("base", name)) in context.registry.definitions.known:
            waits = _UNLOAD_WAITS if self.unloads else _KEEP_ALIVE_WAITS
            text = f"{self.seconds_kept} {time.time()}"
            await context.link.call("SET", ModelKeys(model).keep_alive, text, "EX", waits)

    def to_job(self, dialect: str) -> Job:
        # To load a model is to wait until one of its workers answers, and the least that one can answer is this.
        job = self._job_of(TokenizeJob, dialect, prompts=[""]) if self.is_empty else self.to_work(dialect)
        return msgspec.structs.replace(job, is_timed=True, rendering={"model": self.model})

    async def complete(self, job: Job, context: Context) -> Job:
        card = context.registry.card_of(job.name)
        return self.for_model(job if self.is_empty else await super().complete(job, context), card)

    def require(self, card: Card, capability: str, called: str) -> None:
        """Clients look for these words."""
        if not capabilities(card).get(capability, True):
            raise RequestError(Code.INVALID_REQUEST, f'"{self.model}" does not support {called}')
