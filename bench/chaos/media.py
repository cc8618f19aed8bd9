"""Faults in the middle of a transcription, a speech and a picture. Each reply is compared with its undisturbed twin."""

import json
import shutil
import signal
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import httpx

from bench.first_sound import fetch_voice
from bench.harness.pipelines import write_tiny_pipeline
from bench.harness.processes import Process, wait_until
from bench.harness.servers import RedisServer
from bench.harness.stack import Stack
from bench.speech import joined, sentences, silence, words_in
from shared.chunks import UNITS
from worker.loading.checkpoint import locate


@dataclass(frozen=True)
class Kind:
    name: str
    source: Path
    path: str
    # For httpx.
    request: dict[str, Any]
    # All that must not depend on the workers, from the parts of a reply as they arrive.
    outcome: Callable[[list[bytes]], object]

    def parts(self, url: str) -> Iterator[bytes]:
        with httpx.stream("POST", url + self.path, **self.request, timeout=240) as reply:
            reply.raise_for_status()
            if "event-stream" in reply.headers["content-type"]:
                yield from (line[6:].encode() for line in reply.iter_lines() if line.startswith("data: {"))
            else:
                yield from reply.iter_bytes()


def _kill(worker: Process, _: RedisServer) -> None:
    worker.kill()


def _interrupt(worker: Process, _: RedisServer) -> None:
    worker.signal(signal.SIGINT)
    worker.wait()


def _kill_and_empty_redis(worker: Process, redis: RedisServer) -> None:
    worker.kill()
    redis.stop(keep_data=False)
    redis.start()


MEDIA_FAULTS = {
    "Its worker gets SIGKILL": _kill,
    "Its worker gets SIGINT": _interrupt,
    "Its worker is killed, and Redis restarts empty": _kill_and_empty_redis,
}


def run_media(folder: Path, faults: Collection[str] = MEDIA_FAULTS) -> list[str]:
    """Gives the problems."""
    problems = []
    for kind in _kinds(folder):
        (own := folder / kind.name).mkdir()
        with Stack(own) as stack:
            problems += [f"{kind.name}: {problem}" for problem in _disturb(stack, kind, faults)]
    return problems


def _disturb(stack: Stack, kind: Kind, faults: Collection[str]) -> Iterator[str]:
    def start() -> Process:
        settings: dict[str, Any] = {"redis_url": stack.redis_url, "device": "cpu", "threads": 1, "max_batch": 1}
        worker = stack.baton("worker", str(kind.source), name=kind.name, worker_ttl=2, **settings)
        stack.wait_until_ready(worker, kind.name)
        return worker

    def used() -> int:
        return sum(stack.status(kind.name).totals.get(unit, 0) for unit in UNITS)

    redis = stack.redis()
    url, worker = stack.gateway(job_ttl=3).url, start()
    twin, cost = kind.outcome(list(kind.parts(url))), used()
    for name in faults:
        before, parts = used(), kind.parts(url)
        first = next(parts)
        MEDIA_FAULTS[name](worker, redis)
        worker = start()
        if kind.outcome([first, *parts]) != twin:
            yield f"{name}: the reply differs from its twin"
        if "taking over" not in worker.log:
            yield f"{name}: the reply had ended before the fault"
        if (counted := used() - (0 if MEDIA_FAULTS[name] is _kill_and_empty_redis else before)) != cost:
            yield f"{name}: its usage was counted as {counted}, not {cost}"
    wait_until(lambda: not stack.leaks(redis.client, kind.name), what=f"the jobs of {kind.name} to be cleared away")


def _kinds(folder: Path) -> Iterator[Kind]:
    def transcript(parts: list[bytes]) -> object:
        *deltas, done = map(json.loads, parts)
        return words_in("".join(one["delta"] for one in deltas)), words_in(done["text"])

    def pictures(parts: list[bytes]) -> object:
        return [json.loads(part) | {"created_at": 0} for part in parts]

    recording = joined(*(part for one in islice(sentences(), 8) for part in (one, silence(10)))).wav
    form = {"data": {"model": "ear", "stream": "true"}, "files": {"file": recording}}
    yield Kind("ear", locate("openai/whisper-tiny", lambda _: None), "/v1/audio/transcriptions", form, transcript)
    said: dict[str, Any] = {
        "model": "voice",
        "voice": "alloy",
        "input": "The cat sat on the mat. " * 8,
        "response_format": "opus",
    }
    said |= {"seed": 1}  # An Ogg stream's serial number follows from it.
    yield Kind("voice", steady_voice(folder), "/v1/audio/speech", {"json": said}, b"".join)
    drawn = {"model": "brush", "prompt": "A cat", "seed": 1, "n": 2, "steps": 30, "stream": True, "partial_images": 3}
    yield Kind("brush", write_tiny_pipeline(folder / "pipeline"), "/v1/images/generations", {"json": drawn}, pictures)


def steady_voice(folder: Path) -> Path:
    """A Piper voice cannot be seeded, but without its noise it says the same each time."""
    voice, copy = fetch_voice(), folder / "steady.onnx"
    config = json.loads(Path(f"{voice}.json").read_text())
    config["inference"] |= {"noise_scale": 0, "noise_w": 0}
    Path(f"{copy}.json").write_text(json.dumps(config))
    return Path(shutil.copy(voice, copy))
