"""Speaks one sentence in each step, for whichever listener would run out of sound first."""

import math
import re
import time
from collections.abc import Hashable
from typing import Protocol

import msgspec
import numpy as np

from shared.blobs import Blob
from shared.chunks import Delta
from shared.errors import Code, Failure
from shared.media.speech import MAX_SECONDS, TOKENS_PER_SECOND, Position, SpeakJob, Voices
from worker.engine.protocol import Engine, EngineInfo, Output, Request
from worker.media.speech.encoders import ENCODERS, Waveform, to_pcm
from worker.media.speech.sentences import first_sentence

# After each sentence. It also puts the joints between a lossy codec's runs in silence.
_PAUSE_SECONDS = 0.1
_CONTROLS_AND_SPACES = re.compile(r"[\x00-\x1f\x7f\s]+")
_TOO_LONG = Failure(Code.INVALID_REQUEST, f"input: It takes over {MAX_SECONDS // 60} minutes to say.", "input")


class Synthesizer(Protocol):
    info: EngineInfo
    voices: Voices
    sample_rate: int
    # In characters.
    longest_sentence: int

    def speak(self, sentence: str, speaker_id: int, seed: int) -> Waveform:
        """Mono, from -1 to 1. It is empty if there is nothing to say."""

    @property
    def progress(self) -> int:
        """Changes for as long as `speak` gets further."""


class _Speech:
    def __init__(self, job: SpeakJob, speaker_id: int, position: Position) -> None:
        self._job, self._speaker_id, self._position = job, speaker_id, position
        self._encoder = ENCODERS[job.audio_format](job, position)
        # When a listener who began at once will have heard all that has been made.
        self.deadline = time.monotonic()

    def next_sentence(self, synthesizer: Synthesizer) -> Delta | Failure:
        job, before, encoder = self._job, self._position, self._encoder
        sentence = first_sentence(job.text[before.characters :], synthesizer.longest_sentence)
        waveform = np.zeros(int(_PAUSE_SECONDS * synthesizer.sample_rate), np.float32)
        if words := _CONTROLS_AND_SPACES.sub(" ", sentence).strip():
            spoken = synthesizer.speak(words, self._speaker_id, (job.seed + before.characters) % 2**63)
            waveform = np.concatenate([spoken, waveform])
        pcm = to_pcm(waveform, synthesizer.sample_rate, job)
        if before.samples + len(pcm) > MAX_SECONDS * job.sample_rate:
            return _TOO_LONG
        characters = before.characters + len(sentence)
        is_last = characters == len(job.text)
        data = encoder.write(pcm if len(pcm) else np.zeros(1, np.int16), is_last=is_last)
        self._position = Position(characters, encoder.samples, encoder.ogg_pages)
        self.deadline += len(pcm) / job.sample_rate
        return Delta(
            0,
            blobs=[Blob.of(data)],
            parts=[msgspec.to_builtins(self._position)],
            units={"characters": len(sentence)},
            extra_tokens=self._tokens(self._position) - self._tokens(before),
            finish_reason="stop" if is_last else None,
        )

    def _tokens(self, position: Position) -> int:
        return math.ceil(position.samples * TOKENS_PER_SECOND / self._job.sample_rate)


class SpeechEngine(Engine):
    """A request's `media` is its job, its speaker's id, and the position to go on from."""

    def __init__(self, synthesizer: Synthesizer) -> None:
        self.info, self._synthesizer = synthesizer.info, synthesizer
        self._speeches: dict[Hashable, _Speech] = {}

    @property
    def progress(self) -> int:
        return self._synthesizer.progress

    def add(self, request: Request) -> None:
        proof = SpeakJob(model="", dialect="", created=0, seed=0, text="Hello.", audio_format="mp3"), 0, Position()
        self._speeches[request.id] = _Speech(*request.media or proof)

    def abort(self, request_id: Hashable) -> None:
        self._speeches.pop(request_id, None)

    def step(self) -> list[Output]:
        if not self._speeches:
            return []
        request_id, speech = min(self._speeches.items(), key=lambda item: item[1].deadline)
        made = speech.next_sentence(self._synthesizer)
        return [Output(request_id, [], error=made) if isinstance(made, Failure) else Output(request_id, [], media=made)]
