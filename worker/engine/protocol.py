"""What the rest of a worker knows of an engine."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from shared.errors import Code, Failure

# Tells the fleet what loading is doing now.
Report = Callable[[str], None]


class UnsupportedError(Exception):
    """One way of running a model does not apply here. The message is a clause that says why."""


def generation_failed(cause: str) -> Failure:
    return Failure(Code.GENERATION_FAILED, f"The model failed on this request: {cause}.")


@dataclass(frozen=True)
class Sampling:
    """A job's sampling with the model's defaults filled in. The values here have no effect."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    # The penalties count only this many of the last tokens. -1 counts all.
    repetition_window: int = -1

    @property
    def is_penalized(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)

    @property
    def is_greedy(self) -> bool:
        return not (self.temperature and self.top_p)


@dataclass(frozen=True)
class SamplingLimit:
    """An engine refuses a field of Sampling above `most`. For `logit_bias`, that is the size of any one bias."""

    name: str
    most: float
    # A clause for the client, such as "takes at most 2".
    reason: str


@dataclass(frozen=True)
class Images:
    """A prompt's images, as the model's processor prepared them."""

    # Tensors, by the names under which the model takes them. For llama.cpp, an ImagePrompt under "prompt".
    inputs: dict[str, Any]
    # A hash of each tile, for the models whose images the batching engine takes.
    digests: list[bytes]


class Constraint(Protocol):
    """Which tokens may come next. The caller keeps it in step with the tokens that it is given."""

    def allowed(self, after: list[int]) -> bytes:
        """A byte for each token, 0 if it may not follow once `after` has been added."""

    def allowed_bits(self, after: list[int]) -> bytes:
        """The same with a bit for each token, lowest first, which is an eighth as much to send to a device."""

    def count_allowed(self, tokens: list[int]) -> int:
        """How many of them, from the first, may follow."""

    def draft(self, otherwise: list[int]) -> list[int]:
        """Tokens to speculate on: those that the grammar forces next, or else the allowed start of `otherwise`."""


@dataclass(frozen=True)
class Request:
    """One sequence to continue, or to pool. It runs until it is aborted: the caller decides when it has ended."""

    id: Hashable
    prompt: list[int]
    # What was generated before, here or on another worker.
    output: list[int] = field(default_factory=list)
    sampling: Sampling = field(default_factory=lambda: Sampling(temperature=0))
    # With a token's number, this alone decides its random draw.
    seed: tuple[int, int] = (0, 0)
    # How many alternatives to score beside each token. None scores nothing.
    logprobs: int | None = None
    score_prompt: bool = False
    images: Images | None = None
    adapter: str | None = None
    # Requests with different salts share nothing from a cache.
    salt: str = ""
    constraint: Constraint | None = None
    # For a reranker: which text of the pair each token belongs to.
    token_types: list[int] = field(default_factory=list)
    # For a reranker. None is the scale that its checkpoint gives.
    score_scale: Literal["probability", "logit"] | None = None
    dimensions: int | None = None
    # The caller will abort it once `output` is this long, if not before. An engine may plan by that.
    max_tokens: int | None = None
    # False if neither the client nor the model asked for `seed`, so that any random draws will do.
    is_seeded: bool = True
    # Other requests will come with this very list as their prompt, and the same images, adapter and scoring.
    shares_prompt: bool = False
    # In place of a prompt, for a model that hears, speaks or draws: the work, in a form that its kind defines.
    media: Any = None


@dataclass(frozen=True)
class Score:
    logprob: float
    top: list[tuple[int, float]]


@dataclass
class Output:
    id: Hashable
    tokens: list[int]
    scores: list[Score] = field(default_factory=list)
    # For each prompt token but the first, with the request's first output.
    prompt_scores: list[Score] = field(default_factory=list)
    cached_tokens: int = 0
    # Of a pooled request, as little-endian float32.
    vector: bytes = b""
    # Of a request that has `media`.
    media: Any = None
    # In place of tokens: this request cannot go on, and the caller aborts it. The others are not disturbed.
    error: Failure | None = None


@dataclass(frozen=True)
class EngineInfo:
    kind: str
    # The way in which it runs this model.
    name: str
    device: str
    dtype: str
    context_length: int
    vocab_size: int
    kv_pages: int = 0
    task: str = "generate"
    # The length of its vectors.
    dimensions: int = 0
    # The most sequences that it can run at once, if that is not for the worker to say.
    capacity: int | None = None
    # The fields of a Request that it cannot honour.
    lacks: frozenset[str] = frozenset()
    # Why it runs in a slower way than it should, as a sentence for the operator.
    fallback: str = ""
    sampling_limits: tuple[SamplingLimit, ...] = ()


class Engine(Protocol):
    """`add`, `abort`, `pause` and `step` are called from one thread; the rest may be called from any."""

    info: EngineInfo

    def add(self, request: Request) -> None: ...

    def abort(self, request_id: Hashable) -> None:
        """Forget a request, if it is still known."""

    def pause(self, request_id: Hashable) -> None:
        """Free what a request holds. The caller will add it again with its output so far, or else abort it."""
        self.abort(request_id)

    def step(self) -> list[Output]:
        """Advance. If this raises, the caller aborts every request and adds again those that it still wants."""

    @property
    def progress(self) -> int:
        """Changes whenever a step gets further, so that a long step can be told from a hung one."""

    @property
    def pages_used(self) -> int:
        return 0

    @property
    def is_starved(self) -> bool:
        """Some request is waiting for memory, so taking on more would not help."""
        return False

    @property
    def fault(self) -> str | None:
        """Why it can no longer generate, if it has learnt that between steps."""
        return None

    def close(self) -> None:
        """End whatever would outlive this process."""
        return
