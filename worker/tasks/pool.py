"""Jobs that embed or rerank. Each text is a choice that ends with its vector, and a job resumes at the next text."""

from array import array
from collections.abc import Sequence

from shared.chunks import Delta, FinishReason
from shared.errors import Code, RequestError
from shared.jobs import TRUNCATION_ADVICE, EmbedJob, PoolJob, RerankJob, ScoreScale
from worker.engine.protocol import EngineInfo, Output, Request
from worker.model import Model
from worker.tasks.base import EngineChoice, Task
from worker.text.profile import TextProfile
from worker.text.prompts import check_embedded


class PooledText:
    def __init__(
        self, index: int, job: PoolJob, prompt: list[int], token_types: list[int], scale: ScoreScale | None
    ) -> None:
        # Packed, since thousands may be waiting, each with the query in it.
        self.prompt, self._token_types = array("i", prompt), bytes(token_types)
        self.ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self._index, self._job, self._scale = index, job, scale

    def request(self) -> Request:
        return Request(
            self,
            self.prompt.tolist(),
            adapter=self._job.adapter,
            token_types=list(self._token_types),
            score_scale=self._scale,
            dimensions=self._job.dimensions,
        )

    def advance(self, output: Output) -> Delta:
        self.finish_reason = "stop"
        return Delta(self._index, vector=output.vector, finish_reason="stop")


class Pool(Task[PoolJob]):
    @classmethod
    def proofs(cls, model: Model) -> list[Request]:
        return [Request("proof", [0])]

    @property
    def cost(self) -> int:
        return len(self.job.prompts)

    @property
    def is_quick_to_admit(self) -> bool:
        return True

    def admit(self, committed: list[Delta]) -> None:
        texts = _read_texts(self.job, self.model.text, self.model.engine.info)
        for delta in committed:
            texts[delta.index].finish_reason = delta.finish_reason
        self.choices, self.prompt_tokens = texts, sum(len(text.prompt) for text in texts)

    def in_running_order(self) -> Sequence[EngineChoice]:
        """By length, so that the texts of one slice need little padding."""
        return sorted(self.choices, key=lambda text: len(text.prompt))


TASKS = {EmbedJob: Pool, RerankJob: Pool}


def _read_texts(job: PoolJob, profile: TextProfile, engine: EngineInfo) -> list[PooledText]:
    if job.dimensions and job.dimensions > engine.dimensions:
        message = f"dimensions: This model's vectors have {engine.dimensions}, fewer than {job.dimensions}."
        raise RequestError(Code.INVALID_REQUEST, message, "dimensions")
    limit, field = engine.context_length, "input" if job.query is None else "documents"
    # Tokenising megabytes takes seconds, and no more than this can fit.
    longest = (limit + 1) * profile.vocabulary.longest_token
    texts = [profile.pooling_prefix + text for text in job.prompts]
    query = job.query and job.query[:longest]
    may_be_cut = job.may_be_cut(profile.truncates)
    cut_to = min(job.max_input_tokens or limit, limit) if may_be_cut else None
    encoded = profile.vocabulary.encode_all((text[:longest] for text in texts), query, cut_to, job.max_document_tokens)
    scale = (job.scale if isinstance(job, RerankJob) else None) or (
        "probability" if profile.normalizes_scores else None
    )
    pooled = []
    for index, (ids, token_types) in enumerate(encoded):
        was_cut = not may_be_cut and max(len(texts[index]), len(job.query or "")) > longest
        if len(ids) > limit or was_cut:
            size = f"over {longest} characters" if was_cut else f"{len(ids)} tokens"
            message = f"{field}[{index}] has {size}{'' if job.query is None else ' with the query'}, but this model "
            message += f"takes {limit} tokens. {TRUNCATION_ADVICE}"
            raise RequestError(Code.CONTEXT_LENGTH_EXCEEDED, message, f"{field}[{index}]")
        if cut_to and len(ids) > cut_to:
            message = f"truncate_prompt_tokens: A limit of {cut_to} leaves no room for this model's own special tokens."
            raise RequestError(Code.INVALID_REQUEST, message, "truncate_prompt_tokens")
        if not ids:
            raise RequestError(Code.INVALID_REQUEST, f"{field}[{index}] is empty.", f"{field}[{index}]")
        check_embedded(ids, profile, engine, f"{field}[{index}]")
        pooled.append(PooledText(index, job, ids, token_types, scale))
    return pooled
