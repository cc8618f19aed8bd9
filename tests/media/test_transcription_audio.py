"""Reading uploads, and dividing them into windows. No model is needed."""

import io
import socket
import tracemalloc
import wave
from itertools import islice, pairwise

import av
import numpy as np
import pytest

from bench.speech import RATE as SPOKEN_RATE
from bench.speech import Speech, joined, say, sentences, silence
from shared.errors import RequestError
from shared.media.transcription import Vad
from worker.media.transcription.audio import RATE, decode, measure
from worker.media.transcription.segments import Span, finished
from worker.media.transcription.windows import WINDOW, Window, split

TONE = Speech("", (np.sin(np.arange(6 * SPOKEN_RATE) * 2 * np.pi * 440 / SPOKEN_RATE) * 9000).astype("<i2").tobytes())
# A container, a codec, a rate and channels.
FORMATS = {
    "mp3": ("mp3", "libmp3lame", 44100, "stereo"),
    "m4a": ("ipod", "aac", 48000, "stereo"),
    "aac": ("adts", "aac", 44100, "mono"),
    "ogg": ("ogg", "libopus", 48000, "mono"),
    "flac": ("flac", "flac", 96000, "stereo"),
    "webm": ("webm", "libopus", 48000, "mono"),
    "wav": ("wav", "pcm_s16le", 16000, "mono"),
    "wav of 8 bits": ("wav", "pcm_u8", 8000, "mono"),
    "wav of a telephone": ("wav", "pcm_mulaw", 8000, "mono"),
    "wav of 24 bits": ("wav", "pcm_s24le", 48000, "5.1"),
    "wav of floats": ("wav", "pcm_f32le", 192000, "7.1"),
    "aiff": ("aiff", "pcm_s16be", 44100, "stereo"),
    "video": ("mp4", "aac", 44100, "stereo"),
    "broadcast": ("mpegts", "mp2", 48000, "stereo"),
}


class Pipe:
    """It cannot seek, so a writer cannot go back to put in a length."""

    def __init__(self, file):
        self.write = file.write


def encoded(speech, name, *, is_live=False, has_sound=True):
    form, codec, rate, layout = FORMATS[name]
    file = io.BytesIO()
    with av.open(Pipe(file) if is_live else file, "w", form) as container:
        pictures = container.add_stream("mpeg4", 1, width=64, height=64) if name == "video" else None
        sound = container.add_stream(codec, rate, layout=layout) if has_sound else None
        if pictures:
            for _ in range(int(speech.seconds) + 3):  # They outlast the sound.
                container.mux(pictures.encode(av.VideoFrame.from_ndarray(np.zeros((64, 64, 3), np.uint8))))
            container.mux(pictures.encode())
        if sound:
            samples = np.frombuffer(speech.pcm, "<i2")
            for start in range(0, len(samples), 2048):
                frame = av.AudioFrame.from_ndarray(samples[None, start : start + 2048], "s16", "mono")
                frame.sample_rate, frame.pts = SPOKEN_RATE, start
                container.mux(sound.encode(frame))
            container.mux(sound.encode())
    return file.getvalue()


def problem_with(data, max_seconds=60):
    with pytest.raises(RequestError) as caught:
        measure(data, max_seconds)
    assert caught.value.failure.param == "file"
    return str(caught.value)


def windows_of(data, position=0):
    return [window for window in split(decode(data, 7200), position, Vad()) if window]


@pytest.mark.parametrize(
    ("name", "is_live"),
    [*((name, False) for name in FORMATS), *((name, True) for name in ("webm", "wav", "flac", "mp3", "ogg"))],
)
def test_every_format_keeps_its_length_and_pitch(name, is_live):
    data = encoded(TONE, name, is_live=is_live)
    samples = np.concatenate(list(decode(data, 60)))
    assert measure(data, 60) == pytest.approx(6, abs=0.15)
    assert len(samples) / RATE == pytest.approx(6, abs=0.15)
    assert np.abs(np.fft.rfft(samples[RATE : 2 * RATE])).argmax() == 440


@pytest.mark.parametrize("tracks", [2, 4, 6, 8, 32])
def test_tracks_are_mixed_into_one_that_is_as_loud_as_each(tracks):
    file, tone = io.BytesIO(), np.frombuffer(TONE.pcm, "<i2")
    with wave.open(file, "wb") as writer:
        writer.setparams((tracks, 2, SPOKEN_RATE, 0, "NONE", ""))
        writer.writeframes(np.repeat(tone, tracks).tobytes())
    samples = np.concatenate(list(decode(file.getvalue(), 60)))
    assert (len(samples), samples.max()) == (6 * RATE, pytest.approx(tone.max() / 2**15, abs=0.01))


def test_speech_that_whisper_stopped_short_of_is_heard_again_from_a_pause():
    window = Window(RATE, np.zeros(30 * RATE, np.float32), [(0, 12 * RATE), (13 * RATE, 29 * RATE)], 31 * RATE)
    spans = [Span(0, 12 * RATE, [1]), Span(13 * RATE, 20 * RATE, [2])]
    kept, rest = finished(spans, window)
    assert (kept, rest.start, rest.speech) == (spans[:1], 13 * RATE, [(RATE, 17 * RATE)])
    spans.append(Span(20 * RATE, 29 * RATE, [3]))
    assert finished(spans, window) == (spans, None)


def test_a_file_may_change_its_rate_and_channels(monkeypatch):
    monkeypatch.setitem(FORMATS, "other", ("mp3", "libmp3lame", 22050, "mono"))
    data = encoded(TONE, "mp3", is_live=True) + encoded(TONE, "other", is_live=True)
    assert sum(map(len, decode(data, 60))) / RATE == pytest.approx(12, abs=0.3)


