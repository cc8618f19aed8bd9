"""Speech through a real gateway, Redis and workers, on a real Piper voice and a tiny random VITS."""

import base64
import io
import json
import signal
import struct
import wave
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import av
import numpy as np
import openai
import pytest

from bench.harness.processes import wait_until
from bench.harness.stack import Stack
from cli.connection import with_link
from shared.api_keys import hashed, new_key, write_key
from tests.client import http
from tests.media.test_speech_models import write_bark, write_vits

FORMATS = {"mp3": "mpeg", "opus": "opus", "aac": "aac", "flac": "flac", "wav": "wav", "pcm": "pcm"}
TWO = "Good morning. Nice day."
LONG = "The cat sat on the mat. " * 40


def start(stack, source, name):
    worker = stack.baton("worker", str(source), name=name, redis_url=stack.redis_url, threads=1, worker_ttl=3)
    stack.wait_until_ready(worker, name)
    return worker


def client_of(gateway):
    return openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0)


def decode(data, audio_format):
    """Its samples at 24 kHz. A bad checksum or frame raises."""
    if audio_format == "pcm":
        return np.frombuffer(data, "<i2")
    resampler = av.AudioResampler("s16", "mono", 24000)
    with av.open(io.BytesIO(data)) as file:
        file.streams.audio[0].codec_context.options = {"err_detect": "crccheck+bitstream+buffer+explode"}
        frames = [part for frame in [*file.decode(audio=0), None] for part in resampler.resample(frame)]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


def ogg_pages(data):
    """The flags, granule position, serial number and page number of each."""
    while data:
        assert data[:4] == b"OggS"
        yield struct.unpack_from("<BqII", data, 5)
        data = data[27 + data[26] + sum(data[27 : 27 + data[26]]) :]


@pytest.fixture(scope="module")
def vits(tmp_path_factory):
    return write_vits(tmp_path_factory.mktemp("vits"))


@pytest.fixture(scope="module")
def gateway(tmp_path_factory, vits):
    with Stack(tmp_path_factory.mktemp("speech")) as stack:
        stack.redis()
        gateway = stack.gateway()
        start(stack, "rhasspy/piper-voices:en_US-ljspeech-medium", "piper")
        start(stack, vits, "vits")
        yield gateway


def post(gateway, path="/v1/audio/speech", headers=None, **fields):
    body = {"model": "vits", "input": TWO, "seed": 1} | fields
    return http.post(gateway.url + path, json=body, headers=headers)


@pytest.mark.parametrize("audio_format", FORMATS)
def test_piper_speaks_in_each_format(gateway, audio_format):
    speech = client_of(gateway).audio.speech
    reply = speech.create(model="piper", voice="alloy", input=TWO, response_format=audio_format)
    headers, samples = reply.response.headers, decode(reply.content, audio_format)
    assert (headers["content-type"], headers["transfer-encoding"]) == (f"audio/{FORMATS[audio_format]}", "chunked")
    assert 1 < len(samples) / 24000 < 4
    assert samples.std() > 1000


def test_lossless_formats_hold_the_same_sound_and_whole_files_state_their_length(gateway):
    pcm = decode(post(gateway, response_format="pcm").content, "pcm")
    with wave.open(io.BytesIO(post(gateway, response_format="wav", stream=False).content)) as file:
        assert (file.getnframes(), file.getframerate(), file.readframes(len(pcm))) == (len(pcm), 24000, pcm.tobytes())
    accepted = post(gateway, headers={"prefer": "respond-async"}, response_format="flac")
    result = wait_until(lambda: http.get(gateway.url + accepted.headers["location"]).json()["result"])
    samples = decode(flac := base64.b64decode(result), "flac")
    assert np.array_equal(samples[samples != 0], pcm[pcm != 0])
    with av.open(io.BytesIO(flac)) as file:
        assert file.streams.audio[0].duration == len(samples)


