"""`/v1/rerank`, as Cohere's, Jina's and LocalAI's clients send it."""

from typing import NotRequired

from pydantic import AliasChoices, Field, field_validator
from typing_extensions import TypedDict

from api.dialects.base import Count, Dialect, Reply
from api.dialects.openai.embeddings import MAX_TEXTS, PoolingRequest, PoolingUsage, floats, pooling_usage
from api.results import Result
from shared.jobs import Job, RerankJob


class Document(TypedDict):
    text: str
    """The document's text."""


class RerankRequest(PoolingRequest):
    """Rank documents by how well they answer a query. This is the API of Cohere and Jina."""

    query: str
    """What is being looked for."""
    documents: list[str] = Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True)
    """The texts to rank."""
    top_n: Count | None = Field(None, ge=1, validation_alias=AliasChoices("top_n", "top_k"))
    """Return only this many of the best. Unset: all."""
    return_documents: bool = True
    """Repeat each document's text in the reply."""
    max_tokens_per_doc: Count | None = Field(None, ge=0)
    """Cut each document to this many tokens."""
    normalize: bool | None = Field(None, validation_alias=AliasChoices("normalize", "use_activation", "activation"))
    """True gives scores from 0 to 1, and false gives logits. Unset: the model's own scale."""
    raw_scores: bool | None = None
    """The opposite of `normalize`, which it overrides."""

    not_honoured = PoolingRequest.not_honoured | {"rank_fields": (["text"], []), "max_chunks_per_doc": (1,)}
    not_honoured |= {"max_tokens_per_query": ()}

    @field_validator("documents", mode="before", json_schema_input_type=list[str | Document])
    @classmethod
    def _as_texts(cls, given: object) -> object:
        return (
            [one.get("text") if isinstance(one, dict) else one for one in given] if isinstance(given, list) else given
        )

    def to_job(self, dialect: str) -> Job:
        rendering = {"top_n": self.top_n, "return_documents": self.return_documents}
        normalizes = self.normalize if self.raw_scores is None else not self.raw_scores
        return self._pooled(
            RerankJob,
            dialect,
            max_document_tokens=self.max_tokens_per_doc or None,
            scale=None if normalizes is None else "probability" if normalizes else "logit",
            prompts=self.documents,
            query=self.query,
            rendering=rendering,
        )


class Ranked(TypedDict):
    index: int
    """The document's place in `documents`."""
    relevance_score: float
    """Higher is better."""
    document: NotRequired[Document]
    """It is left out if `return_documents` is false."""


class Ranking(TypedDict):
    id: str
    """A prefix, and the job's id."""
    model: str
    """The model that answered."""
    results: list[Ranked]
    """The best first."""
    usage: PoolingUsage
    """The tokens that the request used."""


class RerankReply(Reply):
    job: RerankJob

    def whole(self, result: Result) -> Ranking:
        job = self.job
        scored = [Ranked(index=one.index, relevance_score=floats(one.vector)[0]) for one in result.choices]
        best = sorted(scored, key=lambda one: -one["relevance_score"])[: job.rendering["top_n"]]
        for one in best if job.rendering["return_documents"] else ():
            one["document"] = {"text": job.prompts[one["index"]]}
        return {"id": f"rerank-{self.job_id}", "model": job.name, "results": best, "usage": pooling_usage(result)}


DIALECTS = (
    Dialect(
        "rerank", "/v1/rerank", RerankRequest, RerankReply, Ranking, None, ("/rerank", "/v2/rerank"), tag="Retrieval"
    ),
)
