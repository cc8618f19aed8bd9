"""A request inside the engine."""

from array import array
from dataclasses import dataclass
from typing import Any

from worker.engine.lookup import PromptLookup
from worker.engine.protocol import Request, Score


@dataclass
class Tile:
    """A piece of an image, which the vision tower turns into the embeddings of the tokens from `start` to `end`."""

    start: int
    end: int
    digest: bytes
    inputs: dict[str, Any]
    # Held only while a step has ended inside the tile.
    embeddings: Any = None


class Sequence:
    def __init__(self, request: Request, tiles: list[Tile] | None = None) -> None:
        self.request = request
        self.tiles = tiles or []
        self.tokens = request.prompt + request.output
        self.pages = array("i")
        # Tokens whose keys and values are in `pages`.
        self.num_computed = 0
        self.num_shared_pages = 0
        # Prompt tokens that were found in the cache when it first ran.
        self.num_cached: int | None = None
        self.page_digests: list[bytes] = []
        self.prompt_scores: list[Score] = []
        self.is_scoring_prompt = request.score_prompt
        self.lookup = PromptLookup()

    @property
    def first_wanted(self) -> int:
        """The first position whose logits are still needed. Nothing from here on can come from the cache."""
        return len(self.prompt_scores) if self.is_scoring_prompt else len(self.tokens) - 1

    def beside_tokens(self, start: int, end: int) -> bytes:
        """All else that begins to shape keys and values between these positions: adapter, salt and images."""
        adapter = repr((self.request.adapter, self.request.salt)).encode() if start == 0 else b""
        return adapter + b"".join(tile.digest for tile in self.tiles if start <= tile.start < end)


@dataclass(frozen=True)
class Span:
    """The part of a sequence that one step computes: `tokens[start:end]`, then any guesses at what follows."""

    sequence: Sequence
    start: int
    end: int
    guesses: list[int]

    @property
    def ids(self) -> list[int]:
        return self.sequence.tokens[self.start : self.end] + self.guesses

    @property
    def wanted(self) -> range:
        """The positions whose logits are needed."""
        return range(max(self.start, self.sequence.first_wanted), self.end + len(self.guesses))
