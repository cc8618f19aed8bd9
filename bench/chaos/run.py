"""Drives clients and faults together, then checks every reply and what is left."""

import asyncio
import random
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import aiohttp

from bench.chaos.clients import Client, Outcome, request_number
from bench.chaos.faults import FAULTS, OTHER_FAULTS, WORKER_FAULTS, Faults, Fleet
from bench.harness.checkpoints import THINKING_TEMPLATE, write_tiny
from bench.harness.processes import wait_until
from bench.harness.release import unpack
from bench.harness.stack import Stack
from bench.load import session

_TWINS_AT_ONCE = 24
_CALM_BETWEEN_FAULTS = 0.4
# Requests repeat after this many, so that each twin serves several.
_DISTINCT_REQUESTS = 1400
_LOSSES = {"Redis restarts empty", "Redis loses its last writes"}
_DISCONNECTS = {"A gateway gets SIGKILL", "Connections drop"}
_DEATHS = {"A job kills three workers"}
# The errors that docs/promises.md allows under overlapping faults. The reply must have met one fault from each set.
_ALLOWED: dict[str, list[set[str]]] = {
    "cannot_resume": [_LOSSES, _DISCONNECTS],
    "job_killed_workers": [_DEATHS],
    "model_changed": [{*WORKER_FAULTS, *_LOSSES}],
}


@dataclass
class Verdict:
    clients: list[Client] = field(default_factory=list)
    # For each time that a fault struck: its name, when it began and ended, and whom it hit.
    strikes: list[tuple[str, float, float, list[Client]]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    allowed_errors: Counter[str] = field(default_factory=Counter)

    def pauses(self) -> dict[str, list[float]]:
        pauses: dict[str, list[float]] = defaultdict(list)
        for name, start, end, hit in self.strikes:
            pauses[name] += [pause for client in hit if (pause := client.longest_pause(start, end)) is not None]
        return pauses

    def met_by(self, client: Client) -> set[str]:
        """A fault lasts until the fleet has noticed it, which may be a second after it has been undone."""
        return {name for name, start, end, _ in self.strikes if start < client.ended_at and end + 1 > client.started_at}


def _fault_order(faults: Faults, seed: int) -> Iterator[str]:
    """Shuffled rounds, so that every kind strikes equally often."""
    generator = random.Random(seed)
    while True:
        yield from generator.sample(list(faults), len(faults))


@dataclass(frozen=True)
class Plan:
    seed: int
    min_streams: int
    num_faults: int
    open_streams: int = 24
    # Unlike workers, two releases, default timeouts, and two faults at once.
    is_hard: bool = False


async def run_chaos(folder: Path, plan: Plan) -> Verdict:
    models = [write_tiny(folder / f"tiny-{seed}", seed=seed) for seed in range(1 + plan.is_hard)]
    for model in models:
        (model / "chat_template.jinja").write_text(THINKING_TEMPLATE)
    verdict, twins = Verdict(), []
    async with session() as http:
        with Stack(folder) as stack:
            fleet = Fleet(stack, models, plan.seed, unpack(folder / "release") if plan.is_hard else None)
            await _disturbed(fleet, http, verdict, plan)
            with suppress(TimeoutError):  # Kept results, and jobs whose clients may resume, have to expire first.
                wait_until(lambda: not stack.leaks(fleet.redis.client), timeout=90 if plan.is_hard else 10)
            verdict.problems += [f"left behind: {leak}" for leak in stack.leaks(fleet.redis.client)]
        for model in models:
            (place := folder / f"twins-{model.name}").mkdir()
            with Stack(place) as stack:
                stack.redis()
                stack.worker(model, worker_ttl=60)
                twins.append(await _twins(stack.gateway().url, http, verdict.clients[:_DISTINCT_REQUESTS]))
    for number, client in enumerate(verdict.clients):
        _judge(verdict, client, number, [each[number % _DISTINCT_REQUESTS] for each in twins], plan)
    return verdict


async def _disturbed(fleet: Fleet, http: aiohttp.ClientSession, verdict: Verdict, plan: Plan) -> None:
    def strike(faults: Faults) -> None:
        for name in _fault_order(faults, plan.seed):
            if len(verdict.strikes) >= plan.num_faults or striking.done():
                return
            start = time.monotonic()
            hit = faults[name](fleet)
            if faults is not OTHER_FAULTS:
                fleet.heal()
            verdict.strikes.append((name, start, time.monotonic(), hit))
            time.sleep(_CALM_BETWEEN_FAULTS)

    async def keep_streaming() -> None:
        while not striking.done() or (len(verdict.clients) < plan.min_streams and not striking.exception()):
            number = next(numbers)
            body = request_number(plan.seed, number % _DISTINCT_REQUESTS)
            client = Client(body, key=f"chaos {number}" if number // 4 % 2 else None)
            verdict.clients.append(client)
            fleet.open_clients.append(client)
            urls = [gateway.url for gateway in fleet.gateways]
            try:
                await asyncio.wait_for(client.run(http, urls[::-1] if client.key else urls[:1]), timeout=240)
            except TimeoutError:
                client.error = {"code": "hung", "job": client.job_id}
            client.ended_at = time.monotonic()
            fleet.open_clients.remove(client)

    numbers, lanes = count(), [WORKER_FAULTS, OTHER_FAULTS] if plan.is_hard else [FAULTS]
    striking = asyncio.gather(*(asyncio.to_thread(strike, faults) for faults in lanes))
    await asyncio.gather(*(keep_streaming() for _ in range(plan.open_streams)))
    if error := striking.exception():
        verdict.problems.append(f"a fault could not be carried out: {error!r}")


async def _twins(url: str, http: aiohttp.ClientSession, clients: list[Client]) -> list[Outcome]:
    async def run(queue: Iterator[Client]) -> None:
        for twin in queue:
            await twin.run(http, [url])
            assert not twin.error, twin.error

    twins = [Client(client.body) for client in clients]
    await asyncio.gather(*map(run, [iter(twins)] * _TWINS_AT_ONCE))
    return [twin.outcome for twin in twins]


def _judge(verdict: Verdict, client: Client, number: int, twins: list[Outcome], plan: Plan) -> None:
    """A reply equals its twin on one of the models. One that ends in an error has at least begun as that twin does."""
    if not client.error:
        if client.outcome not in twins:
            verdict.problems.append(f"stream {number} ({client.job_id}) is {client.outcome}, but its twins are {twins}")
        return
    code, met, texts = client.error["code"], verdict.met_by(client), client.outcome[0]
    is_sound = any(all(twin[0].get(index, "").startswith(text) for index, text in texts.items()) for twin in twins)
    if plan.is_hard and is_sound and code in _ALLOWED and all(met & faults for faults in _ALLOWED[code]):
        verdict.allowed_errors[code] += 1
    else:
        verdict.problems.append(f"stream {number} ({client.job_id}) failed: {client.error}, after {met}")
