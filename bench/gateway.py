"""The gateway and the queue, with a worker whose model costs nothing: `python -m bench.gateway`."""

import argparse
import asyncio
import json
import resource
import secrets
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
import uvloop

from bench.harness.checkpoints import write_tiny
from bench.harness.processes import Process
from bench.harness.stack import MODEL, Gateway, Stack
from bench.harness.workers import Quirks
from bench.load import session
from bench.report import print_hardware, print_table, ratio, summary
from cli.embedded_redis import LOOPBACK, free_port
from shared.api_keys import hashed, new_key
from shared.redis.names import API_KEYS

MEGABYTE = 10**6
_KEY = f"sk-{secrets.token_hex(32)}"  # LiteLLM does not start without one.
Figures = dict[str, list[float]]


def body(tokens: int, *, stream: bool = True) -> dict[str, Any]:
    return {"model": MODEL, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": tokens, "stream": stream}


async def count_events(http: aiohttp.ClientSession, server: Gateway, request: dict[str, Any]) -> int:
    async with http.post(f"{server.url}/v1/chat/completions", json=request, raise_for_status=True) as response:
        content = await response.read()
    if b'"error"' in content:
        raise RuntimeError(content[-300:])
    return content.count(b"data: {")


async def until(condition: Callable[[], bool]) -> None:
    async with asyncio.timeout(300):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


class Bench:
    def __init__(self, stack: Stack, arguments: argparse.Namespace) -> None:
        self.stack, self.rounds, self.litellm = stack, arguments.rounds, arguments.litellm
        self.redis = stack.redis()
        self.model = write_tiny(stack.folder / MODEL)

    def worker(self, step_seconds: float, **settings: Any) -> Process:
        return self.stack.worker(self.model, Quirks(step_seconds, is_free=True), worker_ttl=10, **settings)

    def bare(self) -> Gateway:
        port = free_port()
        process = self.stack.run([sys.executable, str(Path(__file__).with_name("bare.py")), str(port)])
        process.wait_for_log("running on")
        return Gateway(process, port)

    def proxy(self, upstream: Gateway) -> Gateway:
        route = {"model": f"openai/{MODEL}", "api_base": f"{upstream.url}/v1", "api_key": "none"}
        config, port = self.stack.folder / "litellm.yaml", free_port()
        config.write_text(json.dumps({"model_list": [{"model_name": MODEL, "litellm_params": route}]}))
        command = [self.litellm, "--config", str(config), "--host", LOOPBACK, "--port", str(port)]
        offline = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "LITELLM_TELEMETRY": "False"}
        process = self.stack.run(command, offline | {"LITELLM_MASTER_KEY": _KEY})
        process.wait_for_log("running on")
        return Gateway(process, port)

    async def latency(self) -> None:
        """A one-token request on an open connection, less the time that the bare server takes for it."""
        self.worker(0)
        bare = self.bare()
        servers = {"Baton": self.stack.gateway(forked=False)} | ({"LiteLLM": self.proxy(bare)} if self.litellm else {})

        async def median_ms(server: Gateway, stream: bool) -> float:
            times = []
            for _ in range(300):
                started = time.perf_counter()
                await count_events(http, server, body(1, stream=stream))
                times.append(time.perf_counter() - started)
            return statistics.median(times) * 1000

        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {_KEY}"}) as http:
            for stream in (False, True):
                added: Figures = defaultdict(list)
                for _ in range(self.rounds):
                    direct = await median_ms(bare, stream)
                    for name, server in servers.items():
                        added[name].append(await median_ms(server, stream) - direct)
                rows = ([name, summary(values), ratio(added["Baton"], values)] for name, values in added.items())
                print_table(["Streamed" if stream else "Unstreamed", "Latency added, ms", "Baton / this"], rows)

    async def keys(self) -> None:
        """The same request through a gateway that checks no key, and through one that does, request by request."""
        self.worker(0)
        limits = {"requests_per_minute": 10**9, "tokens_per_minute": 10**9, "concurrency": 100}
        made = {"a key": new_key(), "a key with all three limits": new_key(**limits)}
        for secret, key in made.values():
            self.redis.client.hset(API_KEYS, hashed(secret), msgspec.json.encode(key))
        guarded = self.stack.gateway(forked=False, auth=True)
        cases = {"no --auth": (self.stack.gateway(forked=False), "none")}
        cases |= {name: (guarded, secret) for name, (secret, _) in made.items()}
        medians: Figures = defaultdict(list)
        async with aiohttp.ClientSession() as http:
            for _ in range(self.rounds):
                times: Figures = defaultdict(list)
                for name, (server, secret) in list(cases.items()) * 400:
                    http.headers["Authorization"] = f"Bearer {secret}"
                    await asyncio.sleep(0.002)  # Or one case would be timed while the last is still clearing up.
                    started = time.perf_counter()
                    await count_events(http, server, body(1, stream=False))
                    times[name].append(time.perf_counter() - started)
                for name, values in times.items():
                    medians[name].append(statistics.median(values) * 1000)
        rows = ([name, summary(values), ratio(values, medians["no --auth"])] for name, values in medians.items())
        print_table(["", "Latency, ms", "Ratio"], rows)

    async def relaying(self) -> None:
        """64 streams of 1,000 chunks, counted against the server's own CPU time: the others need the cores too."""
        self.worker(0.004, max_batch=64, flush_interval=0)
        gateway, bare = self.stack.gateway(forked=False, job_ttl=60), self.bare()
        rates: Figures = defaultdict(list)
        redis_cost = []

        async def run(server: Gateway, *, is_held_back: bool = False) -> tuple[int, float]:
            cpu = server.process.cpu_seconds
            streams = asyncio.gather(*(count_events(http, server, body(1000)) for _ in range(64)))
            if is_held_back:  # One worker cannot keep a gateway busy, so its chunks are left to pile up first.
                await until(lambda: self._unfinished == 64)
                server.process.signal(signal.SIGSTOP)
                await until(lambda: self._unfinished == 0)
                server.process.signal(signal.SIGCONT)
            return sum(await streams), server.process.cpu_seconds - cpu

        async with session() as http:
            for _ in range(self.rounds):
                events, cpu = await run(bare)
                rates["bare FastAPI"].append(events / cpu)
                redis_cpu, published = self.redis.process.cpu_seconds, self._published
                events, cpu = await run(gateway)
                rates["Baton, keeping up: one write for each chunk"].append(events / cpu)
                redis_cost.append((self.redis.process.cpu_seconds - redis_cpu) / (self._published - published) * 1e6)
                published = self._published
                _, cpu = await run(gateway, is_held_back=True)
                rates["Baton, saturated: chunks share writes"].append((self._published - published) / cpu)
        rows = ([name, summary(values), ratio(values, rates["bare FastAPI"])] for name, values in rates.items())
        print_table(["", "Chunks per CPU second", "Ratio"], rows)
        print_table(["Redis CPU per chunk, µs"], [[summary(redis_cost)]])

    async def open_streams(self) -> None:
        """Each gets 64 tokens, five a second."""
        self.worker(0.2, max_batch=2000)
        rows = []
        for count in (200, 2000):
            gateway = self.stack.gateway(forked=False, max_queue=count)
            idle, cpu, peak, most_open = gateway.process.resident_bytes, gateway.process.cpu_seconds, 0, 0
            async with session() as http:
                streams = asyncio.gather(*(count_events(http, gateway, body(64)) for _ in range(count)))
                while not streams.done():
                    await asyncio.wait([streams], timeout=0.5)
                    peak, most_open = max(peak, gateway.process.resident_bytes), max(most_open, self._unfinished)
                await streams
            each = [f"{(peak - idle) / count / 1000:.0f}", f"{(gateway.process.cpu_seconds - cpu) / count * 1000:.1f}"]
            rows.append([str(most_open), f"{idle / MEGABYTE:.0f}", f"{peak / MEGABYTE:.0f}", *each])
        print_table(["Open streams", "Idle, MB", "Peak, MB", "kB each", "Gateway CPU each, ms"], rows)

    async def waiting_jobs(self) -> None:
        """They queue with no worker, and then one comes."""
        rows, worker = [], self.worker(0)
        for count in (1000, 10000):
            worker.kill()
            gateway = self.stack.gateway(forked=False, max_queue=count)
            idle, started = gateway.process.resident_bytes, time.perf_counter()
            async with session() as http:
                replies = []
                for _ in range(count // 500):  # Half a thousand at a time stays within the listen backlog.
                    request = body(1, stream=False)
                    replies += [asyncio.create_task(count_events(http, gateway, request)) for _ in range(500)]
                    await until(lambda: self._unfinished >= len(replies))  # noqa: B023
                queueing, memory = time.perf_counter() - started, gateway.process.resident_bytes - idle
                worker = await asyncio.to_thread(self.worker, 0.001)
                started = time.perf_counter()
                await asyncio.gather(*replies)
            each = (queueing * 1000, (time.perf_counter() - started) * 1000, memory / 1000)
            rows.append([str(count), *(f"{value / count:.2f}" for value in each)])
        print_table(["Waiting jobs", "To queue each, ms", "To serve each, ms", "Gateway memory each, kB"], rows)

    @property
    def _unfinished(self) -> int:
        return int(self.redis.client.xlen(f"baton:{{{MODEL}}}:jobs"))

    @property
    def _published(self) -> int:
        return int(self.redis.client.info("commandstats").get("cmdstat_publish", {"calls": 0})["calls"])


PARTS = ["latency", "keys", "relaying", "open_streams", "waiting_jobs"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--litellm", help="the full path of the litellm program, with its proxy extra")
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print_hardware()
    for part in arguments.only:
        with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
            uvloop.run(getattr(Bench(stack, arguments), part)())


if __name__ == "__main__":
    main()
