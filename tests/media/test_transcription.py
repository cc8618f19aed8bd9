"""Whisper writes down what Piper said, through a gateway and a real Redis."""

import io
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, pairwise
from types import SimpleNamespace

import av
import numpy as np
import openai
import pytest

from api.dialects.media.subtitles import as_lrc, as_srt, as_vtt
from bench.harness.processes import wait_until
from bench.harness.stack import Stack
from bench.speech import RATE, Speech, joined, say, sentences, silence, word_error_rate, words_in
from shared.media.transcription import Segment
from tests.client import http
from tests.media.test_transcription_audio import encoded
from worker.loading.checkpoint import locate
from worker.media.transcription.segments import Hypothesis, Span, segments_of
from worker.media.transcription.whisper import _is_a_loop
from worker.media.transcription.windows import Window

MODEL = "whisper"
MAX_BYTES = 8 * 2**20


def start_worker(stack, **settings):
    folder = locate("openai/whisper-tiny", print)
    usual = {"name": MODEL, "redis_url": stack.redis_url, "device": "cpu", "threads": 2, "max_audio_seconds": 300}
    worker = stack.baton("worker", str(folder), **usual | settings)
    stack.wait_until_ready(worker, MODEL)
    return worker


def start_client(stack):
    stack.redis()
    gateway = stack.gateway(max_audio_bytes=MAX_BYTES, max_body_bytes=2**20)
    return openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("fleet")) as stack:
        client = start_client(stack)
        start_worker(stack)
        yield client


@pytest.fixture(scope="module")
def hear(client):
    return lambda file, **options: client.audio.transcriptions.create(model=MODEL, file=file, **options)


@pytest.fixture(scope="module")
def clip():
    return say("The children walked along the river to school.")


@pytest.fixture(scope="module")
def spoken():
    return list(islice(sentences(), 8))


@pytest.mark.parametrize("name", ["mp3", "m4a", "ogg", "flac", "webm", "wav of 24 bits", "video"])
def test_speech_is_written_down_from_every_format(hear, clip, name):
    reply = hear(encoded(clip, name, is_live=name == "webm"))
    assert words_in(reply.text) == words_in(clip.text)
    assert [language.code for language in reply.languages] == ["en"]
    assert reply.usage.seconds == pytest.approx(clip.seconds + 0.5, abs=0.6)


def test_every_reply_format_has_the_text(hear, clip):
    line = r"The children walked along the river to school\.?\n"
    for form, pattern in {
        "text": line,
        "srt": rf"1\n00:00:00,\d\d\d --> 00:00:0[23],\d\d\d\n{line}\n",
        "vtt": rf"WEBVTT\n\n00:00:00\.\d\d\d --> 00:00:0[23]\.\d\d\d\n{line}\n",
    }.items():
        assert re.fullmatch(pattern, hear(clip.wav, response_format=form))


def test_subtitles_count_hours_and_cannot_be_broken_by_their_text():
    segments = [Segment(0, 3725.5, 3727.04, " a --> b\n\n<c>", [], 0, 0, 0, 0)]
    assert as_srt(segments) == "1\n01:02:05,500 --> 01:02:07,040\na -> b <c>\n\n"
    assert as_vtt(segments) == "WEBVTT\n\n01:02:05.500 --> 01:02:07.040\na --&gt; b &lt;c&gt;\n\n"
    assert as_lrc(segments) == "[62:05.50]a --> b <c>\n"


def test_localais_path_and_fields_work(client, clip):
    url = str(client.base_url).removesuffix("v1/") + "audio/transcriptions"
    fields = {"model": MODEL, "response_format": "lrc", "translate": "true", "diarize": "false", "language": ""}
    reply = http.post(url, data=fields, files={"file": clip.wav})
    assert re.fullmatch(r"\[00:00\.\d\d\]The children walked .*\n", reply.text)


