"""What a large or distant fleet costs Redis: `python -m bench.fleet`."""

import argparse
import asyncio
import gc
import resource
import signal
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import cast

import aiohttp
import uvloop

from api.jobs.follow import Reader, new_job_id
from bench.gateway import body, count_events
from bench.harness.checkpoints import write_tiny
from bench.harness.processes import Process, wait_until
from bench.harness.release import COMMIT, unpack
from bench.harness.stack import MODEL, Stack
from bench.harness.workers import Quirks
from bench.load import complete, percentile
from bench.report import print_hardware, print_table, ratio, summary
from shared.jobs import GenerateJob
from shared.queue.job_queue import Claimant, JobQueue, Retention
from shared.redis.link import Link
from shared.redis.subscriber import Subscriber
from shared.settings import GatewaySettings, WorkerSettings
from worker.engine.protocol import Output
from worker.loading.load import load_model
from worker.queue.claim import Claimer
from worker.queue.commit import Committer
from worker.queue.heartbeat import Heartbeat
from worker.queue.holdings import Holdings
from worker.runner import Runner, Update
from worker.tasks.base import AnyTask

JOB_SECONDS = 0.05
ROUND_SECONDS = 6


class _TimedRunner:
    """Stands in for the engine's thread: every job makes its one token after JOB_SECONDS."""

    def __init__(self, deliver: Callable[[list[Update]], None]) -> None:
        self._deliver = deliver

    def start(self, task: AnyTask) -> None:
        delta = task.choices[0].advance(Output(task.choices[0], [65]))
        asyncio.get_running_loop().call_later(JOB_SECONDS, self._deliver, [Update(task, delta, is_last=True)])


def simulate(folder: Path, url: str, count: int) -> None:
    """Workers' real queue code at its default settings, all in one process, each with connections of its own."""
    settings = WorkerSettings(redis_url=url, dtype="float32", threads=1)
    model = load_model(str(folder), settings, lambda _: None)

    async def work(delay: float) -> None:
        await asyncio.sleep(delay)
        holdings = Holdings()
        holdings.capacity, heartbeat = settings.max_batch, Heartbeat(Link(url), MODEL, holdings, settings)
        claimant = Claimant(heartbeat.id, model.fingerprint, (), model.tasks, model.engine.info.context_length)
        committer = Committer(heartbeat, holdings, claimant, settings.flush_interval)
        claimer = Claimer(heartbeat, holdings, committer, cast(Runner, _TimedRunner(committer.post)), model, claimant)
        await heartbeat.become_ready(model, claimant)
        duties = (heartbeat.keep_sending, heartbeat.keep_sweeping, heartbeat.doorbell.keep_listening)
        others = (committer.keep_flushing, claimer.keep_claiming, claimer.keep_watching)
        await asyncio.gather(*(duty() for duty in (*duties, *others)))

    async def all_work() -> None:
        await asyncio.gather(*(work(number / count) for number in range(count)))

    gc.disable()  # One collection here would pause every worker at once.
    uvloop.run(all_work())


async def offer(url: str, rate: int) -> list[float]:
    """Jobs at a steady rate, through the real reader. Gives the time that each took."""
    link, settings = Link(url), GatewaySettings()
    queue, subscriber, started = JobQueue(link, MODEL), Subscriber(link), time.perf_counter()
    job = GenerateJob(model=MODEL, dialect="bench", created=0, seed=0, prompts=["Hello"], max_tokens=1)

    async def one() -> float:
        reader, sent = Reader(queue, subscriber, settings, new_job_id(), job, Retention(15_000)), time.perf_counter()
        await reader.open()
        await reader.read_whole()
        await reader.close()
        return time.perf_counter() - sent

    tasks = []
    for number in range(rate * ROUND_SECONDS):
        await asyncio.sleep(started + number / rate - time.perf_counter())
        tasks.append(asyncio.create_task(one()))
    times = await asyncio.gather(*tasks)
    await subscriber.close()
    await link.close()
    return times


