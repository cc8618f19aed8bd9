"""Real Redis and Valkey servers: alone, behind Sentinel, or in a Cluster."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from bench.harness.processes import Process, wait_until
from cli.embedded_redis import LOOPBACK, REDIS_ENVIRONMENT, free_port
from shared.system.programs import find_or_fetch


class RedisServer:
    def __init__(self, folder: Path, *options: str, program: str = "redis-server", config: str = "") -> None:
        self.port = free_port()
        self.url = f"redis://{LOOPBACK}:{self.port}"
        self.program = find_or_fetch(program)
        self.client: Any = redis.Redis(
            LOOPBACK, self.port, decode_responses=True, protocol=2, retry=Retry(NoBackoff(), 0)
        )
        self._folder = folder / f"redis-{self.port}"
        self._options, self._config = options, config
        self.start()

    def start(self) -> None:
        self._folder.mkdir(exist_ok=True)
        config = self._folder / "redis.conf"
        config.write_text(f'bind {LOOPBACK}\nport {self.port}\nsave ""\nrepl-diskless-sync-delay 0\n{self._config}')
        command = [str(self.program), str(config), *self._options]
        self.process = Process.run(command, self._folder / "redis.log", REDIS_ENVIRONMENT)
        wait_until(self._answers, what=f"Redis on port {self.port}")

    def stop(self, *, keep_data: bool) -> None:
        if keep_data:
            with suppress(redis.ConnectionError):
                self.client.execute_command("SHUTDOWN", "SAVE")
            self.process.wait()
        else:
            self.process.kill()
            shutil.rmtree(self._folder)

    def _answers(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"Redis ended:\n{self.process.log}")
        try:
            return bool(self.client.ping())
        except redis.AuthenticationError:
            return True
        except redis.ConnectionError:
            return False
