"""Turns the tokens that Whisper wrote for a window into segments and words, with their times."""

import unicodedata
import zlib
from dataclasses import dataclass
from itertools import groupby

from faster_whisper.tokenizer import Tokenizer

from shared.media.transcription import Segment, Word
from worker.media.transcription.audio import RATE
from worker.media.transcription.windows import Window

# Whisper's times are in steps of this many samples.
TICK = RATE // 50
_WRITTEN_WITHOUT_SPACES = {"ja", "lo", "my", "th", "yue", "zh"}


@dataclass(frozen=True)
class Hypothesis:
    """One attempt at a window."""

    tokens: list[int]
    text: str
    temperature: float
    avg_logprob: float
    no_speech_prob: float

    @property
    def compression_ratio(self) -> float:
        return len(data := self.text.encode()) / len(zlib.compress(data))

    # The thresholds are those of Whisper's paper.
    @property
    def is_repetitive(self) -> bool:
        return self.compression_ratio > 2.4

    @property
    def is_unsure(self) -> bool:
        return self.avg_logprob < -1

    @property
    def is_silence(self) -> bool:
        return self.is_unsure and self.no_speech_prob > 0.6


@dataclass(frozen=True)
class Span:
    """Text between two timestamps, in samples from its window's start. It has no `end` if Whisper wrote none."""

    start: int
    end: int | None
    tokens: list[int]


def spans_of(tokens: list[int], tokenizer: Tokenizer) -> list[Span]:
    spans: list[Span] = []
    time, text = 0, list[int]()
    for is_time, group in groupby(tokens, lambda token: token >= tokenizer.timestamp_begin):
        if not is_time:
            text = [token for token in group if token < tokenizer.eot]
            continue
        times = [(token - tokenizer.timestamp_begin) * TICK for token in group]
        if text:
            spans.append(Span(time, times[0], text))
        time, text = times[-1], []
    return [*spans, Span(time, None, text)] if text else spans


def finished(spans: list[Span], window: Window) -> tuple[list[Span], Window | None]:
    """Whisper may stop early, and leave what follows to its next window. This gives the spans to keep, and the rest."""
    ends = [span.end for span in spans if span.end and span.end >= RATE]
    if not ends or sum(end - start for start, end in window.rest(ends[-1]).speech) <= RATE:
        return spans, None
    # A segment may end inside a word, so the rest begins at a pause if a recent one ended there.
    margin = RATE // 5
    in_pauses = [end for end in ends if not any(start + margin < end < stop - margin for start, stop in window.speech)]
    cut = in_pauses[-1] if in_pauses and ends[-1] - in_pauses[-1] < 15 * RATE else ends[-1]
    return [span for span in spans if span.end and span.end <= cut], window.rest(cut)


def segments_of(spans: list[Span], hypothesis: Hypothesis, window: Window, tokenizer: Tokenizer) -> list[Segment]:
    """Without any that lie where nobody spoke, which Whisper has made up."""
    segments, size = [], len(window.samples)
    for span in spans:
        start, end = span.start, min(size if span.end is None else span.end, size)
        stops = [stop for begin, stop in window.speech if begin - RATE // 2 < end and start < stop]
        if stops and (text := tokenizer.decode(span.tokens)).strip():
            end = min(end, stops[-1] + RATE // 2)  # Or a subtitle would stay up through the pause that follows.
            segment = Segment(
                seek=window.start * 100 // RATE,
                start=_seconds(window, start),
                end=_seconds(window, max(start, end)),
                text=text,
                tokens=span.tokens,
                temperature=hypothesis.temperature,
                avg_logprob=round(hypothesis.avg_logprob, 4),
                compression_ratio=round(hypothesis.compression_ratio, 4),
                no_speech_prob=round(hypothesis.no_speech_prob, 4),
            )
            segments.append(segment)
    return segments


def words_of(tokens: list[int], alignment: list[tuple[int, int]], window: Window, tokenizer: Tokenizer) -> list[Word]:
    """`alignment` is a path through (token, tick), which has one more token for the end."""
    begins = {token: tick * TICK for token, tick in reversed(alignment)}
    last, has_spaces = len(window.samples), tokenizer.language_code not in _WRITTEN_WITHOUT_SPACES
    found: list[tuple[str, int, int]] = []
    place = 0
    for text, own in zip(*tokenizer.split_tokens_on_unicode(tokens), strict=True):
        start, end = begins.get(place, last), begins.get(place := place + len(own), last)
        if found and has_spaces and not text.startswith(" "):
            before, start, ended = found.pop()
            text, end = before + text, end if _bare(text) else ended
        found.append((text, start, end))
    timed = [(word, _within_speech(start, end, window)) for text, start, end in found if (word := _bare(text))]
    return [Word(word, _seconds(window, start), _seconds(window, end)) for word, (start, end) in timed]


def _within_speech(start: int, end: int, window: Window) -> tuple[int, int]:
    """The alignment gives every pause to a word beside it, so a word is cut to the speech that it overlaps most."""
    overlaps = [(max(start, begin), min(end, stop)) for begin, stop in window.speech if begin < end and start < stop]
    return max(overlaps, key=lambda span: span[1] - span[0], default=(start, end))


def _bare(text: str) -> str:
    """Without the spaces and punctuation around it."""
    marks = "".join(one for one in text if unicodedata.category(one)[0] in "PZ" and one not in "%#&@")
    return text.strip().strip(marks)


def _seconds(window: Window, offset: int) -> float:
    # Rounded down, so that nothing ends after the recording does.
    return (window.start + min(offset, len(window.samples))) * 100 // RATE / 100
