"""Jobs. Each has the same envelope, which is all that the queue knows of it, and the payload of its kind."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import msgspec

from shared.blobs import Blob, decode_blob
from shared.errors import Code, RequestError

J = TypeVar("J", bound="Job")
ScoreScale = Literal["probability", "logit"]

TAKES_NO_IMAGES = "is a text model, and takes no images."
TRUNCATION_ADVICE = "Shorten it, set truncate to true, or serve the model with --truncate."
_USUAL_REPLY = 256
_CHARACTERS_READ_PER_TOKEN_MADE = 32
_IDS_AT_ONCE = 65536
_KINDS: dict[str, type["Job"]] = {}
_ROUTES = {
    "generate": "/v1/chat/completions or /v1/completions",
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
    "transcribe": "/v1/audio/transcriptions",
    "speak": "/v1/audio/speech",
    "draw": "/v1/images/generations",
}


class Abilities(NamedTuple):
    """What a model can do. Its own task comes first in `tasks`."""

    tasks: tuple[str, ...]
    has_vision: bool
    vocab_size: int
    can_infill: bool = False

    @classmethod
    def of(cls, card: dict[str, str]) -> "Abilities":
        # A card in format 1 has no list of tasks, and its workers all tokenise.
        tasks = (card.get("task", "generate"), *card.get("tasks", "tokenize").split())
        return cls(tasks, card.get("vision") == "1", int(card["vocab_size"]), card.get("infill") == "1")


class Job(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """The envelope. A kind of job is a subclass that sets `kind` and adds its own fields."""

    kind: ClassVar[str]
    # A worker that knows only format 1 leaves a job in format 2 for others. Only format 2 may have blobs.
    format: ClassVar[int] = 2
    # One that does not use it goes to the front of the queue, and its tokens are not counted.
    uses_engine: ClassVar[bool] = True
    # If its output has none, Redis drops its blobs when it ends, however long its result is kept.
    makes_blobs: ClassVar[bool] = True

    # Whose queue it is in. `alias` is the name that the client used, if that was another.
    model: str
    alias: str | None = None
    adapter: str | None = None
    # Its `kind`, as it is stored.
    task: str = "generate"
    # It is counted under this API key, and shares no prefix cache with another's jobs.
    api_key_id: str = msgspec.field(default="", name="key")
    # Users are served round-robin. A higher priority goes first, and a background job runs only on idle capacity.
    user: str = ""
    priority: int = 0
    is_background: bool = False
    # The person behind a shared API key, as the caller names them. Usage is counted under it.
    end_user: str = ""
    # Its tokens are charged to its API key's limits.
    is_metered: bool = False
    dialect: str
    # What the dialect needs to know in order to render the reply. Workers do not read it.
    rendering: dict[str, Any] = {}
    created: int
    seed: int
    # The seed is the client's, and so beats the model's default.
    is_seeded: bool = False
    is_streamed: bool = False
    # Its deltas say how long the engine took over them.
    is_timed: bool = False

    def __init_subclass__(cls, **_: object) -> None:
        if "kind" in vars(cls):
            _KINDS[cls.kind] = cls

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "task", self.kind)

    @property
    def name(self) -> str:
        return self.alias or self.model

    @property
    def stored_format(self) -> int:
        """The oldest format that holds all of it. A worker of an older one would pass over a field in silence."""
        return self.format

    @property
    def choices_per_prompt(self) -> int:
        return 1

    @property
    def work(self) -> int:
        """An estimate of what it costs, in generated tokens. Users get equal shares of this."""
        return 0

    @property
    def blobs(self) -> list[Blob]:
        """All that its fields hold, however deep."""
        found: list[Blob] = []
        if self.format > 1:
            msgspec.to_builtins(self, enc_hook=found.append)
        return found

    def affinity(self) -> tuple[str | None, str | None]:
        """Names for what a worker will have cached after this job, and for what it would best have cached before."""
        return None, None

    def check(self, model: Abilities) -> None:
        """Refuse what the model cannot do. Gateway and worker both check, as a card may be older than the worker."""
        if self.task not in model.tasks:
            route = _ROUTES.get(model.tasks[0], "another route")
            message = f"{self.name} is not served for this; send it requests at {route}."
            raise RequestError(Code.INVALID_REQUEST, message, "model")

    def recast(self, kind: type[J], **changes: Any) -> J:
        """As another kind, with the fields that the two share."""
        shared = {name: getattr(self, name) for name in kind.__struct_fields__ if name in self.__struct_fields__}
        return kind(**shared | changes)


class _Tag(msgspec.Struct):
    task: str = "generate"


def decode_job(text: bytes) -> Job:
    if (task := msgspec.json.decode(text, type=_Tag).task) not in _KINDS:
        raise RequestError(Code.INTERNAL, f"The job is of a kind that this version does not know: {task[:64]}.")
    return msgspec.json.decode(text, type=_KINDS[task], dec_hook=decode_blob)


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
    # The penalties count only this many of the last tokens. -1 counts all.
    repetition_window: int | None = None


class Tool(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    description: str
    parameters: dict[str, Any]
    strict: bool = False

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


class Constraint(msgspec.Struct, frozen=True):
    """What a reply's answer must match: a JSON schema, a regular expression, a list of texts or a grammar."""

    # The field of the request that asked for it.
    field: str
    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any


