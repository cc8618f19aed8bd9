"""Writes an audio file a sentence at a time, so that any worker can write the next.

No sample is held back between sentences. A lossy codec starts afresh for each and is flushed after it, which only
lengthens the pause between them. What does run through a whole file, its frame and page numbers, is in `Position`."""

import io
import struct
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, cast

import av
import numpy as np
from numpy.typing import NDArray

from shared.media.speech import AudioFormat, Position, SpeakJob
from worker.media.speech import ogg

Pcm = NDArray[np.int16]
Waveform = NDArray[np.float32]

_UNKNOWN_SIZE = 0xFFFFFFFF
_FLAC_BLOCK = 1152
# Opus counts time at this rate, whatever it was given, and each of its packets holds 20 ms.
_OPUS_RATE, _OPUS_PACKET = 48_000, 960
# Even the largest packets then fit in a page's 255 segments.
_PACKETS_PER_PAGE = 40


def to_pcm(waveform: Waveform, rate: int, job: SpeakJob) -> Pcm:
    """At the job's rate and speed. The pitch stays as it is."""
    graph = av.filter.Graph()
    graph.threads = 1
    # One atempo can at most halve the speed.
    tempos = [] if job.speed == 1 else [job.speed] if job.speed >= 0.5 else [0.5, job.speed * 2]
    graph.link_nodes(
        graph.add_abuffer(sample_rate=rate, format="flt", layout="mono", time_base=Fraction(1, rate)),
        *(graph.add("atempo", str(tempo)) for tempo in tempos),
        graph.add("aformat", f"sample_fmts=s16:sample_rates={job.sample_rate}"),
        graph.add("abuffersink"),
    ).configure()
    graph.push(_frame(waveform, "flt", rate))
    graph.push(None)
    pieces = [np.zeros(0, np.int16)]
    while True:
        try:
            pieces.append(cast(Pcm, cast(av.AudioFrame, graph.pull()).to_ndarray()[0]))
        except av.EOFError:
            return np.concatenate(pieces)


class Encoder:
    """By itself it writes raw PCM."""

    def __init__(self, job: SpeakJob, position: Position) -> None:
        self.samples, self.ogg_pages = position.samples, position.ogg_pages
        self._job, self._rate = job, job.sample_rate

    def write(self, pcm: Pcm, *, is_last: bool) -> bytes:
        """The file's next bytes. The first have its header, in which the length is unknown."""
        header = b"" if self.samples else self._header()
        self.samples += len(pcm)
        return header + self._encode(pcm, is_last)

    def _header(self) -> bytes:
        return b""

    def _encode(self, pcm: Pcm, is_last: bool) -> bytes:
        return pcm.astype("<i2").tobytes()

    def _open(self, name: str, sample_format: str, bit_rate: int = 0, **options: str) -> av.AudioCodecContext:
        codec = cast(av.AudioCodecContext, av.CodecContext.create(name, "w"))
        codec.sample_rate, codec.layout, codec.format = self._rate, "mono", sample_format
        codec.bit_rate, codec.options = bit_rate, options
        codec.open()
        return codec

    def _packets(self, codec: av.AudioCodecContext, pcm: Pcm) -> "list[av.Packet[Any]]":
        return [*codec.encode(_frame(pcm, "s16", self._rate)), *codec.encode(None)]


class Wav(Encoder):
    def _header(self) -> bytes:
        layout = struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 1, self._rate, self._rate * 2, 2, 16)
        size = struct.pack("<I", _UNKNOWN_SIZE)
        return b"RIFF" + size + b"WAVE" + layout + b"data" + size


class Mp3(Encoder):
    """At a constant bit rate, so that players can tell its length from its size."""

    def _encode(self, pcm: Pcm, is_last: bool) -> bytes:
        return _joined(self._packets(self._open("libmp3lame", "s16p", 64_000), pcm))


class Aac(Encoder):
    def _encode(self, pcm: Pcm, is_last: bool) -> bytes:
        file = io.BytesIO()
        with av.open(file, "w", format="adts") as container:
            stream = container.add_stream("aac", self._rate, layout="mono")
            stream.bit_rate = min(64_000, self._rate * 4)
            container.mux(self._packets(stream.codec_context, pcm))
        return file.getvalue()


class Flac(Encoder):
    """Its frames are independent, but numbered. So one codec writes them all, and catches up by encoding silence."""

    def __init__(self, job: SpeakJob, position: Position) -> None:
        super().__init__(job, position)
        self._codec = self._open("flac", "s16", frame_size=str(_FLAC_BLOCK))
        silence = np.zeros(256 * _FLAC_BLOCK, np.int16)
        for start in range(0, self.samples, len(silence)):
            self._encode(silence[: self.samples - start], False)

    def write(self, pcm: Pcm, *, is_last: bool) -> bytes:
        return super().write(np.pad(pcm, (0, -len(pcm) % _FLAC_BLOCK)), is_last=is_last)

    def _header(self) -> bytes:
        stream_info = self._codec.extradata or b""
        return b"fLaC\x80" + len(stream_info).to_bytes(3, "big") + stream_info

    def _encode(self, pcm: Pcm, is_last: bool) -> bytes:
        return _joined(self._codec.encode(_frame(pcm, "s16", self._rate)))


class Opus(Encoder):
    """One logical stream (RFC 7845), since many players stop after the first of a chain."""

    def write(self, pcm: Pcm, *, is_last: bool) -> bytes:
        codec, pages = self._open("libopus", "s16", 48_000), []
        if not self.samples:
            tags = b"OpusTags" + struct.pack("<I5sI", 5, b"Baton", 0)
            pages += [self._page([codec.extradata or b""], ogg.FIRST), self._page([tags])]
        packets = list(map(bytes, self._packets(codec, pcm)))
        while packets:
            held, packets = packets[:_PACKETS_PER_PAGE], packets[_PACKETS_PER_PAGE:]
            self.samples += len(held) * _OPUS_PACKET * self._rate // _OPUS_RATE
            pages.append(self._page(held, ogg.LAST if is_last and not packets else 0))
        return b"".join(pages)

    def _page(self, packets: list[bytes], flags: int = 0) -> bytes:
        self.ogg_pages += 1
        granule = self.samples * _OPUS_RATE // self._rate
        return ogg.page(packets, self._job.seed % 2**31, self.ogg_pages - 1, granule, flags)


ENCODERS: dict[AudioFormat, type[Encoder]] = {
    "pcm": Encoder,
    "wav": Wav,
    "mp3": Mp3,
    "aac": Aac,
    "flac": Flac,
    "opus": Opus,
}


def _frame(samples: Pcm | Waveform, sample_format: str, rate: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(samples.reshape(1, -1), format=sample_format, layout="mono")
    frame.sample_rate = rate
    return frame


def _joined(packets: "Iterable[av.Packet[Any]]") -> bytes:
    return b"".join(map(bytes, packets))
