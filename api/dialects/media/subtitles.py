"""A transcript's segments as SubRip, WebVTT or LRC."""

from shared.media.transcription import Segment


def as_srt(segments: list[Segment]) -> str:
    cues = (f"{_span(segment, ',')}\n{_line(segment).replace('-->', '->')}\n\n" for segment in segments)
    return "".join(f"{number}\n{cue}" for number, cue in enumerate(cues, 1))


def as_vtt(segments: list[Segment]) -> str:
    escapes = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
    return "WEBVTT\n\n" + "".join(f"{_span(one, '.')}\n{_line(one).translate(escapes)}\n\n" for one in segments)


def as_lrc(segments: list[Segment]) -> str:
    lines = []
    for segment in segments:
        minutes, hundredths = divmod(round(segment.start * 100), 6000)
        lines.append(f"[{minutes:02}:{hundredths / 100:05.2f}]{_line(segment)}\n")
    return "".join(lines)


def _line(segment: Segment) -> str:
    """A blank line would end the cue."""
    return " ".join(segment.text.split())


def _span(segment: Segment, point: str) -> str:
    return f"{_clock(segment.start, point)} --> {_clock(segment.end, point)}"


def _clock(seconds: float, point: str) -> str:
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"