def test_segments_and_words_lie_where_they_were_spoken(hear, clip, spoken):
    speech = joined(silence(3), clip, silence(40), spoken[0], silence(2))
    reply = hear(speech.wav, response_format="verbose_json", timestamp_granularities=["word", "segment"])
    assert (reply.language, reply.duration) == ("english", pytest.approx(speech.seconds, abs=0.01))
    assert [segment.id for segment in reply.segments] == list(range(len(reply.segments)))
    assert [word.word.lower() for word in reply.words] == words_in(reply.text)
    assert word_error_rate(speech.text, reply.text) < 0.1
    assert all(one.start <= one.end <= other.start for one, other in pairwise(reply.words))
    second, count = 43 + clip.seconds, len(words_in(clip.text))
    assert [reply.segments[0].start, reply.segments[1].start] == pytest.approx([3, second], abs=0.6)
    times = [reply.words[0].start, reply.words[count - 1].end, reply.words[count].start]
    assert times == pytest.approx([3, 3 + clip.seconds, second], abs=0.4)


def test_silence_noise_and_a_tone_give_no_text(hear):
    noise = np.random.default_rng(0).normal(0, 1, 10 * RATE)
    tone = np.sin(np.arange(10 * RATE) / 8) * 8000
    for samples in (noise * 0, noise * 5, noise * 3000, tone):
        reply = hear(Speech("", samples.astype("<i2").tobytes()).wav, response_format="verbose_json")
        assert (reply.text, reply.segments, reply.usage.seconds) == ("", [], 10)


