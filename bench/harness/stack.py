"""A fleet on loopback, put together one process at a time."""

import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from bench.harness.forking import ForkingPopen
from bench.harness.processes import BATON, Process, wait_until
from bench.harness.proxy import LossyProxy
from bench.harness.servers import RedisServer
from bench.harness.workers import Quirks, run_worker, slow_down
from cli.connection import UnreachableError, with_link
from cli.flags import flag_of
from cli.main import main
from shared.queue.fleet import ModelStatus, WorkerStatus, survey_model

MODEL = "tiny"


@dataclass
class Gateway:
    process: Process
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"


class Stack(ExitStack):
    """Leaving its `with` block ends every process that it started."""

    def __init__(self, folder: Path, settings: dict[str, Any] | None = None) -> None:
        """`settings` are for every subcommand that it runs, and win over that one's own."""
        super().__init__()
        self.folder, self._settings = folder, settings or {}
        self.redis_url = ""
        self._numbers = count(1)

    def redis(self, *options: str, **choices: str) -> RedisServer:
        """The first one becomes the fleet's."""
        server = RedisServer(self.folder, *options, **choices)
        self.callback(lambda: server.process.kill())
        self.callback(server.client.close)
        self.redis_url = self.redis_url or server.url
        return server

    def proxy(self, port: int) -> LossyProxy:
        proxy = LossyProxy(port)
        self.callback(proxy.close)
        return proxy

    def run(self, command: list[str], environment: dict[str, str] | None = None) -> Process:
        return self._own(Process.run(command, self._log_file("process"), environment))

    def fork(self, function: Callable[..., None], *arguments: Any) -> Process:
        return self._own(Process.fork(function, arguments, self._log_file("process")))

    def baton(
        self,
        *arguments: str,
        forked: bool = True,
        environment: dict[str, str] | None = None,
        step_seconds: float = 0,
        **settings: Any,
    ) -> Process:
        """Run a subcommand. A forked one starts at once, and so do its children. But each has torch in its memory
        whether it needs it or not, has the fork server's command line, and gets `environment` only after its imports.
        `step_seconds` slows the workers of a forked one, as in `Quirks`."""
        words = [*arguments, *flags(settings | self._settings)]
        if not forked:
            return self.run([*BATON, *words], environment)
        given = (words, environment or {}, step_seconds)
        return self._own(Process.fork(_run_baton, given, self._log_file(arguments[0])))

    def gateway(self, *, forked: bool = True, **settings: Any) -> Gateway:
        usual: dict[str, Any] = {"redis_url": self.redis_url, "port": 0}
        process = self.baton("api", forked=forked, **usual | settings)
        return Gateway(process, int(process.wait_for_log(r"Listening on \S+ port (\d+)")[1]))

    def worker(
        self, folder: Path, quirks: Quirks | None = None, *, name: str = MODEL, wait: bool = True, **settings: Any
    ) -> Process:
        defaults = {"redis_url": self.redis_url, "device": "cpu", "dtype": "float32", "threads": 1, "worker_ttl": 1.5}
        arguments = (name, folder, quirks or Quirks(), defaults | settings)
        process = self._own(Process.fork(run_worker, arguments, self._log_file("worker")))
        if wait:
            self.wait_until_ready(process, name)
        return process

    def wait_until_ready(self, worker: Process, name: str = MODEL) -> None:
        worker.wait_for_log("Serving", timeout=300)
        wait_until(lambda: (status := self.status_of(worker, name)) and status.state == "ready", what="a ready worker")

    def status(self, name: str = MODEL) -> ModelStatus:
        try:
            with ThreadPoolExecutor(1) as thread:  # The caller's may be running an event loop of its own.
                status = thread.submit(with_link, self.redis_url, lambda link: survey_model(link, name)).result()
        except UnreachableError:
            status = None
        return status or ModelStatus(id=name, waiting=0, running=0, workers=[])

    def status_of(self, worker: Process, name: str = MODEL) -> WorkerStatus | None:
        return next((status for status in self.status(name).workers if status.pid == worker.pid), None)

    def leaks(self, client: Any, name: str = MODEL) -> list[str]:
        """The jobs, slots, pages and keys that an idle fleet should not have."""
        status = self.status(name)
        kinds = ("job:*", "log:*", "blobs:*", "waiting")
        found = [key for kind in kinds for key in client.scan_iter(f"baton:{{{name}}}:{kind}")]
        found += [f"{status.waiting + status.running} jobs"] if status.waiting or status.running else []
        return found + [f"{worker.kv_pages_used} pages" for worker in status.workers if worker.kv_pages_used]

    def _own(self, process: Process) -> Process:
        self.callback(process.kill)
        return process

    def _log_file(self, role: str) -> Path:
        return self.folder / f"{next(self._numbers)}-{role}.log"


def flags(settings: dict[str, Any]) -> list[str]:
    return [
        flag_of(name if value else f"no_{name}") if isinstance(value, bool) else f"{flag_of(name)}={value}"
        for name, value in settings.items()
    ]


def _run_baton(words: list[str], environment: dict[str, str], step_seconds: float) -> None:
    os.environ.update(environment)
    if step_seconds:
        slow_down(step_seconds)
    sys.argv = ["baton", *words]
    subprocess.Popen = ForkingPopen  # type: ignore[misc, assignment]
    main()
