"""A job that turns a recording into text, and the records in its deltas' `parts`."""

from collections.abc import Iterable
from typing import Any

import msgspec

from shared.blobs import Blob
from shared.jobs import Job

# What a second of audio counts as, towards an API key's limits.
TOKENS_PER_SECOND = 10
# Of audio at 128 kbit/s. Only a worker can tell a recording's true length.
_USUAL_BYTES_PER_SECOND = 16_000


class Vad(msgspec.Struct, frozen=True, omit_defaults=True):
    """Voice activity detection: how speech is told from all else."""

    threshold: float = 0.35
    # How much is kept on each side of speech.
    padding_ms: int = 400
    # The shortest pause at which a recording may be divided.
    silence_ms: int = 100


class TranscribeJob(Job, frozen=True, kw_only=True):
    kind = "transcribe"
    makes_blobs = False

    file: Blob
    # One is the recording's language; several are those to choose among. None leaves it to the model.
    languages: list[str] = msgspec.field(default_factory=list)
    # Into English. None leaves it to the model's definition.
    translate: bool | None = None
    prompt: str = ""
    temperature: float = 0
    # Without these, a segment is a whole window.
    times_segments: bool = False
    times_words: bool = False
    vad: Vad = Vad()

    @property
    def work(self) -> int:
        return TOKENS_PER_SECOND * (1 + self.file.size // _USUAL_BYTES_PER_SECOND)


class Word(msgspec.Struct):
    word: str
    start: float
    end: float


class Segment(msgspec.Struct):
    """Times are seconds from the recording's start. `seek` is its window's start, in hundredths of a second."""

    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Passage(msgspec.Struct, omit_defaults=True):
    """All that was said since the passage before. A worker that takes over goes on from the last one's `end`."""

    # In seconds. The last passage ends where the recording does.
    end: float
    # As a code and as a name, such as "en" and "english". Both are empty until there has been speech.
    language: str = ""
    language_name: str = ""
    is_translated: bool = False
    segments: list[Segment] = []
    words: list[Word] = []


def passages_in(parts: Iterable[dict[str, Any]]) -> list[Passage]:
    return [msgspec.convert(part, Passage) for part in parts]
