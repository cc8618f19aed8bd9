"""A small fleet and the faults that befall it. Each fault returns the clients that it hit."""

import asyncio
import random
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import httpx
import redis

from bench.chaos.clients import Client
from bench.harness.processes import Process, wait_until
from bench.harness.release import Release
from bench.harness.stack import MODEL, Gateway, Stack
from bench.harness.workers import Quirks
from shared.redis.names import ModelKeys

OUTAGE = 0.3
_KEYS = ModelKeys(MODEL)
_SLOW = Quirks(0.02)
_PATIENCE = 120

T = TypeVar("T")


def _wait_for(condition: Callable[[], T | None]) -> T:
    """Another fault may have Redis down meanwhile."""

    def ask() -> T | None:
        with suppress(redis.RedisError):
            return condition()
        return None

    return wait_until(ask, _PATIENCE, str(condition))


class Fleet:
    def __init__(self, stack: Stack, models: list[Path], seed: int, release: Release | None) -> None:
        """With a release, the fleet is mixed, has its default timeouts, and meets two faults at once."""
        self.stack, self._release, self._random = stack, release, random.Random(seed)
        self.loop = asyncio.get_running_loop()
        self.open_clients: list[Client] = []
        self.redis = stack.redis()
        self._proxy = stack.proxy(self.redis.port)
        # Clients without a key use the first gateway. The second is the one that gets killed.
        self.gateways = [self._start_gateway(), self._start_gateway()]
        start = partial(stack.worker, quirks=_SLOW, wait=False, redis_url=self._proxy.url, worker_ttl=5)
        self._starters: list[Callable[[], Process]] = [partial(start, models[0], worker_ttl=1, hang_timeout=1)] * 3
        if release:
            self._starters = [partial(start, model) for model in (*models, models[1])]
            self._starters.append(partial(start, models[0], max_model_len=96))
            self._starters.append(partial(release.worker, stack, models[0], _SLOW, redis_url=self._proxy.url))
        self._workers = [start() for start in self._starters]
        self.heal()

    def heal(self) -> None:
        """Returns once every worker is ready, and, unless faults overlap, every stream has got further or ended."""
        for place in range(len(self._workers)):
            _wait_for(partial(self._is_ready, place))
        since, clients = time.monotonic() + 0.1, [] if self._release else list(self.open_clients)
        wait_until(lambda: all(one not in self.open_clients or one.times[-1:] > [since] for one in clients))

    def kill_worker(self) -> list[Client]:
        worker, hit = self._pick_worker()
        worker.kill()
        return hit

    def terminate_worker(self) -> list[Client]:
        worker, hit = self._pick_worker()
        worker.signal(signal.SIGTERM)
        worker.wait(_PATIENCE)
        return hit

    def drain_worker(self) -> list[Client]:
        worker, hit = self._pick_worker()
        worker_id = self._id_of(worker)
        while worker.poll() is None:  # Redis may be down, or lose the request.
            self.stack.baton("drain", worker_id, redis_url=self.redis.url).wait()
            with suppress(TimeoutError):
                worker.wait(3)
        return hit

    def pause_worker(self) -> list[Client]:
        worker, hit = self._pick_worker()
        worker_id = self._id_of(worker)
        worker.signal(signal.SIGSTOP)
        _wait_for(lambda: not self.redis.client.exists(_KEYS.worker(worker_id)) and not self._held_by(worker_id))
        worker.signal(signal.SIGCONT)
        return hit

    def hang_engine(self) -> list[Client]:
        worker, hit = self._pick_worker()
        worker.signal(signal.SIGUSR1)
        worker.wait(_PATIENCE)
        return hit

    def failing_step(self) -> list[Client]:
        hit = self._streaming()
        self._expect(self._random.choice(["!raise@5", "!oom@0"]), "generation_failed")
        return hit

    def poison_job(self) -> list[Client]:
        hit = self._streaming()
        self._expect("!crash@0", "job_killed_workers")
        return hit

    def kill_gateway(self) -> list[Client]:
        doomed = self.gateways[1]
        hit = [client for client in self._streaming() if client.url == doomed.url]
        doomed.process.kill()
        self.gateways[1] = self._start_gateway(doomed.port, self._release if self._random.random() < 0.5 else None)
        return hit

    def drop_connections(self) -> list[Client]:
        hit = [client for client in self._streaming() if client.key]
        for client in hit:
            if client.response:
                self.loop.call_soon_threadsafe(client.response.close)
        return hit

    def stall_clients(self) -> list[Client]:
        """Reports the others, which must not notice."""
        clients = self._streaming()
        for client in clients[::2]:
            client.stalled_until = time.monotonic() + 1
        time.sleep(1)
        return clients[1::2]

    def restart_redis(self) -> list[Client]:
        return self._outage(lambda: self.redis.stop(keep_data=True))

    def restart_redis_empty(self) -> list[Client]:
        return self._outage(lambda: self.redis.stop(keep_data=False))

    def lose_last_writes(self) -> list[Client]:
        """What a failover to a lagging replica does."""
        self.redis.client.save()
        time.sleep(0.2)
        return self._outage(self.redis.process.kill)

    def drop_redis_reply(self) -> list[Client]:
        hit, dropped = self._streaming(), self._proxy.num_dropped
        self._proxy.drop_reply_to(self._random.choice([b'"max_queue"', b'"likeness"', b'"chunks"', b'"done":true']))
        _wait_for(lambda: self._proxy.num_dropped > dropped)
        return hit

    def cut_pubsub(self) -> list[Client]:
        hit = self._streaming()
        self.redis.client.client_kill_filter(_type="pubsub")
        return hit

    def fill_redis(self) -> list[Client]:
        hit = self._streaming()
        self.redis.client.config_set("maxmemory", 1)
        time.sleep(0.7)
        self.redis.client.config_set("maxmemory", 0)
        return hit

    def _start_gateway(self, port: int = 0, release: Release | None = None) -> Gateway:
        settings: dict[str, Any] = {
            "redis_url": self._proxy.url,
            "port": port,
            "result_ttl": 30 if self._release else 3,
        }
        settings |= {} if self._release else {"job_ttl": 3, "resume_grace": 3}
        return release.gateway(self.stack, **settings) if release else self.stack.gateway(**settings)

    def _replace_dead_workers(self) -> None:
        places = zip(self._workers, self._starters, strict=True)
        self._workers = [worker if worker.poll() is None else start() for worker, start in places]

    def _is_ready(self, place: int) -> bool:
        self._replace_dead_workers()
        return getattr(self.stack.status_of(self._workers[place]), "state", None) == "ready"

    def _streaming(self) -> list[Client]:
        return _wait_for(lambda: [client for client in list(self.open_clients) if client.times])

    def _id_of(self, worker: Process) -> str:
        return _wait_for(lambda: self.stack.status_of(worker)).id

    def _held_by(self, worker_id: str) -> set[str]:
        client = self.redis.client
        entries = [
            held["message_id"] for held in client.xpending_range(_KEYS.jobs, "workers", "-", "+", 999, worker_id)
        ]
        return {fields["job"] for entry in entries for _, fields in client.xrange(_KEYS.jobs, entry, entry)}

    def _pick_worker(self) -> tuple[Process, list[Client]]:
        def attempt() -> tuple[Process, list[Client]] | None:
            self._replace_dead_workers()
            status = self.stack.status_of(worker := self._random.choice(self._workers))
            held = self._held_by(status.id) if status else set()
            hit = [client for client in self._streaming() if client.job_id in held]
            return (worker, hit) if hit else None

        return _wait_for(attempt)

    def _outage(self, stop: Callable[[], None]) -> list[Client]:
        hit = self._streaming()
        stop()
        time.sleep(OUTAGE)
        self.redis.start()
        # Until they end, these replies rest on their gateway's memory, and a second fault may end them.
        exposed = [] if self._release else list(self.open_clients)
        wait_until(lambda: not any(client in self.open_clients for client in exposed))
        return hit

    def _expect(self, prompt: str, code: str) -> None:
        def send() -> str:
            body = {"model": MODEL, "prompt": prompt, "ignore_eos": True}
            while True:
                reply = httpx.post(f"{self.gateways[0].url}/v1/completions", json=body, timeout=None)
                if (found := reply.json().get("error", {}).get("code")) not in ("redis_unavailable", "redis_full"):
                    return str(found)
                time.sleep(0.1)

        with ThreadPoolExecutor(1) as thread:
            sending = thread.submit(send)
            while not wait([sending], timeout=0.05).done:
                self._replace_dead_workers()
        # The release's worker gives up at once on a reply whose own worker Redis has forgotten.
        if sending.result() not in (code, self._release and "model_changed"):
            raise AssertionError(f"{prompt} ended with {sending.result()}")


Faults = dict[str, Callable[[Fleet], list[Client]]]
WORKER_FAULTS: Faults = {
    "A worker gets SIGKILL": Fleet.kill_worker,
    "A worker gets SIGTERM": Fleet.terminate_worker,
    "baton drain": Fleet.drain_worker,
    "A worker is paused past its TTL": Fleet.pause_worker,
    "An engine hangs": Fleet.hang_engine,
    "A step raises or runs out of memory": Fleet.failing_step,
    "A job kills three workers": Fleet.poison_job,
}
OTHER_FAULTS: Faults = {
    "A gateway gets SIGKILL": Fleet.kill_gateway,
    "Connections drop": Fleet.drop_connections,
    "Other clients stall": Fleet.stall_clients,
    "Redis restarts with its data": Fleet.restart_redis,
    "Redis restarts empty": Fleet.restart_redis_empty,
    "Redis loses its last writes": Fleet.lose_last_writes,
    "A reply from Redis is dropped": Fleet.drop_redis_reply,
    "Pub/sub is cut": Fleet.cut_pubsub,
    "Redis is full": Fleet.fill_redis,
}
FAULTS = WORKER_FAULTS | OTHER_FAULTS
