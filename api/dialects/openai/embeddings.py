"""OpenAI's `/v1/embeddings`."""

import struct
from functools import partial
from typing import Literal

from pydantic import Field, field_validator
from typing_extensions import TypedDict

from api.dialects.base import Dialect, GenerationRequest, Reply
from api.http.large_replies import each, lazily
from api.results import Result
from shared.chunks import Delta
from shared.jobs import EmbedJob, Job

MAX_TEXTS = 2048


class PoolingRequest(GenerationRequest):
    stream: Literal[False] = False
    truncate: bool = Field(False, description="Cut a text that is longer than the model takes, in place of a 400.")


class EmbeddingRequest(PoolingRequest):
    input: list[str] = Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1, le=2**20, description="Keep only the first so many.")

    @field_validator("input", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _as_texts(cls, given: object) -> object:
        if isinstance(given, list) and given and isinstance(given[0], int | list):
            # Clients make these with OpenAI's tokeniser. Read as this model's ids, they would give wrong vectors.
            raise ValueError("Send text, not token ids; in LangChain, set check_embedding_ctx_length=False")
        return [given] if isinstance(given, str) else given

    def to_job(self, dialect: str) -> Job:
        rendering = {"encoding_format": self.encoding_format}
        return self._job_of(
            EmbedJob,
            dialect,
            truncate=self.truncate,
            prompts=self.input,
            dimensions=self.dimensions,
            rendering=rendering,
        )


class PoolingUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | bytes


class EmbeddingList(TypedDict):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: PoolingUsage


class EmbeddingReply(Reply):
    def whole(self, result: Result) -> EmbeddingList:
        def embedding(one: Delta) -> Embedding:
            return {"object": "embedding", "index": one.index, "embedding": _vector(self.job, one)}

        data = each(embedding, _texts(result))
        return {"object": "list", "model": self.job.name, "data": data, "usage": pooling_usage(result)}


def vectors(job: Job, result: Result) -> list[list[float] | bytes]:
    return each(partial(_vector, job), _texts(result))


def _texts(result: Result) -> list[Delta]:
    return lazily(result.choices.__iter__) if result.is_large else result.choices


def _vector(job: Job, one: Delta) -> list[float] | bytes:
    is_base64 = job.rendering["encoding_format"] == "base64"  # Which is how bytes are written as JSON.
    return one.vector if is_base64 else floats(one.vector)


def floats(vector: bytes) -> list[float]:
    return list(struct.unpack(f"<{len(vector) // 4}f", vector))


def pooling_usage(result: Result) -> PoolingUsage:
    return {"prompt_tokens": result.tally.prompt_tokens, "total_tokens": result.tally.prompt_tokens}


_OTHER_PATHS = ("/embeddings", "/v1/engines/{model:path}/embeddings")
DIALECTS = (
    Dialect("embeddings", "/v1/embeddings", EmbeddingRequest, EmbeddingReply, EmbeddingList, None, _OTHER_PATHS),
)
