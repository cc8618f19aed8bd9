"""The wait for the first sound, through HTTP and Redis, against Piper called directly: `python -m bench.first_sound`.

The two take turns, with the same voice and threads, and each finishes its text before the other begins."""

import argparse
import http.client
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

from bench.harness.stack import Stack
from bench.report import print_hardware, print_table, ratio, summary
from worker.loading.checkpoint import locate
from worker.loading.hardware import available_cores

MUST, GOAL = 1.3, 1.1
_REST = " Please mind the gap."
_OPENINGS = {
    "usual": "The train to the coast leaves from the second platform at a quarter past nine.",
    "short": "Good morning to you.",
}


def fetch_voice() -> Path:
    return locate("rhasspy/piper-voices:en_US-ljspeech-medium", lambda _: None)


def _directly(path: Path, threads: int) -> Callable[[str], Iterable[bytes]]:
    import onnxruntime
    from piper import PiperConfig, PiperVoice

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    config = PiperConfig.from_dict(json.loads(Path(f"{path}.json").read_text()))
    voice = PiperVoice(onnxruntime.InferenceSession(str(path), options), config)
    return lambda text: (chunk.audio_int16_bytes for chunk in voice.synthesize(text))


def _through_baton(connection: http.client.HTTPConnection, audio_format: str, text: str) -> Iterable[bytes]:
    body = json.dumps({"model": "voice", "voice": "alloy", "input": text, "response_format": audio_format})
    connection.request("POST", "/v1/audio/speech", body.encode(), {"content-type": "application/json"})
    reply = connection.getresponse()
    if reply.status != 200:
        raise RuntimeError(reply.read().decode())
    yield reply.read(2048)
    yield reply.read()


def _first_sound_ms(speak: Callable[[str], Iterable[bytes]], text: str) -> float:
    time.sleep(0.1)  # Until the threads of the one before have stopped spinning.
    began = time.perf_counter()
    arrivals = [time.perf_counter() for _ in speak(text)]
    return (arrivals[0] - began) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--threads", type=int, default=available_cores())
    arguments, voice = parser.parse_args(), fetch_voice()
    print_hardware()
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        stack.redis()
        settings = {"redis_url": stack.redis_url, "name": "voice", "threads": arguments.threads}
        worker = stack.baton("worker", str(voice), forked=False, **settings)
        connection = http.client.HTTPConnection("127.0.0.1", stack.gateway(forked=False).port)
        speakers = {"Piper": _directly(voice, arguments.threads)}
        speakers |= {one: partial(_through_baton, connection, one) for one in ("pcm", "mp3")}
        stack.wait_until_ready(worker, "voice")
        waits: dict[str, dict[str, list[float]]] = {opening: {name: [] for name in speakers} for opening in _OPENINGS}
        for number in range(arguments.rounds + 1):
            for opening, sentence in _OPENINGS.items():
                for name, speak in speakers.items():
                    wait = _first_sound_ms(speak, sentence + _REST)
                    if number:  # The first round warms up.
                        waits[opening][name].append(wait)
    print_table(
        ["Characters in the first sentence", "Format", "Piper, ms", "Baton, ms", "The wait"],
        (
            [str(len(_OPENINGS[opening])), one, summary(ms["Piper"]), summary(ms[one]), ratio(ms[one], ms["Piper"])]
            for opening, ms in waits.items()
            for one in ("pcm", "mp3")
        ),
    )
    found = statistics.median(waits["usual"]["pcm"]) / statistics.median(waits["usual"]["Piper"])
    print(f"\nThe first row, where both give PCM: {found:.2f}x. It must be at most {MUST}x; the goal is {GOAL}x.")
    sys.exit(found > MUST)


if __name__ == "__main__":
    main()
