"""OpenAI's /v1/audio/transcriptions and /v1/audio/translations, with LocalAI's additions."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec
from pydantic import BaseModel, ConfigDict, Field

from api.dialects.base import Dialect, FormRequest, Schema, StreamedReply, Upload, data_event, refusal
from api.dialects.media.subtitles import as_lrc, as_srt, as_vtt
from api.http.errors import error_body
from api.results import Result
from shared.chunks import Chunk
from shared.errors import Failure
from shared.jobs import Job
from shared.media.transcription import Passage, TranscribeJob, Vad, passages_in
from shared.settings import GatewaySettings

_SUBTITLES = {"srt": as_srt, "vtt": as_vtt, "lrc": as_lrc}
_NO = ("", "false", "False", "0")

Phrase = Annotated[str, Field(max_length=256)]


class ServerVad(Schema):
    model_config = ConfigDict(strict=False)

    type: Literal["server_vad"]
    threshold: float = Field(Vad().threshold, gt=0, lt=1)
    """How sure the detector must be that a sound is speech. A higher value finds less."""
    prefix_padding_ms: int = Field(Vad().padding_ms, ge=0, le=5000)
    """Milliseconds of sound to keep on each side of speech."""
    silence_duration_ms: int = Field(Vad().silence_ms, ge=0, le=10_000)
    """The shortest pause to divide the recording at, in milliseconds."""


class TranscriptionRequest(FormRequest):
    """Transcribe a recording. This is OpenAI's transcription API. Send a form."""

    stream: bool = False
    """Send the text as server-sent events, as it is made. The format must be `json` or `text`."""
    file: Upload
    """The recording: FLAC, M4A, MP3, Ogg, WAV, WebM or another common format, or a video."""
    language: Phrase = ""
    """The language that is spoken: a code such as `de`, or a name. Unset: it is detected."""
    languages: list[Phrase] = []
    """In place of `language`: those to choose among."""
    prompt: str = Field("", max_length=32_768)
    """Text in the style and with the spellings that are wanted."""
    keywords: list[Phrase] = []
    """Words to spell as they are given here. They are added to the prompt."""
    temperature: float = Field(0, ge=0, le=1)
    """How random the text is. At 0, a passage that comes out badly is tried again at a higher one."""
    response_format: Literal["json", "text", "srt", "vtt", "lrc", "verbose_json"] = "json"
    """`json` and `text` give the text, `verbose_json` adds times, and the others are subtitles."""
    timestamp_granularities: list[Literal["segment", "word"]] = []
    """`word` adds each word's times to `verbose_json`, which always has the segments'."""
    chunking_strategy: ServerVad | Literal["auto"] = "auto"
    """How speech is told from silence. `auto` takes the defaults of `server_vad`."""
    translate: bool | None = None
    """Give the text in English."""

    max_files = 5  # So that speakers' samples are refused by name.
    not_honoured: ClassVar[dict[str, tuple[object, ...]]] = {
        "diarize": _NO,
        "include": (),
        "known_speaker_names": (),
        "known_speaker_references": (),
    }

    @classmethod
    def size_limit(cls, settings: GatewaySettings) -> int:
        return settings.max_audio_bytes

    def to_job(self, dialect: str) -> Job:
        form, strategy = self.response_format, self.chunking_strategy
        if not self.file.size:
            raise refusal("file", "It is empty")
        if self.language and self.languages:
            raise refusal("languages", "Give either this or language")
        if "word" in self.timestamp_granularities and form != "verbose_json":
            raise refusal("timestamp_granularities", "Times of words need response_format verbose_json")
        if self.stream and form not in ("json", "text"):
            raise refusal("stream", f"A stream has only text, so response_format cannot be {form}")
        vad = Vad()
        if isinstance(strategy, ServerVad):
            vad = Vad(strategy.threshold, strategy.prefix_padding_ms, strategy.silence_duration_ms)
        return self._job_of(
            TranscribeJob,
            dialect,
            file=self.file,
            languages=[self.language] if self.language else self.languages,
            translate=self.translate,
            prompt=f"{self.prompt} {', '.join(self.keywords)}".strip(),
            temperature=self.temperature,
            times_segments=form not in ("json", "text"),
            times_words="word" in self.timestamp_granularities,
            vad=vad,
            rendering={"format": form},
        )


