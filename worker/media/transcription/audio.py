"""Reads an uploaded file with PyAV: checks it, measures it, and decodes it a little at a time."""

import io
import re
from collections.abc import Generator, Iterator
from functools import cache
from itertools import islice
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from shared.errors import Code, RequestError

Samples = NDArray[np.float32]

RATE = 16_000
# Each of these holds its own sound. Playlists and scripts (hls, dash, concat) name other files, and so are not here.
_DEMUXERS = "aac,ac3,aiff,amr,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav,wv"
_KNOWN_START = re.compile(rb"RIFF....(WAVE|AVI )|fLaC|OggS|ID3|\x1a\x45\xdf\xa3|....ftyp|FORM....AIF", re.DOTALL)
# The length that these give is their writer's. For the rest it is FFmpeg's guess, or there is none.
_STATE_THEIR_LENGTH = {"aiff", "flac", "matroska", "mov"}
# A program that writes WAV to a pipe cannot know its size, and puts a number at least this large.
_UNKNOWN_WAV_SIZE = 0x7FFF0000
# At a lower rate, one packet would be resampled into minutes of sound.
_RATES = range(1000, 768_001)
# PyAV decodes a whole packet at once, and a few bytes of silence can stand for megabytes. So a packet may be only as
# large as real ones are, a FLAC packet may hold only so many starts of frames, and a frame only so many samples.
_LARGEST_PACKETS = {"pcm": 2**22, "adpcm": 2**20, "flac": 2**21, "alac": 2**20, "wavpack": 2**20}
_LARGEST_OTHER_PACKET = 2**15
_MOST_FLAC_FRAMES, _MOST_SAMPLES = 48, 2**22
# Each packet takes time, with or without sound in it. These allow for an hour of video that has none.
_PACKETS_A_SECOND, _SPARE_PACKETS, _MOST_PACKETS = 1500, 100_000, 5_000_000
# When it writes floats, FFmpeg adds channels up, so 5.1 comes out over three times as loud. This keeps the level.
_MIXING = {"rematrix_maxval": "1"}


class _Allowance:
    """Refuses a file whose packets are out of all proportion to its sound."""

    def __init__(self) -> None:
        self._spare, self._count = float(_SPARE_PACKETS), 0

    def count_packet(self, seconds: float) -> None:
        self._spare, self._count = min(self._spare + seconds * _PACKETS_A_SECOND, _SPARE_PACKETS) - 1, self._count + 1
        if self._spare < 0 or self._count > _MOST_PACKETS:
            raise _refusal("It has too many packets for the sound in it; send its sound track alone")


def measure(data: bytes, max_seconds: int) -> float:
    """The length in seconds, found from the packets, as a header may have none. Refuses a file that is unfit."""
    if not data:
        raise _refusal("It is empty")
    with _open(data) as container:
        stream = _sound_of(container)
        if _ends_inside_a_block(data):
            raise _refusal("It is cut short: it ends in the middle of its sound")
        seconds, reached, is_decodable = 0.0, 0.0, False
        allowance = _Allowance()
        for packet in _packets(container):
            length = float((packet.duration or 0) * (packet.time_base or 0))
            if is_sound := packet.stream.index == stream.index:
                if not (is_decodable and length):
                    decoded = sum(frame.samples / frame.sample_rate for frame in _frames(stream, packet))
                    is_decodable, length = is_decodable or bool(decoded), length or decoded
                if (seconds := seconds + length) > max_seconds + 1:  # Encoders pad; `decode` knows the exact length.
                    raise _too_long(max_seconds)
            allowance.count_packet(length if is_sound else 0)
            if packet.pts is not None:
                reached = max(reached, float(packet.pts * (packet.time_base or 0)) + length)
        stated, reached = _stated_seconds(container, data), max(reached, seconds)
        if stated - reached > max(0.5, stated / 100):
            raise _refusal(f"It is cut short: it should last {stated:.1f} s, but ends after {reached:.1f} s")
        if not is_decodable:
            raise _refusal("It is damaged: none of its sound can be decoded" if seconds else "It is empty of sound")
        return seconds


def decode(data: bytes, max_seconds: int) -> Generator[Samples]:
    """Mono at RATE, in pieces of a packet or so. Damaged packets are passed over, as a player would."""
    with _open(data) as container:
        count = 0
        for frame in _resampled(container):
            if (count := count + frame.samples) > (max_seconds + 0.5) * RATE:
                raise _too_long(max_seconds)
            yield np.asarray(frame.to_ndarray()[0], np.float32)


def _resampled(container: InputContainer) -> Iterator[av.AudioFrame]:
    stream, resampler, form, allowance = _sound_of(container), None, None, _Allowance()
    for packet in _packets(container):
        frames = _frames(stream, packet) if packet.stream.index == stream.index else []
        allowance.count_packet(sum(frame.samples / frame.sample_rate for frame in frames))
        for frame in map(_with_few_channels, frames):
            # Files that were joined end to end may change their rate or their channels on the way.
            if (found := (frame.format.name, frame.layout.name, frame.sample_rate)) != form or not resampler:
                yield from resampler.resample(None) if resampler else ()
                _check_rate(frame.sample_rate)
                resampler, form = av.AudioResampler("flt", "mono", RATE, options=_MIXING, threads=1), found
            frame.pts = None
            try:
                yield from resampler.resample(frame)
            except (av.FFmpegError, ValueError):
                raise _refusal(f"Its {frame.layout.nb_channels} channels cannot be mixed into one") from None
    yield from resampler.resample(None) if resampler else ()


