"""A text to speak, how far a worker has got with it, and the voices that a model has."""

import json
import re
from typing import Literal, NamedTuple

import msgspec

from shared.chunks import Delta
from shared.errors import Code, RequestError
from shared.jobs import Job

AudioFormat = Literal["mp3", "opus", "aac", "flac", "wav", "pcm"]

PIPER_VOICE = re.compile(
    r"(?P<language>[a-z]{2,3})_(?P<country>[A-Z]{2})-(?P<speaker>\w+)-(?P<quality>x_low|low|medium|high)"
)
MAX_CHARACTERS = 4096
# A character may take seconds to say, as an emoji's name does, so the text's length alone does not bound the file.
MAX_SECONDS = 1800
SAMPLE_RATE = 24_000
# What a key's limits count speech as.
CHARACTERS_PER_TOKEN, TOKENS_PER_SECOND = 4, 10
OPENAI_VOICES = tuple("alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse".split())
_CHARACTERS_PER_SECOND = 15
_MOST_NAMED = 20


class SpeakJob(Job, frozen=True, kw_only=True):
    kind = "speak"

    text: str
    # None leaves it to the model.
    voice: str | None = None
    audio_format: AudioFormat
    sample_rate: int = SAMPLE_RATE
    speed: float = 1.0

    @property
    def work(self) -> int:
        return len(self.text) * TOKENS_PER_SECOND // _CHARACTERS_PER_SECOND


class Position(msgspec.Struct, frozen=True):
    """All that another worker needs in order to go on with the same file. Each sentence's delta has one as a part."""

    characters: int = 0
    samples: int = 0
    ogg_pages: int = 0

    @classmethod
    def after(cls, deltas: list[Delta]) -> "Position":
        return msgspec.convert(deltas[-1].parts[-1], cls) if deltas else cls()


class Voices(NamedTuple):
    # In the order of the model's speaker ids.
    names: list[str]
    default: str

    @classmethod
    def of(cls, card: dict[str, str]) -> "Voices":
        return cls(json.loads(card["voices"]), card["default_voice"])

    @property
    def card_fields(self) -> dict[str, str]:
        return {"voices": json.dumps(self.names), "default_voice": self.default}

    def speaker_id(self, voice: str | None) -> int:
        """For a name, one of OpenAI's names, or a speaker's number."""
        if voice in self.names:
            return self.names.index(voice)
        if not voice or voice.lower() in (*OPENAI_VOICES, "default"):
            return self.names.index(self.default)
        if voice in map(str, range(len(self.names))):
            return int(voice)
        named = ", ".join(self.names[:_MOST_NAMED])
        more = ", and more that /v1/audio/voices lists" if self.names[_MOST_NAMED:] else ""
        message = f"voice: This model has no voice {voice!r}. It has {named}{more}."
        raise RequestError(Code.INVALID_REQUEST, message, "voice")