class TranslationRequest(TranscriptionRequest):
    """Translate a recording into English. The fields are those of a transcription, and `translate` cannot be false."""

    def to_job(self, dialect: str) -> Job:
        if self.translate is False:
            raise refusal("translate", "This route always translates; use /v1/audio/transcriptions")
        return msgspec.structs.replace(super().to_job(dialect), translate=True)


class Transcription(BaseModel):
    """`verbose_json` has all of these. The formats that are not JSON are plain text."""

    text: str
    """All that was said."""
    usage: dict[str, Any]
    """The `seconds` of sound that the request counts as."""
    languages: list[dict[str, str]] | None = None
    """In `json`: the `code` of the language that was spoken."""
    task: Literal["transcribe", "translate"] | None = None
    """Whether the text was translated."""
    language: str | None = None
    """The name of the text's language."""
    duration: float | None = None
    """The recording's length, in seconds."""
    segments: list[dict[str, Any]] | None = None
    """The text in pieces, each with its `start` and `end` in seconds."""
    words: list[dict[str, Any]] | None = None
    """Each word with its times, if the request asked for them."""


class TranscriptEvent(BaseModel):
    type: Literal["transcript.text.delta", "transcript.text.done"]
    delta: str | None = None
    """What is new since the last event."""
    text: str | None = None
    """In the last event: all the text."""
    languages: list[dict[str, str]] | None = None
    """In the last event: the `code` of the language that was spoken."""
    usage: dict[str, Any] | None = None
    """In the last event: the tokens that the request used."""


class TranscriptionReply(StreamedReply):
    def __init__(self, job_id: str, job: Job, request: Any) -> None:
        super().__init__(job_id, job, request)
        self._format = job.rendering["format"]
        self.file_type = f"text/{'vtt' if self._format == 'vtt' else 'plain'}; charset=utf-8"
        self._texts: list[str] = []
        self._last = Passage(0)

    def whole(self, result: Result) -> object:
        (choice,) = result.choices
        if self._format == "text":
            return f"{choice.text}\n".encode()
        passages = passages_in(choice.parts)
        segments, last = [segment for passage in passages for segment in passage.segments], passages[-1]
        if self._format in _SUBTITLES:
            return _SUBTITLES[self._format](segments).encode()
        usage = {"type": "duration", "seconds": result.tally.units.get("audio_seconds", 0)}
        if self._format == "json":
            return {"text": choice.text, "languages": _languages(last), "usage": usage}
        assert isinstance(self.job, TranscribeJob)
        words = [word for passage in passages for word in passage.words]
        return {
            "task": "translate" if last.is_translated else "transcribe",
            "language": "english" if last.is_translated else last.language_name,
            "duration": last.end,
            "text": choice.text,
            "segments": [{"id": number} | msgspec.structs.asdict(one) for number, one in enumerate(segments)],
            **({"words": msgspec.to_builtins(words)} if self.job.times_words else {}),
            "usage": usage,
        }

    def events(self, chunk: Chunk) -> list[bytes]:
        self.tally.count(chunk)
        events: list[dict[str, Any]] = []
        for delta in chunk.choices:
            self._last = passages_in(delta.parts[-1:])[0]
            if delta.text:
                self._texts.append(delta.text)
                events.append({"type": "transcript.text.delta", "delta": delta.text})
        if chunk.done and not chunk.error:
            tally = self.tally
            usage = {
                "type": "tokens",
                "input_tokens": tally.prompt_tokens,
                "output_tokens": tally.completion_tokens,
                "total_tokens": tally.total_tokens,
            }
            text, languages = "".join(self._texts), _languages(self._last)
            events.append({"type": "transcript.text.done", "text": text, "languages": languages, "usage": usage})
        return [data_event(event) for event in events]

    def end(self, error: Failure | None) -> bytes:
        return (data_event(error_body(error)) if error else b"") + b"data: [DONE]\n\n"


def _languages(last: Passage) -> list[dict[str, str]]:
    return [{"code": last.language}] if last.language else []


DIALECTS = tuple(
    Dialect(
        name,
        f"/v1{path}",
        request,
        TranscriptionReply,
        Transcription,
        TranscriptEvent,
        other_paths=(path,),
        tag="Audio",
    )
    for name, path, request in (
        ("transcription", "/audio/transcriptions", TranscriptionRequest),
        ("translation", "/audio/translations", TranslationRequest),
    )
)