def test_events_carry_the_same_file_and_end_with_usage(gateway):
    lines = post(gateway, stream_format="sse", response_format="pcm").text.split("\n\n")[:-1]
    *deltas, done = [json.loads(line.removeprefix("data: ")) for line in lines]
    audio = b"".join(base64.b64decode(delta["audio"]) for delta in deltas)
    assert audio == post(gateway, response_format="pcm").content
    tenths = -(-len(audio) // 4800)
    usage = {"input_tokens": 6, "output_tokens": tenths, "total_tokens": 6 + tenths}
    assert done == {"type": "speech.audio.done", "usage": usage}


def test_events_resume_after_the_last_one_that_the_client_saw(gateway):
    key = {"idempotency-key": "resumed"}
    first, rest = post(gateway, headers=key, stream_format="sse").text.split("\n\n", 1)
    seen = {"last-event-id": first.splitlines()[0].removeprefix("id: ")}
    assert post(gateway, headers=key | seen, stream_format="sse").text == rest


@pytest.mark.parametrize("speed", [0.25, 0.8, 4])
def test_speed_divides_the_length(gateway, speed):
    text = "the cat sat on the mat " * 8
    usual, changed = (len(post(gateway, input=text, response_format="pcm", speed=one).content) for one in (1, speed))
    assert changed == pytest.approx(usual / speed, rel=0.05)


def test_voices_are_listed_and_chosen_and_openais_names_mean_the_default(gateway):
    listed = http.get(f"{gateway.url}/v1/audio/voices").json()["data"]
    assert [tuple(voice.values()) for voice in listed] == [
        ("en_US-ljspeech-medium", "piper", True),
        ("0", "vits", True),
        ("1", "vits", False),
    ]
    assert http.get(f"{gateway.url}/v1/audio/voices?model=vits").json()["data"] == listed[1:]
    first, nova, second, by_id = (post(gateway, voice=voice).content for voice in ("0", "nova", "1", {"id": "1"}))
    assert first == nova != second == by_id


def test_localais_routes_give_a_whole_wav_unless_asked_otherwise(gateway):
    replies = [
        post(gateway, "/tts", model="en_US-ljspeech-medium.onnx", backend="piper", input="Hi."),
        post(gateway, "/audio/speech", response_format="unheard of"),
        http.post(f"{gateway.url}/v1/text-to-speech/1", json={"model_id": "vits", "text": TWO}),
    ]
    for reply in replies:
        with wave.open(io.BytesIO(reply.content)) as file:
            assert file.getnframes() * 2 + 44 == int(reply.headers["content-length"])
    assert post(gateway, "/tts", stream=True).headers["transfer-encoding"] == "chunked"


@pytest.mark.parametrize("audio_format", ["mp3", "opus", "aac", "flac", "wav"])
def test_another_sample_rate_keeps_the_length(gateway, audio_format):
    usual = len(post(gateway, input=LONG[:200], response_format="pcm").content) / 2
    for rate in (8000, 48000):
        reply = post(gateway, input=LONG[:200], response_format=audio_format, sample_rate=rate)
        # A codec's delay lengthens the pause after each of the nine sentences.
        assert 0.99 * usual < len(decode(reply.content, audio_format)) < usual + 9 * 2100 * 24000 / min(rate, 24000)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": " \n"}, "no text to speak"),
        ({"input": "a" * 4097}, "4096"),
        ({"speed": 5}, "less than or equal to 4"),
        ({"response_format": "wma"}, "'mp3'"),
        ({"voice": "../nobody"}, "no voice '../nobody'. It has 0, 1."),
        ({"sample_rate": 44100, "response_format": "opus"}, "Opus takes"),
    ],
)
def test_bad_input_is_refused_with_its_cause(gateway, fields, cause):
    reply = post(gateway, **fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, next(iter(fields)))
    assert cause in reply.json()["error"]["message"]


@pytest.mark.parametrize("model", ["piper", "vits"])
@pytest.mark.parametrize("text", ["...", "\x00", "a\x00b [[", "\u4f60\u597d"])
def test_text_that_cannot_be_pronounced_still_gives_a_file(gateway, model, text):
    assert len(decode(post(gateway, model=model, input=text).content, "mp3")) >= 2400


def test_a_takeover_gives_the_very_file_that_one_worker_would_have_in_each_format(stack, vits):
    stack.redis()
    speech, doomed = client_of(stack.gateway()).audio.speech, start(stack, vits, "vits")
    asked = {"model": "vits", "voice": "alloy", "input": LONG, "extra_body": {"seed": 1}}
    with ExitStack() as streams, ThreadPoolExecutor(len(FORMATS)) as threads:
        opening = [speech.with_streaming_response.create(**asked, response_format=one) for one in FORMATS]
        replies = list(threads.map(streams.enter_context, opening))  # Each has had its first sound.
        doomed.signal(signal.SIGKILL)
        heir = start(stack, vits, "vits")
        files = dict(zip(FORMATS, threads.map(lambda reply: reply.read(), replies), strict=True))
    assert heir.log.count("taking over after chunk") == len(FORMATS)
    assert stack.status("vits").totals["characters"] == len(LONG) * len(FORMATS)
    for audio_format, file in files.items():
        assert file == speech.create(**asked, response_format=audio_format).content
        assert len(decode(file, audio_format)) >= len(files["pcm"]) / 2
    flags, granules, serials, numbers = zip(*ogg_pages(files["opus"]), strict=True)
    assert (flags, numbers) == ((2, *[0] * (len(flags) - 2), 4), tuple(range(len(flags))))
    assert len(set(serials)) == 1
    assert len(decode(files["opus"], "opus")) == pytest.approx((granules[-1] - 312) / 2, abs=2)


def test_a_raw_stream_that_fails_halfway_is_cut_off_and_events_end_with_the_error(stack, vits):
    stack.redis()
    gateway, worker = stack.gateway(), start(stack, vits, "vits")
    create = client_of(gateway).audio.speech.with_streaming_response.create
    asked = {"model": "vits", "voice": "alloy", "input": LONG * 4}
    with create(**asked) as raw, create(**asked, stream_format="sse") as events:
        worker.signal(signal.SIGKILL)
        for reply in (raw, events):
            assert http.delete(f"{gateway.url}/v1/jobs/{reply.headers['x-request-id']}").is_success
        with pytest.raises(Exception, match="incomplete chunked read"):
            raw.read()
        assert json.loads(events.read().split(b"data: ")[-1])["error"]["code"] == "cancelled"


def test_speech_uses_up_a_keys_tokens(stack, vits):
    stack.redis()
    gateway, (secret, api_key) = stack.gateway(auth=True), new_key(tokens_per_minute=60)
    with_link(stack.redis_url, lambda link: write_key(link, hashed(secret), api_key))
    start(stack, vits, "vits")
    headers = {"x-api-key": secret}
    assert wait_until(lambda: post(gateway, headers=headers, input=LONG).is_success)
    # This is refused for its voice until it is refused for the limit, and so costs nothing itself.
    assert wait_until(lambda: post(gateway, headers=headers, voice="nobody").status_code == 429)


def test_bark_speaks_through_a_worker(stack, tmp_path):
    stack.redis()
    speech = client_of(stack.gateway()).audio.speech
    start(stack, write_bark(tmp_path / "bark"), "bark")
    said = [
        speech.create(model="bark", voice=voice, input="Hello there.", response_format="wav", extra_body={"seed": 1})
        for voice in ("ann", "alloy", "bob")
    ]
    assert said[0].content == said[1].content != said[2].content
    assert len(decode(said[2].content, "wav")) > 2400
