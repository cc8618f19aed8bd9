"""OpenAI's `/v1/embeddings`."""

import struct
from functools import partial
from typing import Any, Literal

from pydantic import AliasChoices, Field, field_validator
from typing_extensions import TypedDict

from api.dialects.base import Count, Dialect, GenerationRequest, Reply
from api.http.large_replies import each, lazily
from api.results import Result
from shared.chunks import Delta
from shared.jobs import EmbedJob, Job, PoolJob

MAX_TEXTS = 2048


class PoolingRequest(GenerationRequest):
    stream: Literal[False] = False
    """This reply cannot be streamed."""
    truncate: bool | None = Field(None, validation_alias=AliasChoices("truncate", "truncation"))
    """Cut a text that is longer than the model takes, in place of a 400. Unset: the model's setting."""
    truncate_prompt_tokens: Count | None = Field(None, ge=-1)
    """Cut each input to this many tokens. -1 is as many as the model takes."""

    not_honoured = {
        "add_special_tokens": (True,),
        **dict.fromkeys(["truncation_side", "truncation_direction"], ("right", "Right")),
        **dict.fromkeys(["prompt_name", "instruction", "messages", "chat_template", "chat_template_kwargs"], ()),
    }

    @field_validator("truncate", mode="before", json_schema_input_type=bool | Literal["END", "NONE"])
    @classmethod
    def _as_switch(cls, given: object) -> object:
        """Cohere's words."""
        return {"END": True, "NONE": False}.get(given, given) if isinstance(given, str) else given

    def _pooled(self, kind: type[PoolJob], dialect: str, **payload: Any) -> PoolJob:
        kept = self.truncate_prompt_tokens or 0
        truncate = True if kept else self.truncate
        return self._job_of(kind, dialect, truncate=truncate, max_input_tokens=kept if kept > 0 else None, **payload)


class EmbeddingRequest(PoolingRequest):
    """Turn texts into vectors. This is OpenAI's Embeddings API."""

    input: list[str] = Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True)
    """A text, or a list of them. Token ids are refused."""
    encoding_format: Literal["float", "base64"] = "float"
    """`float` gives lists of numbers, and `base64` gives little-endian 32-bit floats."""
    dimensions: int | None = Field(
        None, ge=1, le=2**20, validation_alias=AliasChoices("dimensions", "output_dimension")
    )
    """Keep only this many of each vector's first components."""

    not_honoured = PoolingRequest.not_honoured | {"embd_normalize": (2,), "embed_dtype": ("float32",)}
    not_honoured |= dict.fromkeys(["normalize", "use_activation"], (True,)) | {"endianness": ("native", "little")}

    @field_validator("input", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _as_texts(cls, given: object) -> object:
        if isinstance(given, list) and given and isinstance(given[0], int | list):
            # Clients make these with OpenAI's tokeniser. Read as this model's ids, they would give wrong vectors.
            raise ValueError("Send text, not token ids; in LangChain, set check_embedding_ctx_length=False")
        return [given] if isinstance(given, str) else given

    def to_job(self, dialect: str) -> Job:
        rendering = {"encoding_format": self.encoding_format}
        return self._pooled(EmbedJob, dialect, prompts=self.input, dimensions=self.dimensions, rendering=rendering)


class PoolingUsage(TypedDict):
    prompt_tokens: int
    """The tokens that the model read."""
    total_tokens: int
    """The same, since none are generated."""


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    """Its text's place in `input`."""
    embedding: list[float] | bytes
    """The vector, as `encoding_format` asks."""


class EmbeddingList(TypedDict):
    object: Literal["list"]
    model: str
    """The model that answered."""
    data: list[Embedding]
    """One for each text."""
    usage: PoolingUsage
    """The tokens that the request used."""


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
    Dialect(
        "embeddings",
        "/v1/embeddings",
        EmbeddingRequest,
        EmbeddingReply,
        EmbeddingList,
        None,
        _OTHER_PATHS,
        tag="Retrieval",
    ),
)
