"""The one job type that every dialect translates into. With the ids generated so far, it is all that a worker needs."""

from typing import Any, Literal

import msgspec

from shared.errors import Code, RequestError

Task = Literal["generate", "embed", "rerank", "tokenize"]

_ROUTES = {"generate": "/v1/chat/completions or /v1/completions", "embed": "/v1/embeddings", "rerank": "/v1/rerank"}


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


class Tool(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    description: str
    parameters: dict[str, Any]
    strict: bool = False

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


class Constraint(msgspec.Struct, frozen=True):
    """What a reply's answer must match: a JSON schema, a regular expression or a list of texts."""

    # The field of the request that asked for it.
    field: str
    kind: Literal["json", "regex", "choice"]
    value: Any


class Job(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A chat (`messages`) or a list of `prompts`. Choice `p * n + k` is the k-th reply to prompt `p`."""

    # Whose queue it is in. `alias` is the name that the client used, if that was another.
    model: str
    alias: str | None = None
    adapter: str | None = None
    task: Task = "generate"
    # The id of the API key that it is counted under. Keys share no prefix cache.
    key: str = ""
    # Whose turn it takes in the queue. A higher priority goes first, and the background runs only on idle capacity.
    user: str = ""
    priority: int = 0
    is_background: bool = False
    dialect: str
    # What the dialect needs to know in order to render the reply. Workers do not read it.
    rendering: dict[str, Any] = {}
    created: int
    seed: int
    # The seed is the client's, and so beats the model's default.
    is_seeded: bool = False
    is_streamed: bool = False
    messages: list[dict[str, Any]] = []
    # The reply goes on from the last message, which is the assistant's.
    is_continued: bool = False
    template_options: dict[str, Any] = {}
    tools: list[Tool] = []
    tool_choice: Literal["auto", "required"] = "auto"
    forced_tool: str | None = None
    parallel_calls: bool = True
    constraint: Constraint | None = None
    prompts: list[str | list[int]] = []
    # The prompts need no template, even if the model has one for completions.
    is_rendered: bool = False
    adds_special_tokens: bool = True
    # Image files, one for each `{"type": "image"}` part of the messages, or for each placeholder in the prompt.
    images: list[bytes] = []
    max_tiles: int | None = None
    n: int = 1
    max_tokens: int | None = None
    # The dialect's limit, for when neither the request nor the model gives one.
    usual_max_tokens: int | None = None
    sampling: Sampling = Sampling()
    stop: list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    echo: bool = False
    # How many alternatives to report beside each token's own log-probability. None reports nothing.
    logprobs: int | None = None
    # To embed and to rerank, the texts are in `prompts`.
    query: str | None = None
    dimensions: int | None = None
    truncate: bool = False

    @property
    def name(self) -> str:
        return self.alias or self.model

    @property
    def is_bound(self) -> bool:
        """The whole reply has to follow a grammar, where a strict tool binds only its calls."""
        return bool(self.constraint) or self.tool_choice == "required"

    @property
    def num_choices(self) -> int:
        return self.n * (len(self.prompts) or 1)

    def check(self, *, task: str, has_vision: bool, vocab_size: int) -> None:
        """Refuse what the model cannot do. Gateway and worker both check, as a card may be older than the worker."""
        if self.task not in (task, "tokenize"):
            message = f"{self.name} is not served for this; send it requests at {_ROUTES.get(task, 'another route')}."
            raise RequestError(Code.INVALID_REQUEST, message, "model")
        if self.images and not has_vision:
            raise RequestError(Code.INVALID_REQUEST, f"{self.name} is a text model, and takes no images.", "messages")
        # An id outside the vocabulary would read outside the weights.
        id_lists = [("prompt", prompt) for prompt in self.prompts if isinstance(prompt, list)]
        for field, ids in [*id_lists, ("logit_bias", list(self.sampling.logit_bias))]:
            if ids and (min(ids) < 0 or max(ids) >= vocab_size):
                bad = min(ids) if min(ids) < 0 else max(ids)
                message = f"{field} has the token id {bad}, but this model's ids run from 0 to {vocab_size - 1}."
                raise RequestError(Code.INVALID_REQUEST, message, field)
