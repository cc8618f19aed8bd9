"""The standard load, against any OpenAI-compatible URL: `python -m bench.load URL MODEL`."""

import argparse
import asyncio
import json
import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any

import aiohttp
import uvloop

# Each is one token in the usual vocabularies.
_WORDS = (
    "time year people way day man thing woman life child world school state family student group country problem hand "
    "part place case week company system program question work government number night point home water room mother "
    "area money story fact month lot right study book eye job word business issue side kind head house service friend "
    "father power hour game line end member law car city community name president team minute idea body information"
)


@dataclass(frozen=True)
class Load:
    clients: int = 1
    requests_each: int = 4
    prompt_tokens: int = 130
    new_tokens: int = 64
    temperature: float = 0
    top_p: float = 1


@dataclass
class Reply:
    sent_at: float = field(default_factory=time.perf_counter)
    event_times: list[float] = field(default_factory=list)
    text: str = ""
    usage: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Measurement:
    tokens_per_second: float
    first_token_ms: float
    median_gap_ms: float
    p99_gap_ms: float


def percentile(values: list[float], share: float) -> float:
    return sorted(values)[min(int(len(values) * share), len(values) - 1)] if values else 0.0


def random_prompt(generator: random.Random, tokens: int) -> str:
    return " ".join(generator.choices(_WORDS.split(), k=tokens))


def session() -> aiohttp.ClientSession:
    # llama.cpp closes a connection after a stream, so every server gets a new one for each request.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=1800))


async def complete(http: aiohttp.ClientSession, url: str, body: dict[str, Any], reply: Reply | None = None) -> Reply:
    """A caller that brings its own `reply` can watch it grow."""
    reply = reply or Reply()
    body = {"stream": True, "stream_options": {"include_usage": True}} | body
    async with http.post(f"{url}/v1/completions", json=body) as response:
        if response.status != 200:
            raise RuntimeError(f"{url} answered {response.status}: {await response.text()}")
        async for line in response.content:
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                if "error" in event:
                    raise RuntimeError(f"{url} failed: {event['error']}")
                reply.usage = event.get("usage") or reply.usage
                if event["choices"]:
                    reply.event_times.append(time.perf_counter())
                    reply.text += event["choices"][0]["text"]
    return reply


async def measure(url: str, fields: dict[str, Any], load: Load, seed: object) -> Measurement:
    """`fields` name the model, and whatever else this server needs. A seed must be new to it, or its cache helps."""
    generator = random.Random(repr((seed, load)))
    fields = {"max_tokens": load.new_tokens, "temperature": load.temperature, "top_p": load.top_p} | fields
    prompts = [random_prompt(generator, load.prompt_tokens) for _ in range(load.clients * load.requests_each)]

    async def client(queue: Iterator[str]) -> list[Reply]:
        return [await complete(http, url, fields | {"prompt": prompt}) for prompt in queue]

    async with session() as http:
        started, queue = time.perf_counter(), iter(prompts)
        replies = list(chain(*await asyncio.gather(*(client(queue) for _ in range(load.clients)))))
        elapsed = time.perf_counter() - started
    gaps = [later - earlier for reply in replies for earlier, later in pairwise(reply.event_times)]
    return Measurement(
        tokens_per_second=sum(reply.usage["completion_tokens"] for reply in replies) / elapsed,
        first_token_ms=statistics.median(reply.event_times[0] - reply.sent_at for reply in replies) * 1000,
        median_gap_ms=percentile(gaps, 0.5) * 1000,
        p99_gap_ms=percentile(gaps, 0.99) * 1000,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:8000")
    parser.add_argument("model")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--fields", type=json.loads, default={"ignore_eos": True}, help="JSON to add to each request")
    arguments = parser.parse_args()
    url, fields = arguments.url.rstrip("/").removesuffix("/v1"), {"model": arguments.model} | arguments.fields
    for clients in arguments.clients:
        result = uvloop.run(measure(url, fields, Load(clients), time.time_ns()))
        print(
            f"{clients:3} clients: {result.tokens_per_second:6.1f} tokens/s, "
            f"first token {result.first_token_ms:.0f} ms, p99 between tokens {result.p99_gap_ms:.0f} ms"
        )


if __name__ == "__main__":
    main()
