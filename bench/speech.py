"""Transcription through HTTP and Redis, against faster-whisper called directly: `python -m bench.speech`.

Piper speaks the recordings, so their words are known. Both sides run the same weights on the same cores, decode
greedily, and are told the language. faster-whisper's setting is the quickest of several, tried in the same run."""

import argparse
import io
import random
import re
import statistics
import tempfile
import time
import wave
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from openai import OpenAI
from piper import PiperVoice, SynthesisConfig

from bench.first_sound import fetch_voice
from bench.harness.stack import Stack
from bench.report import print_hardware, print_progress, print_table, ratio, summary
from worker.loading.checkpoint import locate
from worker.loading.hardware import available_cores

RATE = 22_050
_PHRASES = (
    "Early in the morning,|After the storm,|Last winter,|Before the sun went down,|Without a word,|On the next day,"
    "|To our surprise,|During the long summer,|In the end,|Later that evening,|As usual,|Once again,",
    "the old farmer|my younger sister|a tired doctor|the new teacher|our friend|the captain|a careful student"
    "|the village baker|his mother|a famous painter|the driver|her uncle|the little girl",
    "carried|found|painted|opened|bought|dropped|repaired|borrowed|cleaned|noticed|described",
    "a wooden box|the broken window|a heavy basket|the yellow door|an empty bottle|the kitchen table|a small boat"
    "|the silver clock|a strange machine|the garden gate",
    "near the river.|behind the station.|at the market.|beside the church.|under the bridge.|in the city."
    "|across the street.|outside the library.|and then went home.",
)


class Speech(NamedTuple):
    text: str
    # Mono, 16 bits, at RATE.
    pcm: bytes

    @property
    def seconds(self) -> float:
        return len(self.pcm) / 2 / RATE

    @property
    def wav(self) -> bytes:
        file = io.BytesIO()
        with wave.open(file, "wb") as writer:
            writer.setparams((1, 2, RATE, 0, "NONE", ""))
            writer.writeframes(self.pcm)
        return file.getvalue()


Transcriber = Callable[[Speech], str]


@cache
def _voice() -> PiperVoice:
    return PiperVoice.load(fetch_voice())


def say(text: str) -> Speech:
    """Without Piper's noise, so that it is the same each time."""
    chunks = _voice().synthesize(text, SynthesisConfig(noise_scale=0, noise_w_scale=0))
    return Speech(text, b"".join(chunk.audio_int16_bytes for chunk in chunks))


def silence(seconds: float) -> Speech:
    return Speech("", bytes(2 * int(seconds * RATE)))


def joined(*parts: Speech) -> Speech:
    return Speech(" ".join(part.text for part in parts if part.text), b"".join(part.pcm for part in parts))


def sentences() -> Iterator[Speech]:
    """Of about five seconds each, with a pause at the end."""
    draws = random.Random(0)
    while True:
        text = " ".join(draws.choice(phrases.split("|")) for phrases in _PHRASES)
        yield joined(say(text), silence(draws.uniform(0.2, 0.7)))


def words_in(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.lower())


def word_error_rate(said: str, written: str) -> float:
    """The words to change, add or remove, as a share of those that were said."""
    expected, found = words_in(said), words_in(written)
    row = list(range(len(found) + 1))
    for count, word in enumerate(expected, 1):
        above, row = row, [count]
        for place, other in enumerate(found):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[-1] + 1))
    return row[-1] / len(expected)


