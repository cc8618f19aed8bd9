"""One request in the engine: the windows that it has read, and the deltas that they become, in order."""

import math
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass

import msgspec
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from shared.chunks import Delta
from shared.media.transcription import TOKENS_PER_SECOND, Passage, TranscribeJob, passages_in
from worker.media.transcription.audio import RATE, decode
from worker.media.transcription.whisper import Heard, Item, Options
from worker.media.transcription.windows import split


@dataclass(frozen=True)
class Admitted:
    """A job whose file has been checked, with the model's defaults filled in."""

    job: TranscribeJob
    seconds: float
    max_seconds: int
    languages: list[str]
    translate: bool
    prompt: list[int]

    def after(self, delivered: list[Delta]) -> "Recording":
        return Recording(self, delivered)


@dataclass
class Slot:
    """A window's place among its recording's deltas. It does not hold the samples."""

    end: int
    is_last: bool
    heard: Heard | None


class Recording:
    def __init__(self, admitted: Admitted, delivered: list[Delta]) -> None:
        job = admitted.job
        last = (passages_in([part for delta in delivered for part in delta.parts][-1:]) or [Passage(0)])[0]
        self._language = last.language
        self._counted_seconds = sum(delta.units.get("audio_seconds", 0) for delta in delivered)
        self._stated_seconds = math.ceil(admitted.seconds) + 1
        self._has_text = any(delta.text for delta in delivered)
        languages = [last.language] if last.language else admitted.languages
        self._options = Options(
            Future(),
            languages,
            admitted.translate,
            admitted.prompt,
            job.temperature,
            job.times_segments,
            job.times_words,
        )
        self._must_detect = len(languages) > 1
        if not self._must_detect:
            self._options.language.set_result(languages[0])
        self._pieces = decode(job.file.data, admitted.max_seconds)
        self._windows = split(self._pieces, round(last.end * RATE), job.vad)
        self._slots: deque[Slot] = deque()
        # Read, and waiting for a place in a batch.
        self.ready: deque[tuple[Item, Slot]] = deque()
        self.is_read = False

    def read(self) -> None:
        """Up to a window more. Raises RequestError if the file turns out to be unfit."""
        if not (window := next(self._windows)):
            return
        self._slots.append(slot := Slot(window.end, window.is_last, None if window.speech else Heard([], [])))
        if window.speech:
            self.ready.append((Item(window, self._options, self._must_detect), slot))
            self._must_detect = False
        self.is_read = window.is_last

    def deltas(self) -> Iterator[Delta]:
        """Those that no unfinished window comes before."""
        while self._slots and (heard := self._slots[0].heard) is not None:
            yield self._delta(self._slots.popleft(), heard)

    def close(self) -> None:
        self._pieces.close()

    def _delta(self, slot: Slot, heard: Heard) -> Delta:
        text = "".join(segment.text for segment in heard.segments)
        if text:
            self._language = self._options.language.result()
            text, self._has_text = text if self._has_text else text.lstrip(), True
        end, name = slot.end / RATE, LANGUAGES.get(self._language, "")
        passage = Passage(end, self._language, name, self._options.translate, heard.segments, heard.words)
        seconds = (math.ceil(end) if slot.is_last else int(end)) - self._counted_seconds
        # The prompt's tokens went by the length that the file states, which may be untrue.
        unstated = min(seconds, max(self._counted_seconds + seconds - self._stated_seconds, 0))
        self._counted_seconds += seconds
        return Delta(
            0,
            text=text,
            finish_reason="stop" if slot.is_last else None,
            extra_tokens=sum(len(segment.tokens) for segment in heard.segments) + unstated * TOKENS_PER_SECOND,
            parts=[msgspec.to_builtins(passage)],
            units={"audio_seconds": seconds} if seconds else {},
        )
