"""Drives clients and faults together, then checks every reply and what is left."""

import asyncio
import random
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count, islice
from pathlib import Path

import aiohttp

from bench.chaos.clients import Client, request_number
from bench.chaos.faults import FAULTS, Fleet
from bench.harness.checkpoints import THINKING_TEMPLATE, write_tiny
from bench.harness.processes import wait_until
from bench.harness.stack import Stack
from bench.load import session

_TWINS_AT_ONCE = 24
_CALM_BETWEEN_FAULTS = 0.4


@dataclass
class Verdict:
    clients: list[Client] = field(default_factory=list)
    # For each time that a fault struck: its name, when it began and ended, and whom it hit.
    strikes: list[tuple[str, float, float, list[Client]]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def pauses(self) -> dict[str, list[float]]:
        pauses: dict[str, list[float]] = defaultdict(list)
        for name, start, end, hit in self.strikes:
            pauses[name] += [pause for client in hit if (pause := client.longest_pause(start, end)) is not None]
        return pauses


def _fault_order(seed: int) -> Iterator[str]:
    """Shuffled rounds, so that every kind strikes equally often."""
    generator = random.Random(seed)
    while True:
        yield from generator.sample(list(FAULTS), len(FAULTS))


@dataclass(frozen=True)
class Plan:
    seed: int
    min_streams: int
    num_faults: int
    open_streams: int = 24


async def run_chaos(folder: Path, plan: Plan) -> Verdict:
    model, verdict = write_tiny(folder / "tiny"), Verdict()
    (model / "chat_template.jinja").write_text(THINKING_TEMPLATE)
    async with session() as http:
        with Stack(folder) as stack:
            fleet = Fleet(stack, model, plan.seed)
            await _disturbed(fleet, http, verdict, plan)
            with suppress(TimeoutError):  # Kept results have three seconds to live.
                wait_until(lambda: not stack.leaks(fleet.redis.client), timeout=10)
            verdict.problems += [f"left behind: {leak}" for leak in stack.leaks(fleet.redis.client)]
        (folder / "twins").mkdir()
        with Stack(folder / "twins") as stack:
            stack.redis()
            stack.worker(model, worker_ttl=60)
            await _compare_with_twins(stack.gateway().url, http, verdict)
    return verdict


async def _disturbed(fleet: Fleet, http: aiohttp.ClientSession, verdict: Verdict, plan: Plan) -> None:
    def strike() -> None:
        for name in islice(_fault_order(plan.seed), plan.num_faults):
            start = time.monotonic()
            hit = FAULTS[name](fleet)
            fleet.heal()
            verdict.strikes.append((name, start, time.monotonic(), hit))
            time.sleep(_CALM_BETWEEN_FAULTS)

    async def keep_streaming() -> None:
        while not striking.done() or (len(verdict.clients) < plan.min_streams and not striking.exception()):
            number = next(numbers)
            client = Client(request_number(plan.seed, number), key=f"chaos {number}" if number // 4 % 2 else None)
            verdict.clients.append(client)
            fleet.open_clients.append(client)
            urls = [gateway.url for gateway in fleet.gateways]
            await asyncio.wait_for(client.run(http, urls[::-1] if client.key else urls[:1]), timeout=120)
            fleet.open_clients.remove(client)

    numbers, striking = count(), asyncio.ensure_future(asyncio.to_thread(strike))
    await asyncio.gather(striking, *(keep_streaming() for _ in range(plan.open_streams)))


async def _compare_with_twins(url: str, http: aiohttp.ClientSession, verdict: Verdict) -> None:
    async def compare(queue: Iterator[tuple[int, Client]]) -> None:
        for number, client in queue:
            twin = Client(client.body)
            await twin.run(http, [url])
            if error := client.error or twin.error:
                verdict.problems.append(f"stream {number} failed: {error}")
            elif client.outcome != twin.outcome:
                verdict.problems.append(f"stream {number} is {client.outcome}, but its twin is {twin.outcome}")

    queue = enumerate(verdict.clients)
    await asyncio.gather(*(compare(queue) for _ in range(_TWINS_AT_ONCE)))