def _rivals(model: str, cores: int) -> tuple[dict[str, Transcriber], dict[str, Transcriber]]:
    """faster-whisper's settings for one long file, and for clips that come at once."""
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    from worker.media.transcription.build import converted

    folder = str(converted(locate(model, print_progress), print_progress))

    def run(runner: Any, speech: Speech, **options: Any) -> str:
        options |= {"language": "en", "beam_size": 1, "without_timestamps": True}
        return "".join(segment.text for segment in runner.transcribe(io.BytesIO(speech.wav), **options)[0])

    whole = WhisperModel(folder, "cpu", compute_type="int8", cpu_threads=cores)
    floats = WhisperModel(folder, "cpu", compute_type="float32", cpu_threads=cores)
    workers = min(cores, 8)
    divided = WhisperModel(folder, "cpu", compute_type="int8", cpu_threads=cores // workers, num_workers=workers)
    for_long: dict[str, Transcriber] = {
        "int8, batches of 8": partial(run, BatchedInferencePipeline(whole), batch_size=8),
        "float32, batches of 8": partial(run, BatchedInferencePipeline(floats), batch_size=8),
        "int8, in sequence": partial(run, whole, condition_on_previous_text=False),
    }
    return for_long, {"int8, 1 worker": partial(run, whole), f"int8, {workers} workers": partial(run, divided)}


def _timed(transcribe: Transcriber, files: list[Speech]) -> tuple[float, float]:
    """All at once. Gives seconds of audio a second, and the word error rate in percent."""
    with ThreadPoolExecutor(len(files)) as threads:
        started = time.perf_counter()
        texts = list(threads.map(transcribe, files))
        elapsed = time.perf_counter() - started
    said = joined(*files)
    return said.seconds / elapsed, 100 * word_error_rate(said.text, " ".join(texts))


def _compare(
    case: str, ours: Transcriber, rivals: dict[str, Transcriber], files: list[Speech], trial: list[Speech], rounds: int
) -> list[str]:
    speeds = {}
    for name, rival in rivals.items():
        speeds[name] = _timed(rival, trial)[0]
        print_progress(f"{case}: trial of {name}: {speeds[name]:.1f}x real time")
    best = max(speeds, key=speeds.__getitem__)
    results: dict[str, list[tuple[float, float]]] = {"Baton": [], "faster-whisper": []}
    for _ in range(rounds):
        for side, transcribe in zip(results, (ours, rivals[best]), strict=True):
            results[side].append(result := _timed(transcribe, files))
            print_progress(f"{case}: {side}: {result[0]:.1f}x real time, {result[1]:.2f}% of words wrong")
    own, theirs = ([speed for speed, _ in side] for side in results.values())
    errors = (f"{statistics.median(rate for _, rate in side):.2f}%" for side in results.values())
    return [case, summary(own), summary(theirs), ratio(own, theirs), *errors, best]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--seconds", type=float, default=600, help="The length of the long file.")
    parser.add_argument("--clips", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--cases", nargs="+", choices=["long", "clips"], default=["long", "clips"])
    parser.add_argument("--format", choices=["json", "verbose_json"], default="json", help="What Baton is asked for.")
    options = parser.parse_args()
    print_hardware()
    spoken, source = list[Speech](), sentences()
    wanted = options.seconds if "long" in options.cases else 0
    while len(spoken) < options.clips or sum(one.seconds for one in spoken) < wanted:
        spoken.append(next(source))
    for_long, for_clips = _rivals(options.model, available_cores())
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        stack.redis()
        client = OpenAI(base_url=f"{stack.gateway().url}/v1", api_key="none", max_retries=0)
        worker = stack.baton("worker", options.model, name="whisper", redis_url=stack.redis_url, device="cpu")
        stack.wait_until_ready(worker, "whisper")

        def ours(speech: Speech) -> str:
            create = partial(client.audio.transcriptions.create, model="whisper", language="en")
            return str(create(file=speech.wav, response_format=options.format).text)

        for transcribe in (ours, *for_long.values(), *for_clips.values()):
            transcribe(spoken[0])  # Each one's first call is slow.
        rows, long, clips = [], joined(*spoken), spoken[: options.clips]
        if "long" in options.cases:
            case, trial = f"One file of {long.seconds:.0f} s", [joined(*spoken[:22])]
            rows.append(_compare(case, ours, for_long, [long], trial, options.rounds))
        if "clips" in options.cases:
            rows.append(_compare(f"{len(clips)} clips at once", ours, for_clips, clips, clips, options.rounds))
    header = ["Seconds of audio a second", "Baton", "faster-whisper", "Ratio", "Baton's word errors", "Its word errors"]
    print_table([*header, "Its setting"], rows)


if __name__ == "__main__":
    main()
