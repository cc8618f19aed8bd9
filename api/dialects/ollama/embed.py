"""Ollama's `/api/embed`, and the older `/api/embeddings`."""

import math
import time
from abc import abstractmethod
from typing import Any, Literal, NotRequired

import msgspec
from pydantic import Field, field_validator
from typing_extensions import TypedDict

from api.dialects.base import Reply
from api.dialects.ollama.common import Durations, OllamaRequest, ollama_dialect
from api.dialects.ollama.options import OllamaContextOptions
from api.dialects.openai.embeddings import MAX_TEXTS, floats
from api.http.large_replies import each, lazily
from api.results import Result
from shared.chunks import Delta
from shared.jobs import EmbedJob, Job
from shared.models.facts import Facts
from shared.queue.job_queue import Card


class VectorRequest(OllamaRequest):
    stream: Literal[False] = False
    """This reply cannot be streamed."""
    options: OllamaContextOptions = OllamaContextOptions()
    """Only `num_ctx` has an effect here."""
    dimensions: int = Field(0, ge=0, le=2**20)
    """Keep only this many of each vector's first components. 0 keeps all."""

    @property
    @abstractmethod
    def texts(self) -> list[str]: ...

    @property
    def is_empty(self) -> bool:
        return not self.texts

    def to_work(self, dialect: str) -> Job:
        dimensions = self.dimensions or None
        return self._job_of(EmbedJob, dialect, prompts=self.texts, dimensions=dimensions, truncate=self.truncate)

    def for_model(self, job: Job, card: Card) -> Job:
        self.require(card, "embedding", "embeddings")
        size = facts.embedding_length if (facts := Facts.of(card)) else 0
        if isinstance(job, EmbedJob) and 0 < size < self.dimensions:  # Ollama then gives the whole vector.
            job = msgspec.structs.replace(job, dimensions=None)
        limit = self.options.context_length
        # Older workers cannot take a job that has a limit, so it is set only where it makes a difference.
        if isinstance(job, EmbedJob) and limit and limit < float(card.get("context_length", math.inf)):
            return msgspec.structs.replace(job, max_input_tokens=limit)
        return job


class OllamaEmbedRequest(VectorRequest):
    """Turn texts into vectors. Each has a length of 1."""

    input: list[str] = Field([], max_length=MAX_TEXTS, fail_fast=True)
    """A text, or a list of them. With none, the request only loads the model."""

    @field_validator("input", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _as_texts(cls, given: object) -> object:
        return list(filter(None, [given])) if isinstance(given, str) else given

    @property
    def texts(self) -> list[str]:
        return self.input


class OllamaEmbeddingsRequest(VectorRequest):
    """Turn one text into a vector. This is the older form of `/api/embed`."""

    prompt: str = ""
    """The text. With an empty one, the request only loads the model."""

    @property
    def texts(self) -> list[str]:
        return [self.prompt] if self.prompt else []


class OllamaEmbeddings(TypedDict):
    model: str
    """The model, as the request named it."""
    embeddings: list[list[float]]
    """One vector for each text."""
    total_duration: NotRequired[int]
    """The time that the request took, in nanoseconds."""
    load_duration: NotRequired[int]
    """The part of it outside the engine, such as a wait for a worker."""
    prompt_eval_count: NotRequired[int]
    """The tokens that the model read."""


class EmbedReply(Reply):
    def __init__(self, job_id: str, job: Job, request: Any) -> None:
        super().__init__(job_id, job, request)
        self._started_ns = time.monotonic_ns()

    def whole(self, result: Result) -> OllamaEmbeddings:
        if not isinstance(self.job, EmbedJob):
            return {"model": self.job.rendering["model"], "embeddings": []}
        durations, texts = Durations.since(self._started_ns, result.tally), result.choices
        return {
            "model": self.job.rendering["model"],
            "embeddings": each(_at_unit_length, lazily(texts.__iter__) if result.is_large else texts),
            "total_duration": durations.total,
            "load_duration": durations.load,
            "prompt_eval_count": result.tally.prompt_tokens,
        }


def _at_unit_length(text: Delta) -> list[float]:
    vector = floats(text.vector)
    length = math.hypot(*vector) or 1
    return [component / length for component in vector]


class OllamaEmbedding(TypedDict):
    embedding: list[float]
    """The vector."""


class EmbeddingsReply(Reply):
    def whole(self, result: Result) -> OllamaEmbedding:
        return {"embedding": floats(result.choices[0].vector)}


DIALECTS = (
    ollama_dialect("ollama_embed", "/api/embed", OllamaEmbedRequest, EmbedReply, OllamaEmbeddings),
    ollama_dialect("ollama_embeddings", "/api/embeddings", OllamaEmbeddingsRequest, EmbeddingsReply, OllamaEmbedding),
)
