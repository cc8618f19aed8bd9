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
from shared.queue.job_queue import Card


class VectorRequest(OllamaRequest):
    stream: Literal[False] = False
    options: OllamaContextOptions = OllamaContextOptions()
    dimensions: int = Field(0, ge=0, le=2**20, description="Keep only the first so many.")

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
        limit = self.options.context_length
        # Older workers cannot take a job that has a limit, so it is set only where it makes a difference.
        if isinstance(job, EmbedJob) and limit and limit < float(card.get("context_length", math.inf)):
            return msgspec.structs.replace(job, max_input_tokens=limit)
        return job


class OllamaEmbedRequest(VectorRequest):
    input: list[str] = Field([], max_length=MAX_TEXTS, fail_fast=True, description="None loads the model.")

    @field_validator("input", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _as_texts(cls, given: object) -> object:
        return list(filter(None, [given])) if isinstance(given, str) else given

    @property
    def texts(self) -> list[str]:
        return self.input


class OllamaEmbeddingsRequest(VectorRequest):
    prompt: str = Field("", description="An empty one loads the model.")

    @property
    def texts(self) -> list[str]:
        return [self.prompt] if self.prompt else []


class OllamaEmbeddings(TypedDict):
    model: str
    embeddings: list[list[float]]
    total_duration: NotRequired[int]
    load_duration: NotRequired[int]
    prompt_eval_count: NotRequired[int]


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


class EmbeddingsReply(Reply):
    def whole(self, result: Result) -> OllamaEmbedding:
        return {"embedding": floats(result.choices[0].vector)}


DIALECTS = (
    ollama_dialect("ollama_embed", "/api/embed", OllamaEmbedRequest, EmbedReply, OllamaEmbeddings),
    ollama_dialect("ollama_embeddings", "/api/embeddings", OllamaEmbeddingsRequest, EmbeddingsReply, OllamaEmbedding),
)
