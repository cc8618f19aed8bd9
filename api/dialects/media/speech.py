"""Text to speech: OpenAI's `/v1/audio/speech`, LocalAI's and ElevenLabs' routes for the same, and a list of voices."""

import base64
import struct
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from fastapi import APIRouter, Query, Request
from pydantic import AliasChoices, BeforeValidator, Field, field_validator
from typing_extensions import TypedDict

from api.dialects.base import Context, Dialect, GenerationRequest, Schema, Seed, data_event, refusal
from api.dialects.media.streamed_file import StreamedFile
from api.gateway import Gateway
from api.http.access import api_key_of
from api.http.errors import ErrorBody, error_body
from api.http.exchange import preferences
from api.results import Result
from shared.chunks import Chunk
from shared.errors import Failure
from shared.jobs import Job
from shared.media.speech import MAX_CHARACTERS, SAMPLE_RATE, AudioFormat, Position, SpeakJob, Voices

# Some clients cannot read a line of over 64 KiB.
_BYTES_PER_EVENT = 30 * 1024
_WAV_HEADER = 44
# The eight bytes of a FLAC file that end with its number of samples.
_FLAC_LENGTH = slice(18, 26)

Text = Annotated[str, Field(max_length=MAX_CHARACTERS)]
VoiceName = Annotated[str, Field(max_length=256)]
SampleRate = Literal[8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000]


class VoiceId(Schema):
    id: VoiceName
    """The voice's name."""


class SpeechRequest(GenerationRequest):
    """Speak a text. This is OpenAI's speech API, and the reply is an audio file. `instructions` is accepted and has no
    effect."""

    input: Text
    """The text to speak."""
    voice: VoiceName | VoiceId = ""
    """One from `/v1/audio/voices`. Unset, or with one of OpenAI's names: the model's default."""
    response_format: AudioFormat = "mp3"
    """The kind of file. `pcm` is bare samples: mono, signed 16-bit and little-endian."""
    speed: float = Field(1, ge=0.25, le=4)
    """How fast to speak. The pitch stays the same."""
    stream: bool = False
    """Send the sound as it is made. Unset: true at `/v1/audio/speech`, unless the job is asynchronous. A streamed WAV
    or FLAC file has no length in its header."""
    stream_format: Literal["audio", "sse"] = "audio"
    """`audio` sends the file's bytes, and `sse` streams them as server-sent events, in base64."""
    sample_rate: Annotated[SampleRate, BeforeValidator(lambda rate: rate or SAMPLE_RATE)] = 24000
    """Samples a second. Opus takes only 8000, 12000, 16000, 24000 and 48000."""
    seed: Seed | None = None
    """The same seed gives the same sound again. It has no effect on Piper's voices."""

    streams_unasked: ClassVar[bool] = True

    @field_validator("input")
    @classmethod
    def _has_text(cls, text: str) -> str:
        if not text.strip():
            raise ValueError("There is no text to speak")
        return text

    @classmethod
    async def read(cls, http: Request, max_bytes: int) -> dict[str, Any]:
        body = await super().read(http, max_bytes)
        if body.get("stream_format") == "sse":
            return body | {"stream": True}
        if cls.streams_unasked and body.get("stream") is None:
            return body | {"stream": "respond-async" not in preferences(http.headers)}
        return body

    @classmethod
    async def parse(cls, body: dict[str, Any], context: Context) -> tuple[Self, dict[str, Any]]:
        """LocalAI's clients may name a Piper voice by its file."""
        request, body = await super().parse(body, context)
        if request.model.endswith(".onnx") and not await context.registry.find(request.model, context.api_key):
            cards = context.registry.cards_for(context.api_key)
            names = (name for name in cards if context.registry.card_of(name).get("voice_file") == request.model)
            request.model = next(names, request.model)
        return request, body

    def to_job(self, dialect: str) -> Job:
        if self.response_format == "opus" and 48000 % self.sample_rate:
            raise refusal("sample_rate", "Opus takes 8000, 12000, 16000, 24000 or 48000")
        return self._job_of(
            SpeakJob,
            dialect,
            self.seed,
            text=self.input,
            voice=(self.voice.id if isinstance(self.voice, VoiceId) else self.voice) or None,
            audio_format=self.response_format,
            sample_rate=self.sample_rate,
            speed=self.speed,
        )


def _as_localai_reads(given: object) -> object:
    return "opus" if given == "ogg" else given if given in get_args(AudioFormat) else "wav"


