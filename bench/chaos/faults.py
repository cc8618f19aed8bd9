"""A small fleet and the faults that befall it. Each fault returns the clients that it hit."""

import asyncio
import random
import signal
import time
from collections.abc import Callable
from pathlib import Path

import httpx

from bench.chaos.clients import Client
from bench.harness.processes import Process, wait_until
from bench.harness.stack import MODEL, Gateway, Stack
from bench.harness.workers import Quirks
from shared.redis.names import ModelKeys

WORKER_TTL = 1.0
HANG_TIMEOUT = 1.0
OUTAGE = 0.3
_NUM_WORKERS = 3
_KEYS = ModelKeys(MODEL)


class Fleet:
    def __init__(self, stack: Stack, model: Path, seed: int) -> None:
        self.stack, self._model, self._random = stack, model, random.Random(seed)
        self.loop = asyncio.get_running_loop()
        self.open_clients: list[Client] = []
        self.redis = stack.redis()
        self._proxy = stack.proxy(self.redis.port)
        # Clients without a key use the first gateway. The second is the one that gets killed.
        self.gateways = [self._start_gateway(), self._start_gateway()]
        self._workers: list[Process] = []
        self.heal()

    def heal(self) -> None:
        """Returns once every worker is ready, and every open stream has got further or ended."""
        self._replace_dead_workers()
        for worker in self._workers:
            self.stack.wait_until_ready(worker)
        since, clients = time.monotonic() + 0.1, list(self.open_clients)
        wait_until(lambda: all(one not in self.open_clients or one.times[-1:] > [since] for one in clients))

    def kill_worker(self) -> list[Client]:
        worker, hit = self._pick_worker()
        worker.kill()
        return hit

    def terminate_worker(self) -> list[Client]:
        worker, hit = self._pick_worker()
        worker.signal(signal.SIGTERM)
        worker.wait()
        return hit

    def drain_worker(self) -> list[Client]:
        worker, hit = self._pick_worker()
        self.stack.baton("drain", self._id_of(worker), redis_url=self.redis.url).wait()
        worker.wait()
        return hit

    def pause_worker(self) -> list[Client]:
        worker, hit = self._pick_worker()
        worker_id = self._id_of(worker)
        worker.signal(signal.SIGSTOP)
        wait_until(lambda: not self.redis.client.exists(_KEYS.worker(worker_id)) and not self._held_by(worker_id))
        worker.signal(signal.SIGCONT)
        return hit

    def hang_engine(self) -> list[Client]:
        worker, hit = self._pick_worker()
        worker.signal(signal.SIGUSR1)
        worker.wait()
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
        self.gateways[1] = self._start_gateway(doomed.port)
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
        wait_until(lambda: self._proxy.num_dropped > dropped)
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

    def _start_gateway(self, port: int = 0) -> Gateway:
        return self.stack.gateway(redis_url=self._proxy.url, port=port, job_ttl=3, resume_grace=3, result_ttl=3)

    def _replace_dead_workers(self) -> None:
        self._workers = [worker for worker in self._workers if worker.poll() is None]
        settings = {"redis_url": self._proxy.url, "worker_ttl": WORKER_TTL, "hang_timeout": HANG_TIMEOUT}
        while len(self._workers) < _NUM_WORKERS:
            self._workers.append(self.stack.worker(self._model, Quirks(0.02), name=MODEL, wait=False, **settings))

    def _streaming(self) -> list[Client]:
        return wait_until(lambda: [client for client in list(self.open_clients) if client.times])

    def _id_of(self, worker: Process) -> str:
        return wait_until(lambda: self.stack.status_of(worker)).id

    def _held_by(self, worker_id: str) -> set[str]:
        client = self.redis.client
        entries = [
            held["message_id"] for held in client.xpending_range(_KEYS.jobs, "workers", "-", "+", 999, worker_id)
        ]
        return {fields["job"] for entry in entries for _, fields in client.xrange(_KEYS.jobs, entry, entry)}

    def _pick_worker(self) -> tuple[Process, list[Client]]:
        worker = self._random.choice(self._workers)
        worker_id = self._id_of(worker)

        def its_clients() -> list[Client]:
            held = self._held_by(worker_id)
            return [client for client in self._streaming() if client.job_id in held]

        return worker, wait_until(its_clients)

    def _outage(self, stop: Callable[[], None]) -> list[Client]:
        hit = self._streaming()
        stop()
        time.sleep(OUTAGE)
        self.redis.start()
        # Until they end, these replies rest on their gateway's memory, and the promise is for one fault at a time.
        exposed = list(self.open_clients)
        wait_until(lambda: not any(client in self.open_clients for client in exposed))
        return hit

    def _expect(self, prompt: str, code: str) -> None:
        url = self.gateways[0].url
        body = {"model": MODEL, "prompt": prompt, "ignore_eos": True}
        job = httpx.post(f"{url}/v1/completions", json=body, headers={"Prefer": "respond-async"}).json()["url"]
        with httpx.Client(base_url=url) as http:

            def error() -> dict[str, str] | None:
                self._replace_dead_workers()
                time.sleep(0.05)
                return http.get(job).json()["error"] or None

            if (found := wait_until(error))["code"] != code:
                raise AssertionError(f"{prompt} ended with {found}")


FAULTS: dict[str, Callable[[Fleet], list[Client]]] = {
    "A worker gets SIGKILL": Fleet.kill_worker,
    "A worker gets SIGTERM": Fleet.terminate_worker,
    "baton drain": Fleet.drain_worker,
    "A worker is paused past its TTL": Fleet.pause_worker,
    "An engine hangs": Fleet.hang_engine,
    "A step raises or runs out of memory": Fleet.failing_step,
    "A job kills three workers": Fleet.poison_job,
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