def scale(stack: Stack, model: Path, rounds: int) -> None:
    rows, costs = [], dict[int, list[float]]()
    for count in (10, 200):
        redis = stack.redis()
        stack.redis_url = redis.url
        workers = stack.fork(simulate, model, redis.url, count)
        wait_until(lambda: redis.client.zcard(f"baton:{{{MODEL}}}:ready") == count)  # noqa: B023

        def cpu() -> float:
            used = redis.client.info("cpu")  # noqa: B023
            return float(used["used_cpu_sys"] + used["used_cpu_user"])

        uvloop.run(offer(redis.url, 100))  # Workers open their connections as they need them.
        before = cpu()
        time.sleep(ROUND_SECONDS)
        idle, costs[count], carried, times = (cpu() - before) / ROUND_SECONDS, [], [], []
        for _ in range(rounds):
            before, started = cpu(), time.perf_counter()
            times += (took := uvloop.run(offer(redis.url, 520)))
            costs[count].append((cpu() - before) / len(took) * 1e6)
            carried.append(len(took) / (time.perf_counter() - started))
        waits = [f"{(percentile(times, share) - JOB_SECONDS) * 1000:.0f}" for share in (0.5, 0.99)]
        figures = [summary(costs[count]), ratio(costs[count], costs[10]), summary(carried), *waits]
        rows.append([str(count), f"{idle:.1%}", *figures])
        workers.kill()
    header = ["Workers", "Redis's CPU, idle", "For each job, µs", "Ratio", "Jobs a second", "Queue's delay p50, ms"]
    print_table([*header, "p99"], rows)


def distance(stack: Stack, model: Path, rounds: int) -> None:
    """64 clients send one-token requests to one worker whose round trip to Redis takes 20 ms."""

    async def rate() -> float:
        async def client() -> int:
            count = 0
            while time.perf_counter() < started + ROUND_SECONDS / 2:
                count += bool(await count_events(http, gateway, body(1)))
            return count

        async with aiohttp.ClientSession() as http:
            started = time.perf_counter()
            return sum(await asyncio.gather(*(client() for _ in range(64)))) / (time.perf_counter() - started)

    rates = {}
    for name, release in {COMMIT: unpack(stack.folder / "release"), "Now": None}.items():
        redis, quirks = stack.redis(), Quirks(is_free=True)
        stack.redis_url, proxy = redis.url, stack.proxy(redis.port)
        proxy.delay = 0.01
        worker = release.worker(stack, model, quirks, redis_url=proxy.url) if release else None
        stack.wait_until_ready(worker := worker or stack.worker(model, quirks, redis_url=proxy.url, worker_ttl=5))
        gateway = release.gateway(stack) if release else stack.gateway(forked=False)
        rates[name] = [uvloop.run(rate()) for _ in range(rounds)]
        worker.kill()
    rows = ([name, summary(values), ratio(values, rates[COMMIT])] for name, values in rates.items())
    print_table(["20 ms from Redis", "Jobs a second", "Ratio"], rows)


def crash(stack: Stack, model: Path, rounds: int) -> None:
    """The longest pause in a stream whose worker gets SIGKILL, one of three at the default --worker-ttl."""

    async def pause(victims: int) -> float:
        async with aiohttp.ClientSession() as http:
            request = {"model": MODEL, "prompt": "Hello", "max_tokens": 150, "ignore_eos": True}
            reply = asyncio.create_task(complete(http, gateway.url, request))
            await asyncio.sleep(2.2)
            watchers = redis.client.mget(f"baton:{{{MODEL}}}:watcher:1", f"baton:{{{MODEL}}}:watcher:2")
            doomed = sorted(stack.status().workers, key=lambda worker: (-worker.running, worker.id not in watchers))
            for worker in [worker for worker in workers if worker.pid in [one.pid for one in doomed[:victims]]]:
                worker.signal(signal.SIGKILL)
                workers.remove(worker)
            return max(later - earlier for earlier, later in pairwise((await reply).event_times))

    redis, gateway, workers, rows = stack.redis(), stack.gateway(), list[Process](), []
    for victims, name in ((1, "Its worker"), (2, "Its worker and a watcher, at once")):
        pauses = []
        for _ in range(3 * rounds):
            workers += [
                stack.worker(model, Quirks(0.02), worker_ttl=5, speculate=False) for _ in range(3 - len(workers))
            ]
            pauses.append(uvloop.run(pause(victims)))
        rows.append([name, summary(pauses)])
    print_table(["Killed", "Pause, s"], rows)


PARTS = {"scale": scale, "distance": distance, "crash": crash}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=list(PARTS), choices=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    print_hardware()
    for part in arguments.only:
        with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
            PARTS[part](stack, write_tiny(stack.folder / MODEL), arguments.rounds)


if __name__ == "__main__":
    main()