class LocalAiSpeechRequest(SpeechRequest):
    """Speak a text, as LocalAI does. `backend`, `language` and `params` are accepted and have no effect."""

    response_format: Annotated[AudioFormat, BeforeValidator(_as_localai_reads)] = "wav"
    """The kind of file. `ogg` means `opus`, and any unknown name means `wav`."""

    streams_unasked = False


class ElevenLabsSpeechRequest(LocalAiSpeechRequest):
    """Speak a text, as ElevenLabs does. The voice in the path overrides one in the body."""

    model: str = Field("", validation_alias=AliasChoices("model_id", "model"))
    """One of the names in `/v1/models`. It may be left out if only one model speaks."""
    input: Text = Field(validation_alias="text")
    """The text to speak."""


class SpeechUsage(TypedDict):
    input_tokens: int
    """One for every four characters of the text."""
    output_tokens: int
    """Ten for each second of sound."""
    total_tokens: int
    """The sum of the two."""


class SpeechEvent(TypedDict, total=False):
    type: Literal["speech.audio.delta", "speech.audio.done"]
    audio: str
    """The file's next bytes, in base64."""
    usage: SpeechUsage
    """In the last event: what the request counts as, in tokens."""


class SpeechReply(StreamedFile):
    def __init__(self, job_id: str, job: Job, request: SpeechRequest | None) -> None:
        super().__init__(job_id, job, request)
        assert isinstance(job, SpeakJob)
        self._format, self._request = job.audio_format, request
        self.file_type = "audio/mpeg" if self._format == "mp3" else f"audio/{self._format}"

    @property
    def is_raw(self) -> bool:
        return self._request is not None and self._request.stream_format == "audio"

    def whole(self, result: Result) -> bytes:
        """The header was written before the length was known, so that is filled in here."""
        file = bytearray().join(blob.data for blob in result.choices[0].blobs)
        if self._format == "wav":
            struct.pack_into("<I", file, 4, len(file) - 8)
            struct.pack_into("<I", file, _WAV_HEADER - 4, len(file) - _WAV_HEADER)
        elif self._format == "flac":
            fields = int.from_bytes(file[_FLAC_LENGTH]) | Position.after(result.choices).samples
            file[_FLAC_LENGTH] = fields.to_bytes(8)
        return bytes(file)

    def events(self, chunk: Chunk) -> list[bytes]:
        self.tally.count(chunk)
        audio = b"".join(blob.data for blob in chunk.blobs)
        pieces = (audio[start : start + _BYTES_PER_EVENT] for start in range(0, len(audio), _BYTES_PER_EVENT))
        return [data_event(SpeechEvent(type="speech.audio.delta", audio=base64.b64encode(p).decode())) for p in pieces]

    def end(self, error: Failure | None) -> bytes:
        if error:
            return data_event(error_body(error))
        tally = self.tally
        usage = SpeechUsage(
            input_tokens=tally.prompt_tokens, output_tokens=tally.completion_tokens, total_tokens=tally.total_tokens
        )
        return data_event(SpeechEvent(type="speech.audio.done", usage=usage))


class Voice(TypedDict):
    id: str
    """What a request's `voice` takes."""
    model: str
    """The model that has it."""
    default: bool
    """It speaks when a request names no voice."""


class VoiceList(TypedDict):
    object: Literal["list"]
    data: list[Voice]
    """The voices."""


def routes(gateway: Gateway) -> APIRouter:
    router, registry = APIRouter(tags=["Audio"], responses={"4XX": {"model": ErrorBody}}), gateway.registry

    @router.get("/v1/audio/voices")
    async def list_voices(
        request: Request, model: Annotated[str | None, Query(description="Only this model's.")] = None
    ) -> VoiceList:
        """List voices. A model's voices are known once a worker has loaded it."""
        await registry.refresh()
        api_key, found = api_key_of(request), list[Voice]()
        for name in [registry.name_of(model, api_key)] if model else registry.cards_for(api_key):
            if "voices" in (card := registry.card_of(name)):
                voices = Voices.of(card)
                found += [Voice(id=voice, model=name, default=voice == voices.default) for voice in voices.names]
        return {"object": "list", "data": found}

    return router


_dialect = partial(Dialect, tag="Audio")
DIALECTS = (
    _dialect("speech", "/v1/audio/speech", SpeechRequest, SpeechReply, bytes, SpeechEvent),
    _dialect("localai_tts", "/tts", LocalAiSpeechRequest, SpeechReply, bytes, SpeechEvent, ("/audio/speech",)),
    _dialect("elevenlabs_tts", "/v1/text-to-speech/{voice}", ElevenLabsSpeechRequest, SpeechReply, bytes),
)
