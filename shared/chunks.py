"""What a job produces: a numbered chain of chunks, each of which proves what came before it."""

import zlib
from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from typing import Any, Literal, NamedTuple

import msgspec

from shared.blobs import Blob, decode_blob, encode_blob
from shared.errors import Failure

FinishReason = Literal["stop", "length", "tool_calls"]
# Usage beside tokens: of audio that was heard, text that was spoken, and images that were drawn.
UNITS = ("audio_seconds", "characters", "images")


class Candidate(msgspec.Struct, array_like=True, gc=False):
    """A token's bytes, which may be part of a character, and its log-probability (None for a prompt's first)."""

    piece: bytes
    logprob: float | None


class TokenScore(msgspec.Struct):
    token: Candidate
    top: list[Candidate]
    offset: int


class CallPart(msgspec.Struct, omit_defaults=True):
    """Some of a choice's index-th tool call. Only the first part has its name."""

    index: int
    name: str = ""
    arguments: str = ""


class Delta(msgspec.Struct, omit_defaults=True):
    """What one choice gained. `ids` may be ahead of `text`, which waits for whole characters and for stop strings."""

    index: int
    ids: list[int] = []
    text: str = ""
    scores: list[TokenScore] = []
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0
    # An embedding, or a reranker's one score, as little-endian float32.
    vector: bytes = b""
    reasoning: str = ""
    reasoning_tokens: int = 0
    calls: list[CallPart] = []
    # The stop string that ended it.
    stop: str | None = None
    # For a kind whose output is not tokens: that output, and the completion tokens that it counts as.
    blobs: list[Blob] = []
    extra_tokens: int = 0
    # What else such a kind has to say, in records of its own: segments, progress, where to go on from.
    parts: list[dict[str, Any]] = []
    # What it adds to the usage in its own units, by their names in UNITS.
    units: dict[str, int] = {}
    # Of a timed job: nanoseconds since its previous delta on this worker, spent on prompts or on the reply.
    prefill_ns: int = 0
    decode_ns: int = 0

    def without_data(self) -> "Delta":
        """As the log holds it."""
        return msgspec.structs.replace(self, blobs=[Blob(blob.sha256, blob.size) for blob in self.blobs])


class Acceptance(msgspec.Struct, omit_defaults=True):
    """A worker has read the prompt and will run it. Each worker that takes the job over sends its own."""

    worker: str
    fingerprint: str
    prompt_tokens: int
    context_length: int = 0
    # In milliseconds by Redis's clock: when the job was queued or last had a token, and when this worker took it.
    queued_at: int = 0
    claimed_at: int = 0
    # How much of the time between them the model took to load.
    load_ms: int = 0


class Head(NamedTuple):
    """The end of a chain of chunks."""

    seq: int = 0
    checksum: int = 0

    def after(self, choices: list[Delta]) -> "Head":
        checksum = self.checksum
        for delta in choices:
            checksum = zlib.crc32(encode((delta.index, delta.ids, delta.text, delta.finish_reason)), checksum)
            for blob in delta.blobs:
                checksum = zlib.crc32(blob.sha256.encode(), checksum)
            if delta.parts:
                checksum = zlib.crc32(encode(delta.parts), checksum)
        return Head(self.seq + 1, checksum)


class Chunk(msgspec.Struct, omit_defaults=True):
    seq: int
    checksum: int
    accepted: Acceptance | None = None
    choices: list[Delta] = []
    error: Failure | None = None
    done: bool = False
    # Of the model that made `choices`. The checksum leaves out `accepted`, so a reader may hold one that Redis lost.
    fingerprint: str | None = None
    # Of a last chunk: when it was made, in seconds, so that every gateway reports the same time.
    ended_at: int | None = None
    # Of a worker's first chunk with output, and of its last: when it was made, in milliseconds by Redis's clock.
    made_at: int | None = None

    @property
    def head(self) -> Head:
        return Head(self.seq, self.checksum)

    @property
    def blobs(self) -> list[Blob]:
        return [blob for delta in self.choices for blob in delta.blobs]

    @property
    def outcome(self) -> str | None:
        """Of a last chunk: `completed`, or its error's code."""
        return self.error.code if self.error else "completed" if self.done else None


class Tally:
    """Counts a job's tokens from its chunks, so that each is counted once however many workers had a part."""

    def __init__(self, choices_per_prompt: int) -> None:
        self.prompt_tokens = self.completion_tokens = self.cached_tokens = self.reasoning_tokens = 0
        self.context_length = self.prefill_ns = self.decode_ns = 0
        self.ended_at: int | None = None
        self.has_older_worker = False
        self.units: dict[str, int] = {}
        self._choices_per_prompt = choices_per_prompt

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def count(self, chunk: Chunk) -> None:
        self.ended_at = chunk.ended_at
        if chunk.accepted:
            self.prompt_tokens, self.context_length = chunk.accepted.prompt_tokens, chunk.accepted.context_length
            self.has_older_worker |= not chunk.accepted.claimed_at
        for delta in chunk.choices:
            self.completion_tokens += len(delta.ids) + delta.extra_tokens
            self.reasoning_tokens += delta.reasoning_tokens
            if delta.units:
                self.units = dict(Counter(self.units) + Counter(delta.units))
            self.prefill_ns += delta.prefill_ns
            self.decode_ns += delta.decode_ns
            if delta.index % self._choices_per_prompt == 0:  # A prompt counts once, whatever its number of choices.
                self.cached_tokens += delta.cached_tokens


encode = msgspec.json.Encoder(enc_hook=encode_blob).encode
decode_chunk = msgspec.json.Decoder(Chunk, dec_hook=decode_blob).decode


def merge(deltas: Iterable[Delta]) -> list[Delta]:
    """Join consecutive deltas into one for each choice, in the choices' order."""
    groups: dict[int, list[Delta]] = {}
    for delta in deltas:
        groups.setdefault(delta.index, []).append(delta)
    return [_join(groups[index]) for index in sorted(groups)]


def _join(deltas: list[Delta]) -> Delta:
    if len(deltas) == 1:
        return deltas[0]
    return Delta(
        index=deltas[0].index,
        ids=[token for delta in deltas for token in delta.ids],
        text="".join(delta.text for delta in deltas),
        scores=[score for delta in deltas for score in delta.scores],
        finish_reason=deltas[-1].finish_reason,
        cached_tokens=deltas[0].cached_tokens,
        vector=deltas[-1].vector,
        reasoning="".join(delta.reasoning for delta in deltas),
        reasoning_tokens=sum(delta.reasoning_tokens for delta in deltas),
        calls=join_calls(part for delta in deltas for part in delta.calls),
        stop=deltas[-1].stop,
        blobs=[blob for delta in deltas for blob in delta.blobs],
        extra_tokens=sum(delta.extra_tokens for delta in deltas),
        parts=[part for delta in deltas for part in delta.parts],
        units=dict(sum((Counter(delta.units) for delta in deltas if delta.units), Counter[str]())),
        prefill_ns=sum(delta.prefill_ns for delta in deltas),
        decode_ns=sum(delta.decode_ns for delta in deltas),
    )


def join_calls(parts: Iterable[CallPart]) -> list[CallPart]:
    """One part for each call."""
    groups = [list(group) for _, group in groupby(parts, key=lambda part: part.index)]
    return [CallPart(group[0].index, group[0].name, "".join(part.arguments for part in group)) for group in groups]