@pytest.mark.parametrize("name", ["mp3", "m4a", "ogg", "flac", "webm", "wav", "aiff", "video"])
@pytest.mark.parametrize("share", [0.002, 0.6])
def test_a_file_that_is_cut_short_is_called_so(name, share):
    data = encoded(TONE, name)
    assert "cut short" in problem_with(data[: max(int(len(data) * share), 16)])


def test_what_is_empty_or_not_audio_is_called_so():
    assert "empty" in problem_with(b"")
    assert "empty" in problem_with(silence(0).wav)
    assert "no sound track" in problem_with(encoded(TONE, "video", has_sound=False))
    for data in (b"Dear all,\n" * 500, b"%PDF-1.7\n" + bytes(4000), np.random.default_rng(0).bytes(100_000)):
        assert "not audio" in problem_with(data)


def test_a_playlist_opens_nothing_that_it_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.wav").write_bytes(TONE.wav)
    with socket.create_server(("127.0.0.1", 0)) as server:
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\n{}\n#EXT-X-ENDLIST\n"
        for text in (
            "ffconcat version 1.0\nfile private.wav\n",
            playlist.format(tmp_path / "private.wav"),
            playlist.format(f"http://127.0.0.1:{server.getsockname()[1]}/a.mp3"),
        ):
            assert "not audio" in problem_with(text.encode())
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_the_limit_holds_for_a_file_that_states_no_length():
    data = encoded(TONE, "webm", is_live=True)
    assert "limit of 3 seconds" in problem_with(data, 3)
    with pytest.raises(RequestError, match="limit of 3 seconds"):
        list(decode(data, 3))


def test_windows_end_in_pauses_and_are_the_same_after_a_takeover():
    spoken = list(islice(sentences(), 3))
    data = joined(*spoken * 3, silence(70), *spoken * 2).wav
    whole, windows = np.concatenate(list(decode(data, 600))), windows_of(data)
    heard = np.zeros(len(whole), int)
    for window in windows:
        assert len(window.samples) <= WINDOW
        heard[window.start : window.start + len(window.samples)] += 1
    assert heard.max() == 1
    assert np.abs(whole[heard == 0]).max() < 0.05
    assert all(np.abs(whole[window.end - 160 : window.end + 160]).max() < 0.05 for window in windows)
    assert windows[-1].end == len(whole)
    for before, after in pairwise(windows):
        again = next(window for window in split(decode(data, 600), before.end, Vad()) if window)
        assert (again.start, again.end, again.speech) == (after.start, after.end, after.speech)


@pytest.mark.parametrize(("peak", "heard"), [(0.9, 0.9), (0.1, 0.5), (0.01, 0.3)])
def test_faint_speech_reaches_whisper_amplified_up_to_30_times(peak, heard):
    word = np.concatenate(list(decode(say("Good morning.").wav, 60)))
    (window,) = split(iter([word * (peak / np.abs(word).max())]), 0, Vad())
    assert np.abs(window.samples).max() == pytest.approx(heard)


def test_a_window_is_amplified_alike_after_a_takeover():
    loud = joined(*list(islice(sentences(), 3)) * 2)
    data = joined(loud, Speech("", (np.frombuffer(loud.pcm * 2, "<i2") // 10).tobytes())).wav
    before, faint, *_ = windows_of(data)
    assert np.abs(faint.samples).max() == pytest.approx(0.5)
    assert np.array_equal(windows_of(data, before.end)[0].samples, faint.samples)


def test_an_hour_is_read_in_the_memory_of_a_few_windows():
    word = np.concatenate(list(decode(say("Good morning.").wav, 60)))
    pieces = (word if second % 600 == 0 else np.zeros(RATE, np.float32) for second in range(3600))
    tracemalloc.start()
    try:
        assert sum(bool(window and window.speech) for window in split(pieces, 0, Vad())) == 6
        assert tracemalloc.get_traced_memory()[1] < 30 * 2**20  # The hour's samples would take 220 MiB.
    finally:
        tracemalloc.stop()


def test_a_packet_that_would_unpack_into_far_more_sound_than_real_ones_is_refused_before_it_is_decoded():
    with av.open(file := io.BytesIO(), "w", "matroska") as container:
        stream = container.add_stream("flac", 48000, layout="mono", options={"frame_size": "65535"})
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 65535), np.int16), "s16", "mono")
        frame.sample_rate, frame.pts = 48000, 0
        one = next(packet for packet in stream.encode(frame) + stream.encode() if packet.size)
        many = av.Packet(bytes(one) * 400)
        many.stream, many.pts, many.dts, many.time_base, many.duration = stream, 0, 0, one.time_base, one.duration
        container.mux(many)
    with pytest.raises(RequestError, match="far more sound"):
        measure(file.getvalue(), 3600)


def test_a_flac_whose_samples_look_like_the_starts_of_frames_is_read():
    noise = np.random.default_rng(0).integers(-(2**15), 2**15, 3 * SPOKEN_RATE).astype("<i2")
    noise[::40] = -8  # 0xFFF8
    assert measure(encoded(Speech("", noise.tobytes()), "flac"), 60) == pytest.approx(3, abs=0.6)


def test_a_file_with_packets_out_of_proportion_to_its_sound_is_refused(monkeypatch):
    video = encoded(TONE, "video")
    monkeypatch.setattr("worker.media.transcription.audio._PACKETS_A_SECOND", 1)
    monkeypatch.setattr("worker.media.transcription.audio._SPARE_PACKETS", 20)
    for read in (measure, lambda *given: list(decode(*given))):
        with pytest.raises(RequestError, match="too many packets"):
            read(video, 60)
