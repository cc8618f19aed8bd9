"""`python -m bench.neighbours`: how much each hard input harms the requests beside it. It fails if one harms more
than it may."""

import argparse
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from bench.harness.checkpoints import write_tiny
from bench.harness.processes import Process, wait_until
from bench.harness.stack import Stack
from bench.neighbours.clients import Neighbours
from bench.neighbours.inputs import FREE, INPUTS, MB, TIMEOUT, Input, Worker
from bench.neighbours.memory import MemoryCap
from bench.report import print_hardware, print_table
from worker.loading.checkpoint import locate

LONGEST_PAUSE = SLOWEST_HEALTH = 1.0
EXTRA_WAIT = 2.0
GATEWAY_PEAK = 500 * MB
NEAR_IDLE = 50 * MB
HEADER = ["Input", "Its outcome", "Took, s", "Stream's longest pause, s", "Slowest /health, s", "Probe's extra wait, s"]
HEADER += ["Gateway idle, peak, after, MB", "Worker's peak, MB", "Redis's longest command, s", "Falls short in"]


def measure(given: Input, stack: Stack, tiny: Path, cap: float) -> list[str]:
    def start(worker: Worker, name: str) -> Process:
        folder = locate(worker.source, lambda _: None) if worker.source else tiny
        return stack.worker(folder, worker.quirks, name=name, worker_ttl=5, speculate=False, **worker.settings)

    redis = stack.redis()
    # Not forked, or it would have torch in its memory.
    gateway = stack.gateway(forked=False, header_timeout=TIMEOUT, body_timeout=TIMEOUT)
    worker, talker = start(given.worker, "m"), "talker" if given.worker.probe else "m"
    if given.worker.probe:
        start(FREE, talker)
    path, probe = given.worker.probe or ("/v1/completions", {"prompt": "Hello", "max_tokens": 1})
    stream = {"model": talker, "prompt": "Once", "max_tokens": 1000, "ignore_eos": True, "seed": 1}
    clients = given.clients()

    neighbours = Neighbours(gateway.port, stream, (path, probe | {"model": "m"}))
    wait_until(lambda: len(neighbours.probes) >= 5 and neighbours.pauses, what="the neighbours to start")
    alone, idle = statistics.median(neighbours.probes), gateway.process.resident_bytes
    for seconds in (neighbours.pauses, neighbours.probes, neighbours.healths):
        seconds.clear()
    redis.client.slowlog_reset()
    memory, started = MemoryCap({"gateway": gateway.process, "worker": worker}, cap), time.monotonic()
    with ThreadPoolExecutor(len(clients) if given.at_once else 1) as pool:
        outcomes = Counter(pool.map(lambda client: client(gateway.port), clients))
    took = time.monotonic() - started
    neighbours.stop()
    memory.stop()

    after = 0
    if gateway.process.poll() is None:
        with suppress(TimeoutError):
            wait_until(lambda: gateway.process.resident_bytes < idle + NEAR_IDLE / 2, timeout=5)
        after = gateway.process.resident_bytes
    pause, health = max(neighbours.pauses, default=0), max(neighbours.healths, default=0)
    extra, peak = max([alone, *neighbours.probes]) - alone, max(memory.peaks["gateway"], idle)
    musts = {
        "its outcome": all(outcome.startswith(("200", "400", "closed")) for outcome in outcomes),
        "pause": pause < LONGEST_PAUSE,
        "/health": health < SLOWEST_HEALTH,
        "probe": extra < EXTRA_WAIT,
        "peak": peak < GATEWAY_PEAK,
        "after": after < idle + NEAR_IDLE,
    }
    short = [name for name, is_met in musts.items() if not is_met]
    short += sorted(neighbours.failures) + [f"{name} over the cap" for name in sorted(memory.killed)]
    return [
        given.what,
        "; ".join(f"{outcome} (x{count})" if count > 1 else outcome for outcome, count in outcomes.items()),
        f"{took:.1f}",
        *(f"{seconds:.2f}" for seconds in (pause, health, extra)),
        ", ".join(f"{size / MB:.0f}" for size in (idle, peak, after)),
        f"{memory.peaks['worker'] / MB:.0f}",
        f"{max((entry['duration'] for entry in redis.client.slowlog_get(128)), default=0) / 1e6:.2f}",
        ", ".join(short),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=INPUTS, default=list(INPUTS), help="The inputs to send.")
    parser.add_argument("--cap", type=float, default=2500, help="The MB at which a gateway or a worker is killed.")
    arguments, shortfalls = parser.parse_args(), list[str]()

    def row(name: str) -> list[str]:
        (folder := root / name).mkdir(exist_ok=True)
        with Stack(folder) as stack:
            cells = measure(INPUTS[name], stack, tiny, arguments.cap * MB)
        shortfalls.append(cells[-1])
        print(name, *cells[1:], sep=" | ", file=sys.stderr)  # The table is minutes away.
        return cells

    print_hardware()
    with tempfile.TemporaryDirectory() as temporary:
        tiny = write_tiny((root := Path(temporary)) / "tiny")
        print_table(HEADER, map(row, arguments.only))
    sys.exit(any(shortfalls))


if __name__ == "__main__":
    main()
