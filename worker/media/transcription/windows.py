"""Divides a recording, at pauses, into the windows of up to 30 seconds that Whisper takes."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from faster_whisper.vad import VadOptions, get_speech_timestamps

from shared.media.transcription import Vad
from worker.media.transcription.audio import RATE, Samples

WINDOW = 30 * RATE
# A window is not ended at a pause before this, as a short one costs nearly as much as a full one.
_EARLIEST_CUT = 15 * RATE
_SHORTEST_SPEECH_MS = 90
_TARGET_PEAK, _MAX_GAIN = 0.5, 30


@dataclass(frozen=True)
class Window:
    """Places are counted in samples. One with no `speech` has no `samples`, and only moves the recording on."""

    start: int
    samples: Samples
    # The spans with speech in them, from `start`.
    speech: list[tuple[int, int]]
    # Where the search for the next window begins.
    end: int
    is_last: bool = False

    def rest(self, offset: int) -> "Window":
        speech = [(max(start - offset, 0), end - offset) for start, end in self.speech if end > offset]
        return Window(self.start + offset, self.samples[offset:], speech, self.end, self.is_last)


def split(pieces: Iterator[Samples], position: int, vad: Vad) -> Iterator[Window | None]:
    """From `position` on. None means only that some work was done, so that no one call takes long.

    A window depends on nothing before the last one's `end`, so a worker that takes over finds the same windows."""
    held, skipped = np.zeros(0, np.float32), 0
    while skipped < position:  # Seeking is not exact in most formats, and decoding is quick.
        held = _filled(held, pieces)
        if not (count := min(len(held), position - skipped)):
            break
        held, skipped = held[count:], skipped + count
        yield None
    while True:
        held = _filled(held, pieces)
        window = _first_window(held[:WINDOW], position, vad, is_all=len(held) <= WINDOW)
        yield window
        if window.is_last:
            return
        held, position = held[window.end - position :], window.end


def _filled(held: Samples, pieces: Iterator[Samples]) -> Samples:
    """With more than a window, unless the recording ends first."""
    parts, count = [held], len(held)
    while count <= WINDOW and (piece := next(pieces, None)) is not None:
        parts.append(piece)
        count += len(piece)
    return np.concatenate(parts)


def _first_window(samples: Samples, position: int, vad: Vad, *, is_all: bool) -> Window:
    samples = _amplified(np.nan_to_num(samples).clip(-8, 8))  # A file of floats may hold anything.
    speech, padding, size = _find_speech(samples, vad), vad.padding_ms * RATE // 1000, len(samples)
    if not speech:
        # A word that begins at the very end is too short to be noticed yet.
        return Window(position, samples[:0], [], position + (size if is_all else size - RATE), is_all)
    start = max(speech[0][0] - padding, 0)
    if start > 5 * RATE and not is_all:
        return Window(position, samples[:0], [], position + start)
    cut = size if is_all else _cut(samples, speech)
    speech = [(begin, min(end, cut)) for begin, end in speech if begin < cut]
    kept = samples[start : min(speech[-1][1] + padding, cut)]
    spans = [(begin - start, end - start) for begin, end in speech]
    return Window(position + start, kept, spans, position + cut, is_all)


def _amplified(samples: Samples) -> Samples:
    """The detector misses faint speech, and Whisper's words change with its level."""
    peak = float(np.abs(samples).max(initial=0))
    return samples * min(_TARGET_PEAK / peak, _MAX_GAIN) if 0 < peak < _TARGET_PEAK else samples


def _find_speech(samples: Samples, vad: Vad) -> list[tuple[int, int]]:
    if not samples.any():
        return []
    options = VadOptions(
        threshold=vad.threshold,
        min_speech_duration_ms=_SHORTEST_SPEECH_MS,
        min_silence_duration_ms=vad.silence_ms,
        speech_pad_ms=0,
    )
    return [(span["start"], span["end"]) for span in get_speech_timestamps(samples, options)]


def _cut(samples: Samples, speech: list[tuple[int, int]]) -> int:
    """In a pause, of which a long and late one is best; or else at the quietest moment near the end."""
    size = len(samples)
    pauses = [(before[1], after[0]) for before, after in pairwise([*speech, (size, size)])]
    if pauses := [(start, end) for start, end in pauses if start < end > _EARLIEST_CUT]:
        start, end = max(pauses, key=lambda pause: min(pause[1] - pause[0], RATE // 2) + pause[1] / 25)
        return max((start + end) // 2, end - RATE // 2)
    tenth = RATE // 10
    loudness = np.square(samples[-50 * tenth :]).reshape(50, tenth).sum(axis=1)
    return size - (50 - int(loudness.argmin())) * tenth + tenth // 2