class Truncation(msgspec.Struct, frozen=True):
    """How a prompt that is too long is shortened, where it would otherwise be refused."""

    # By `messages`, a chat loses its oldest turns but for its system messages. What is still too long loses tokens.
    by: Literal["messages", "tokens"]
    # The most tokens that the prompt may keep. None leaves that to the model's context.
    to: int | None = None


class PromptJob(Job, frozen=True, kw_only=True):
    """A chat (`messages`), or a list of `prompts`."""

    format = 1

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
    # Fill-in-the-middle: the text that is to follow the reply, and other files to show first, each as name and text.
    suffix: str | None = None
    context_files: list[tuple[str, str]] = []
    truncation: Truncation | None = None

    @property
    def stored_format(self) -> int:
        # A worker that knows nothing of truncation refuses what does not fit, which is safe unless a length was set.
        is_cut = self.truncation and (self.truncation.by == "tokens" or self.truncation.to)
        return 2 if self.suffix is not None or is_cut else self.format

    @property
    def newest_user_turn(self) -> int | None:
        return newest_user_turn([message["role"] for message in self.messages], is_continued=self.is_continued)

    @property
    def needs_vision(self) -> bool:
        """Only an image that the user has just sent needs it. A line of text stands in for any other."""
        if not (self.images and self.messages):
            return bool(self.images)
        newest = self.newest_user_turn
        return newest is not None and not isinstance(self.messages[newest]["content"], str)

    def affinity(self) -> tuple[str | None, str | None]:
        def name(messages: list[dict[str, Any]]) -> str | None:
            # Two bytes bound the table in Redis. A collision costs only a cache miss.
            return hashlib.blake2b(msgspec.json.encode(messages), digest_size=2).hexdigest() if messages else None

        replies = [index for index, message in enumerate(self.messages) if message["role"] == "assistant"]
        return name(self.messages), name(self.messages[: max(replies, default=0)])

    def check(self, model: Abilities) -> None:
        super().check(model)
        if self.needs_vision and not model.has_vision:
            raise RequestError(Code.INVALID_REQUEST, f"{self.name} {TAKES_NO_IMAGES}", "messages")
        if self.suffix is not None and not model.can_infill:
            message = f"suffix: {self.name} has no tokens for fill-in-the-middle."
            raise RequestError(Code.INVALID_REQUEST, message, "suffix")
        for prompt in self.prompts:
            if isinstance(prompt, list):
                _check_ids("prompt", prompt, model.vocab_size)


class TokenizeJob(PromptJob, frozen=True):
    """Text to ids, or ids to text."""

    kind = "tokenize"
    uses_engine = False