def _with_few_channels(frame: av.AudioFrame) -> av.AudioFrame:
    """FFmpeg mixes only the layouts of loudspeakers that it knows. A recorder's many tracks are averaged."""
    if (channels := frame.layout.nb_channels) <= 8 or frame.format.is_planar:
        return frame
    tracks = frame.to_ndarray().reshape(1, -1, channels)
    mixed = av.AudioFrame.from_ndarray(tracks.mean(axis=2).astype(tracks.dtype), frame.format.name, "mono")
    mixed.sample_rate = frame.sample_rate
    return mixed


def _open(data: bytes) -> InputContainer:
    # No protocol is called "none", so FFmpeg can open nothing itself.
    options = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none", "codec_whitelist": _audio_decoders()}
    try:
        return av.open(io.BytesIO(data), "r", container_options=options, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError):
        if _KNOWN_START.match(data):
            raise _refusal("It is cut short or damaged: it begins as audio does, but cannot be opened") from None
        raise _refusal("It is not audio. Send flac, m4a, mp3, mp4, ogg, wav or webm") from None


@cache
def _audio_decoders() -> str:
    """Otherwise opening a video would decode some of its pictures, however large."""
    names = []
    for name in av.codecs_available:
        try:
            codec = av.Codec(name, "r")
        except ValueError:  # It only encodes.
            continue
        if codec.type == "audio":
            names.append(codec.name)
    return ",".join(names)


def _sound_of(container: InputContainer) -> av.AudioStream:
    if not container.streams.audio:
        raise _refusal("It is not audio: it has no sound track")
    stream = container.streams.best("audio") or container.streams.audio[0]
    if not isinstance(stream, av.AudioStream) or not stream.codec_context:
        raise _refusal("Its sound is in an encoding that Baton cannot decode")
    if stream.sample_rate:
        _check_rate(stream.sample_rate)
    stream.codec_context.options = {"max_samples": str(_MOST_SAMPLES)}
    return stream


def _check_rate(rate: int) -> None:
    if rate not in _RATES:
        raise _refusal(f"Its sample rate is {rate} Hz, but it must be from {_RATES[0]} to {_RATES[-1]}")


def _packets(container: InputContainer) -> Iterator["av.Packet[Any]"]:
    """Of every stream, up to the end or to what cannot be read."""
    try:
        yield from container.demux()
    except (av.FFmpegError, IndexError):  # PyAV raises IndexError for a stream that appears late.
        return


def _frames(stream: av.AudioStream, packet: "av.Packet[Any]") -> list[av.AudioFrame]:
    codec = stream.codec_context.name.partition("_")[0]
    is_too_large = packet.size > _LARGEST_PACKETS.get(codec, _LARGEST_OTHER_PACKET)
    if is_too_large or (codec == "flac" and _has_many_flac_frames(bytes(packet))):
        raise _refusal("It is damaged: one of its packets holds far more sound than its encoding puts in one")
    try:
        return stream.decode(packet)
    except av.FFmpegError:
        return []


def _has_many_flac_frames(packet: bytes) -> bool:
    """Sound may look like the start of a frame, but seldom with the checksum that a header has."""
    starts = [found.start() for found in re.finditer(rb"\xff[\xf8\xf9]", packet)]
    if len(starts) <= _MOST_FLAC_FRAMES:
        return False
    headers = (start for start in starts if _is_flac_header(packet[start : start + 16]))
    return next(islice(headers, _MOST_FLAC_FRAMES, None), None) is not None


def _is_flac_header(data: bytes) -> bool:
    """It ends with its CRC-8, after a number of bytes that its first few give."""
    if len(data) < 6:
        return False
    number = max(8 - (data[4] ^ 0xFF).bit_length(), 1)
    size = 5 + number + {6: 1, 7: 2}.get(data[2] >> 4, 0) + {12: 1, 13: 2, 14: 2}.get(data[2] & 15, 0)
    crc = 0
    for byte in data[:size]:
        crc ^= byte
        for _ in range(8):
            crc = (crc << 1 ^ (0x107 if crc & 0x80 else 0)) & 0xFF
    return crc == 0


def _stated_seconds(container: InputContainer, data: bytes) -> float:
    name = container.format.name.partition(",")[0]
    if name in _STATE_THEIR_LENGTH or (name == "mp3" and _counts_its_frames(data)):
        return (container.duration or 0) / av.time_base
    return 0


def _counts_its_frames(mp3: bytes) -> bool:
    """The count is in the first frame, which comes after any ID3 tag. A tag's size has seven bits to a byte."""
    start = 10 + sum(byte << 7 * place for place, byte in enumerate(mp3[9:5:-1])) if mp3.startswith(b"ID3") else 0
    return any(mark in mp3[start : start + 64] for mark in (b"Xing", b"Info", b"VBRI"))


def _ends_inside_a_block(data: bytes) -> bool:
    """For WAV and Ogg, whose length FFmpeg takes from what is there."""
    if data.startswith(b"RIFF") and data[8:12] == b"WAVE":
        size = int.from_bytes(data[4:8], "little")
        return len(data) + 64 < size < _UNKNOWN_WAV_SIZE  # Some writers count the header twice.
    if data.startswith(b"OggS"):
        page = data[data.rfind(b"OggS\0") :]
        return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    return False


def _too_long(max_seconds: int) -> RequestError:
    return _refusal(f"It is longer than the limit of {max_seconds} seconds (--max-audio-seconds)")


def _refusal(problem: str) -> RequestError:
    return RequestError(Code.INVALID_REQUEST, f"file: {problem}.", "file")