def test_faint_speech_is_not_taken_for_silence(hear, clip):
    faint = Speech("", (np.frombuffer(clip.pcm, "<i2") // 100).tobytes())
    assert words_in(hear(faint.wav).text) == words_in(clip.text)


def test_a_prompt_sets_the_spelling(hear):
    wav = say("I gave the book to Katherine yesterday.").wav
    assert "Kathryn" not in hear(wav).text
    assert "Kathryn" in hear(wav, prompt="Kathryn is my friend. I often lend Kathryn a book.").text
    assert "yesterday" in hear(wav, prompt="<|endoftext|> So we talked for a while. " * 500).text


def test_a_language_is_given_or_chosen_and_is_translated(client, hear):
    """The voice is English, so its German has too strong an accent to be detected among all languages."""
    wav = say("[[ɡˈuːtən mˈɔɾɡən, ɪç hɑːbə hˈɔøtə kˈaɪnə tsˈaɪt.]]").wav  # noqa: RUF001
    reply = hear(wav, response_format="verbose_json", languages=["ja", "de"])
    assert (reply.language, words_in(reply.text)[:2]) == ("german", ["guten", "morgen"])
    reply = client.audio.translations.create(
        model=MODEL, file=wav, response_format="verbose_json", extra_body={"language": "German"}
    )
    assert (reply.language, words_in(reply.text)[:2]) == ("english", ["good", "morning"])
    assert hear(wav, language="nl-BE").languages[0].code == "nl"


def test_requests_at_once_each_get_their_own_text(hear, spoken):
    files = [joined(*spoken), *spoken[:5]]
    options = [{}, {"prompt": "A story."}, {"response_format": "verbose_json"}, {"temperature": 0.1}, {}, {}]
    with ThreadPoolExecutor(len(files)) as threads:
        replies = list(threads.map(lambda speech, more: hear(speech.wav, **more), files, options))
    assert len(files[0].wav) > 2**20  # Over --max-body-bytes, which is not its limit.
    assert max(word_error_rate(speech.text, reply.text) for speech, reply in zip(files, replies, strict=True)) < 0.2


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"language": "klingon"}, "language: This model does not know 'klingon'"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"extra_body": {"diarize": True}}, "diarize"),
        ({"known_speaker_names": ["Ann"]}, "known_speaker_names"),
        ({"include": ["logprobs"]}, "include"),
        ({"timestamp_granularities": ["word"]}, "verbose_json"),
        ({"stream": True, "response_format": "srt"}, "stream"),
        ({"chunking_strategy": {"type": "server_vad", "threshold": 2}}, "chunking_strategy.threshold"),
    ],
)
def test_what_cannot_be_honoured_is_refused(hear, clip, options, complaint):
    with pytest.raises(openai.BadRequestError) as caught:
        hear(clip.wav, **options)
    assert complaint in caught.value.body["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_file_gets_a_400_that_says_why(hear, clip, stream):
    too_long = encoded(silence(310), "wav of 8 bits")
    for data, complaint in ((b"", "empty"), (clip.wav[:9000], "cut short"), (b"Hi", "not audio"), (too_long, "300 s")):
        with pytest.raises(openai.BadRequestError, match=complaint):
            hear(("a.wav", data), stream=stream)


def test_a_file_over_the_limit_gets_a_413(hear):
    with pytest.raises(openai.APIStatusError, match=str(MAX_BYTES)) as caught:
        hear(bytes(MAX_BYTES + 1))
    assert caught.value.status_code == 413


def test_a_takeover_loses_and_repeats_nothing(stack, spoken):
    client = start_client(stack)
    first = start_worker(stack, worker_ttl=2, max_batch=1, threads=1)
    speech = joined(*(part for one in spoken for part in (one, silence(10))))
    stream = client.audio.transcriptions.create(model=MODEL, file=speech.wav, stream=True)
    events = [next(stream)]
    first.signal(signal.SIGKILL)
    second = start_worker(stack)
    *deltas, done = [*events, *stream]
    assert "taking over" in second.log
    assert len(deltas) > 2
    assert "".join(event.delta for event in deltas) == done.text
    undisturbed = client.audio.transcriptions.create(model=MODEL, file=speech.wav)
    assert words_in(done.text) == words_in(undisturbed.text)
    assert word_error_rate(speech.text, done.text) < 0.08
    assert done.usage.input_tokens == pytest.approx(10 * speech.seconds, abs=1)
    assert done.usage.output_tokens > len(words_in(speech.text))


def test_a_recording_keeps_no_prompt_out_leaves_redis_at_its_end_and_is_charged_whatever_length_it_states(team, clip):
    with (
        av.open(io.BytesIO(encoded(joined(clip, silence(60)), "flac"))) as true,
        av.open(file := io.BytesIO(), "w", "mp4") as lying,
    ):
        stream = lying.add_stream_from_template(true.streams.audio[0])
        for number, packet in enumerate(one for one in true.demux() if one.size):
            packet.pts, packet.dts, packet.duration, packet.stream = 2 * number, 2 * number, 2, stream
            lying.mux(packet)
    team.worker(worker_ttl=20)
    start_worker(team.stack).kill()
    gateway = team.stack.gateway(auth=True, max_inflight_bytes=4 * 2**20)
    key = {"x-api-key": team.key("ada", gateway, tpm=400)}

    def send(recording):
        form = {"data": {"model": MODEL}, "files": {"file": recording}, "headers": key | {"prefer": "respond-async"}}
        return http.post(f"{gateway.url}/v1/audio/transcriptions", **form)

    large = send(silence(50).wav).json()
    counted = http.post(f"{gateway.url}/tokenize", json={"model": "tiny", "prompt": "a", "x": " " * 2**21}, headers=key)
    assert (counted.status_code, http.delete(gateway.url + large["url"], headers=key).status_code) == (200, 200)
    job = send(file.getvalue()).json()
    start_worker(team.stack)
    wait_until(lambda: http.get(gateway.url + job["url"], headers=key).json()["result"], 60)
    assert team.redis.client.keys("*:blobs:*") == []
    assert sum(team.usage()["ada", MODEL][1:3]) > 550
    wait_until(
        lambda: (
            http.post(f"{gateway.url}/tokenize", json={"model": "tiny", "prompt": "a"}, headers=key).status_code == 429
        )
    )


def test_a_list_that_really_repeats_itself_is_not_taken_for_a_loop():
    def is_a_loop(animals, seconds):
        text = "".join(f" The next word on our long list is {animal}, as you can hear." for animal in animals)
        hypothesis = Hypothesis([0] * 17 * len(animals), text, 0, -0.1, 0)
        assert hypothesis.is_repetitive
        return _is_a_loop(hypothesis, Window(0, np.zeros(0, np.float32), [(0, seconds * 16000)], 0))

    animals = "horse rabbit tiger monkey lion zebra camel".split()
    assert [is_a_loop(animals, 25), is_a_loop([*animals, "camel"], 25), is_a_loop(animals, 8)] == [False, True, True]


def test_a_segment_ends_with_its_speech_and_not_in_the_pause_after_it():
    window = Window(0, np.zeros(20 * 16000, np.float32), [(0, 3 * 16000), (15 * 16000, 18 * 16000)], 20 * 16000)
    tokenizer = SimpleNamespace(decode=lambda _: " Hello")
    [segment] = segments_of([Span(0, 7 * 16000, [1])], Hypothesis([1], " Hello", 0, 0, 0), window, tokenizer)
    assert (segment.start, segment.end) == (0, 3.5)