class GenerateJob(PromptJob, frozen=True, kw_only=True):
    """Choice `p * n + k` is the k-th reply to prompt `p`."""

    kind = "generate"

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

    @property
    def stored_format(self) -> int:
        has_window = self.sampling.repetition_window not in (None, -1)
        has_grammar = self.constraint is not None and self.constraint.kind == "grammar"
        return 2 if has_window or has_grammar or not self.adds_special_tokens else super().stored_format

    @property
    def choices_per_prompt(self) -> int:
        return self.n

    @property
    def num_choices(self) -> int:
        return self.n * (len(self.prompts) or 1)

    @property
    def work(self) -> int:
        # Clients that ask for the whole context seldom use it, so a limit counts only up to a long reply.
        reply = min(_USUAL_REPLY if self.max_tokens is None else self.max_tokens, 4 * _USUAL_REPLY)
        texts = sum(len(str(message["content"])) for message in self.messages) + sum(map(len, self.prompts))
        return self.num_choices * reply + texts // _CHARACTERS_READ_PER_TOKEN_MADE

    @property
    def is_bound(self) -> bool:
        """The whole reply has to follow a grammar, where a strict tool binds only its calls."""
        return bool(self.constraint) or self.tool_choice == "required"

    def check(self, model: Abilities) -> None:
        super().check(model)
        _check_ids("logit_bias", list(self.sampling.logit_bias), model.vocab_size)


class PoolJob(Job, frozen=True, kw_only=True):
    """Texts that are each pooled into one vector: an embedding, or a score against `query`."""

    format = 1

    prompts: list[str] = []
    query: str | None = None
    dimensions: int | None = None
    # None leaves it to the model's setting.
    truncate: bool | None = None
    # The most tokens of one input, the query and the special tokens included; and of one document alone.
    max_input_tokens: int | None = None
    max_document_tokens: int | None = None

    @property
    def stored_format(self) -> int:
        return 2 if self.max_input_tokens or self.max_document_tokens else self.format

    def may_be_cut(self, model_truncates: bool) -> bool:
        """Asking for a length is asking for truncation."""
        has_length = bool(self.max_input_tokens or self.max_document_tokens)
        return (has_length or model_truncates) if self.truncate is None else self.truncate

    @property
    def work(self) -> int:
        texts = sum(map(len, self.prompts)) + len(self.query or "") * len(self.prompts)
        return len(self.prompts) + texts // _CHARACTERS_READ_PER_TOKEN_MADE


class EmbedJob(PoolJob, frozen=True):
    kind = "embed"


class RerankJob(PoolJob, frozen=True):
    kind = "rerank"

    # None leaves it to the model.
    scale: ScoreScale | None = None

    @property
    def stored_format(self) -> int:
        return 2 if self.scale else super().stored_format


def newest_user_turn(roles: Sequence[str], *, is_continued: bool = False) -> int | None:
    """The place of the user's message that is to be answered, unless the model or a tool has spoken since."""
    before_reply = roles[:-1] if is_continued and roles[-1] == "assistant" else roles
    spoken = [index for index, role in enumerate(before_reply) if role not in ("system", "developer")]
    return spoken[-1] if spoken and roles[spoken[-1]] == "user" else None


def in_slices(ids: list[int]) -> Iterator[list[int]]:
    """A builtin that walks millions of ids in one call would keep every other thread waiting."""
    return (ids[start : start + _IDS_AT_ONCE] for start in range(0, len(ids), _IDS_AT_ONCE))


def _check_ids(field: str, ids: list[int], vocab_size: int) -> None:
    """An id outside the vocabulary would read outside the weights."""
    if not ids:
        return
    lowest, highest = min(map(min, in_slices(ids))), max(map(max, in_slices(ids)))
    if lowest < 0 or highest >= vocab_size:
        bad = lowest if lowest < 0 else highest
        message = f"{field} has the token id {bad}, but this model's ids run from 0 to {vocab_size - 1}."
        raise RequestError(Code.INVALID_REQUEST, message, field)
