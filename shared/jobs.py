"""The one job type that every dialect translates into. With the ids generated so far, it is all that a worker needs."""

from typing import Any

import msgspec

from shared.errors import Code, RequestError


class Sampling(msgspec.Struct, frozen=True, omit_defaults=True):
    """How tokens are chosen. None leaves a value to the model's generation defaults."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[int, float] = {}


class Job(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A chat (`messages`) or a list of `prompts`. Choice `p * n + k` is the k-th reply to prompt `p`."""

    model: str
    dialect: str
    created: int
    seed: int
    messages: list[dict[str, Any]] = []
    prompts: list[str | list[int]] = []
    n: int = 1
    max_tokens: int | None = None
    sampling: Sampling = Sampling()
    stop: list[str] = []
    ignore_eos: bool = False
    echo: bool = False
    # How many alternatives to report beside each token's own log-probability. None reports nothing.
    logprobs: int | None = None

    @property
    def num_choices(self) -> int:
        return self.n * (len(self.prompts) or 1)

    def check_token_ids(self, vocab_size: int) -> None:
        """An id outside the vocabulary would read outside the weights. Gateway and worker both check."""
        id_lists = [("prompt", prompt) for prompt in self.prompts if isinstance(prompt, list)]
        for field, ids in [*id_lists, ("logit_bias", list(self.sampling.logit_bias))]:
            if ids and (min(ids) < 0 or max(ids) >= vocab_size):
                bad = min(ids) if min(ids) < 0 else max(ids)
                message = f"{field} has the token id {bad}, but this model's ids run from 0 to {vocab_size - 1}."
                raise RequestError(Code.INVALID_REQUEST, message, field)
