"""A request inside the engine."""

import hashlib
from array import array
from dataclasses import dataclass
from typing import Any

from worker.engine.batching.speculation import PromptLookup
from worker.engine.protocol import Request, Score

# In place of a slot of recurrent state: start from zeros, or keep nothing.
NO_STATE = -1
# A chat template may end a prompt with this many tokens that the next turn leaves out, as Qwen3.5's does with <think>.
PROMPT_TAIL = 8


@dataclass
class Tile:
    """A piece of an image, which the vision tower turns into the embeddings of the tokens from `start` to `end`."""

    start: int
    end: int
    digest: bytes
    inputs: dict[str, Any]
    # Held only until a step has reached its end.
    embeddings: Any = None
    # Its tokens see one another in both directions, so a step that reaches it must go on to its end.
    is_bidirectional: bool = False
    # The rows and columns of its tokens, where a position has coordinates.
    grid: tuple[int, int] | None = None


class Sequence:
    def __init__(self, request: Request, tiles: list[Tile] | None = None) -> None:
        self.request = request
        self.tiles = tiles or []
        self.tokens = request.prompt + request.output
        self.pages = array("i")
        # If layers with a window have pages of their own: as long as `pages`. Those behind the window are not held.
        self.window_pages = array("i")
        # Tokens whose keys and values are in `pages`.
        self.num_computed = 0
        self.num_shared_pages = 0
        # Prompt tokens that were found in the cache when it first ran.
        self.num_cached: int | None = None
        self._page_digests: list[bytes] = []
        self.prompt_scores: list[Score] = []
        self.is_scoring_prompt = request.score_prompt
        self.lookup = PromptLookup()
        # While its next token is drawn on the device but not yet seen here: its row among that step's draws.
        self.pending_row: int | None = None
        self.is_aborted = False

    @property
    def length(self) -> int:
        """Its tokens, with any that is pending."""
        return len(self.tokens) + (self.pending_row is not None)

    @property
    def first_wanted(self) -> int:
        """The first position whose logits are still needed. Nothing from here on can come from the cache."""
        return len(self.prompt_scores) if self.is_scoring_prompt else self.length - 1

    def step_end(self, end: int) -> int:
        """Where a step stops that would stop at `end`: never inside a tile whose tokens see ahead."""
        for tile in self.tiles:
            if tile.is_bidirectional and tile.start < end < tile.end:
                return tile.end
        return end

    def digest(self, page: int, page_size: int) -> bytes:
        """A hash of all that decides a full page: the tokens up to its end, their images, the adapter and the salt."""
        digests = self._page_digests
        while len(digests) <= page:
            start, end = len(digests) * page_size, (len(digests) + 1) * page_size
            previous = digests[-1] if digests else bytes(16)
            tokens = array("i", self.tokens[start:end]).tobytes()
            adapter = b"" if digests else repr((self.request.adapter, self.request.salt)).encode()
            images = b"".join(tile.digest for tile in self.tiles if start <= tile.start < end)
            # A collision would give one request another's context, so the hash is a cryptographic one.
            digests.append(hashlib.blake2b(previous + tokens + adapter + images, digest_size=16).digest())
        return digests[page]


class Span:
    """The part of a sequence that one step computes: `tokens[start:end]`, then any draft tokens."""

    __slots__ = ("draft", "end", "sequence", "start", "state_read", "state_writes", "wanted")

    def __init__(self, sequence: Sequence, start: int, end: int) -> None:
        self.sequence, self.start, self.end = sequence, start, end
        self.draft: list[int] = []
        # The positions whose logits are needed.
        self.wanted = range(max(start, sequence.first_wanted), end)
        # The slot that holds the recurrent state before `start`.
        self.state_read = NO_STATE
        # By a token's position, the slot in which to keep the state after it.
        self.state_writes: dict[int, int] = {}

    def set_draft(self, tokens: list[int]) -> None:
        self.draft, self.wanted = tokens, range(self.wanted.start, self.end + len(tokens))
