"""What admin and tracing add to a request, against a tree that has neither: `python -m bench.overhead`.

Each side is a whole fleet with a worker whose model costs nothing, so nothing hides the difference. The baseline runs
twice: how far its two fleets differ is the noise. The sides with a key check it, and hold it to limits that it never
reaches.
"""

import argparse
import asyncio
import random
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil
import uvloop

from bench.collector import Collector
from bench.gateway import body, count_events
from bench.harness.checkpoints import write_tiny
from bench.harness.processes import BATON, Process
from bench.harness.release import Release
from bench.harness.stack import MODEL, Gateway, Stack, flags
from bench.harness.workers import Quirks
from bench.report import print_hardware, print_progress, print_table

# The last commit before admin and tracing.
BASELINE = "85c556d"
LIMIT = 0.05
_ROOT = Path(__file__).parents[1]
_REQUESTS = {"1 token, whole": body(1, stream=False), "1 token, streamed": body(1), "64 tokens, streamed": body(64)}
_BASE, _KEYED_BASE = "Baseline", "Baseline, with a key"
_KEY_LIMITS: dict[str, Any] = {"rpm": 10**8, "tpm": 10**10, "concurrency": 100}
# Or one fleet would be timed while the last is still clearing up.
_PAUSE = 0.002


class Side(NamedTuple):
    tree: Path
    has_key: bool = False
    environment: dict[str, str] | None = None

    @property
    def base(self) -> str:
        return _KEYED_BASE if self.has_key else _BASE


@dataclass
class Fleet:
    gateway: Gateway
    processes: list[Process]
    headers: dict[str, str] = field(default_factory=dict)

    @property
    def cpu_seconds(self) -> float:
        """Of its gateway, its worker and its Redis. Linux also has it in nanoseconds, where psutil gives ticks."""
        threads = [file for one in self.processes for file in Path(f"/proc/{one.pid}/task").glob("*/schedstat")]
        if psutil.LINUX and threads:
            return sum(int(file.read_text().split()[0]) for file in threads) / 1e9
        return sum(process.cpu_seconds for process in self.processes)


def start(stack: Stack, side: Side, tiny: Path) -> Fleet:
    """Every side is started in the same way, from its own source."""
    redis, release, headers = stack.redis(), Release(side.tree), {}
    worker = release.worker(stack, tiny, Quirks(is_free=True), worker_ttl=10)
    stack.wait_until_ready(worker)
    if side.has_key:
        secret = release.baton(stack, "keys", "add", "bench", **_KEY_LIMITS).wait_for_log(r"(sk-baton-\w+)\n")[1]
        headers = {"authorization": f"Bearer {secret}"}
    words = [*BATON, "api", *flags({"redis_url": stack.redis_url, "port": 0, "auth": side.has_key})]
    process = stack.run(
        words, {"PYTHONPATH": str(side.tree), "OTEL_TRACES_EXPORTER": "none"} | (side.environment or {})
    )
    port = int(process.wait_for_log(r"Listening on \S+ port (\d+)")[1])
    return Fleet(Gateway(process, port), [process, worker, redis.process], headers)


async def one_round(fleets: dict[str, Fleet], request: dict[str, Any], count: int) -> dict[str, tuple[float, float]]:
    """Each fleet's median latency and its CPU time for a request. They take turns, request by request."""
    times: dict[str, list[float]] = defaultdict(list)
    before = {name: fleet.cpu_seconds for name, fleet in fleets.items()}
    async with AsyncExitStack() as sessions:
        http = {
            name: await sessions.enter_async_context(aiohttp.ClientSession(headers=fleet.headers))
            for name, fleet in fleets.items()
        }
        for _ in range(count):
            for name in random.sample(list(fleets), len(fleets)):
                await asyncio.sleep(_PAUSE)
                started = time.perf_counter()
                await count_events(http[name], fleets[name].gateway, request)
                times[name].append(time.perf_counter() - started)
    return {
        name: (statistics.median(times[name]), (fleet.cpu_seconds - before[name]) / count)
        for name, fleet in fleets.items()
    }


def _cells(ours: list[float], base: list[float]) -> tuple[list[str], float]:
    added = [one / other - 1 for one, other in zip(ours, base, strict=True)]
    middle = statistics.median(added)
    return [f"{statistics.median(ours) * 1000:.3f}", f"{middle:+.1%} ({min(added):+.1%} to {max(added):+.1%})"], middle


def _baseline(given: str, folder: Path) -> Path:
    if Path(given).is_dir():
        return Path(given).resolve()
    archive = subprocess.run(["git", "archive", given, "--"], cwd=_ROOT, capture_output=True)
    if archive.returncode:
        raise SystemExit(f"--baseline: {given} is neither a folder nor a commit of this checkout.")
    folder.mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", default=BASELINE, help="a commit, or a folder of source")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=300, help="of each kind, to each fleet, in each round")
    arguments = parser.parse_args()
    print_hardware()
    worst = {"latency": -1.0, "CPU time": -1.0}
    with tempfile.TemporaryDirectory() as name, ExitStack() as running:
        folder, collector = Path(name), running.enter_context(Collector())
        old, tiny = _baseline(arguments.baseline, folder / "baseline"), write_tiny(folder / MODEL)
        traced = collector.environment | {"OTEL_TRACES_EXPORTER": "otlp"}
        sides = {
            _BASE: Side(old),
            "Baseline again": Side(old),
            "Now": Side(_ROOT),
            "Now, traced": Side(_ROOT, environment=traced),
            _KEYED_BASE: Side(old, has_key=True),
            "Now, with a key": Side(_ROOT, has_key=True),
        }
        fleets = {}
        for number, (label, side) in enumerate(sides.items()):
            (own := folder / str(number)).mkdir()
            fleets[label] = start(running.enter_context(Stack(own)), side, tiny)
        for kind, request in _REQUESTS.items():
            print_progress(kind)
            uvloop.run(one_round(fleets, request, 30))  # To warm up.
            rounds = [uvloop.run(one_round(fleets, request, arguments.requests)) for _ in range(arguments.rounds)]
            rows = []
            for label, side in sides.items():
                rows.append([label])
                for place, measure in enumerate(worst):
                    ours, base = ([one[which][place] for one in rounds] for which in (label, side.base))
                    cells, added = _cells(ours, base)
                    rows[-1] += cells
                    if side.tree == _ROOT and not side.environment:
                        worst[measure] = max(worst[measure], added)
            print_table([kind, "Latency, ms", "Added", "CPU, ms", "Added"], rows)
        print(f"\n{len(collector.spans)} spans had reached the collector.")
    most = " and ".join(f"{added:+.1%} to its {measure}" for measure, added in worst.items())
    print(f"Untraced, with a key or without, a request has added at most {most}; the limit is {LIMIT:.0%}.")
    raise SystemExit(max(worst.values()) >= LIMIT)


if __name__ == "__main__":
    main()
