"""The working tree against the last release, in alternating rounds: `python -m bench.release`."""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import aiohttp
import uvloop

from bench.gateway import body, count_events
from bench.harness.checkpoints import write_tiny
from bench.harness.processes import BATON, Process
from bench.harness.release import COMMIT, Release, unpack
from bench.harness.stack import MODEL, Gateway, Stack, flags
from bench.harness.workers import Quirks
from bench.load import Load, measure
from bench.report import print_hardware, print_table, ratio, summary
from shared.settings import DEFAULT_MODEL


def start(stack: Stack, release: Release | None, tiny: Path, real: str) -> Gateway:
    """A fleet with a real model, and with two workers that cost nothing: one unpaced, and one that streams."""

    def free(name: str, step_seconds: float, **settings: Any) -> Process:
        quirks, settings = Quirks(step_seconds, is_free=True), settings | {"name": name, "worker_ttl": 10}
        return release.worker(stack, tiny, quirks, **settings) if release else stack.worker(tiny, quirks, **settings)

    stack.redis()
    words = ["worker", real, *flags({"name": "real", "redis_url": stack.redis_url, "kv_cache_tokens": 8192})]
    workers = {"real": release.baton(stack, *words) if release else stack.run([*BATON, *words])}
    workers |= {MODEL: free(MODEL, 0), "paced": free("paced", 0.004, max_batch=64, flush_interval=0)}
    for name, worker in workers.items():
        stack.wait_until_ready(worker, name)
    return release.gateway(stack) if release else stack.gateway(forked=False)


async def one_round(gateway: Gateway, seed: int) -> dict[str, float]:
    async def timed(count: int) -> list[float]:
        times = []
        for _ in range(count):
            started = time.perf_counter()
            await count_events(http, gateway, body(1))
            times.append(time.perf_counter() - started)
        return times

    async with aiohttp.ClientSession() as http:
        figures = {"Latency of a one-token request, ms": statistics.median(await timed(300)) * 1000}
        started = time.perf_counter()
        await asyncio.gather(*(timed(40) for _ in range(32)))
        figures["One-token requests a second, 32 clients"] = 32 * 40 / (time.perf_counter() - started)
        cpu, request = gateway.process.cpu_seconds, body(500) | {"model": "paced"}
        events = sum(await asyncio.gather(*(count_events(http, gateway, request) for _ in range(64))))
        figures["Chunks relayed per CPU second"] = events / (gateway.process.cpu_seconds - cpu)
    for clients, requests_each in ((1, 2), (16, 1)):
        result = await measure(gateway.url, {"model": "real", "ignore_eos": True}, Load(clients, requests_each), seed)
        figures[f"Tokens a second, {clients} at a time"] = result.tokens_per_second
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print_hardware()
    with tempfile.TemporaryDirectory() as name, Stack(folder := Path(name)) as new, Stack(folder / "old") as old:
        old.folder.mkdir()
        tiny, release = write_tiny(folder / MODEL), unpack(folder / "release")
        gateways = [start(new, None, tiny, arguments.model), start(old, release, tiny, arguments.model)]
        figures: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
        for number in range(arguments.rounds):
            for side in (0, 1) if number % 2 else (1, 0):
                for what, value in uvloop.run(one_round(gateways[side], number)).items():
                    figures[what][side].append(value)
    rows = ([what, summary(ours), summary(theirs), ratio(ours, theirs)] for what, (ours, theirs) in figures.items())
    print_table(["", "Now", COMMIT, "Ratio"], rows)


if __name__ == "__main__":
    main()
