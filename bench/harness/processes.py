"""Child processes whose output goes to a file."""

import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil

T = TypeVar("T")

BATON = [sys.executable, "-P", "-m", "cli"]

# Importing torch takes seconds. Children forked from a server that has done it start in a tenth of one.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["bench.harness.preloaded"])


def wait_until(condition: Callable[[], T | None], timeout: float = 30, what: str = "") -> T:
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if (left := deadline - time.monotonic()) < 0:
            raise TimeoutError(f"waited {timeout} s for {what or condition}")
        time.sleep(min(0.01 + (timeout - left) / 20, 0.1))  # Asking takes time from the processes that are awaited.
    return result


def clean_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith("BATON_")}


class Process:
    def __init__(self, pid: int, poll: Callable[[], int | None], log_file: Path) -> None:
        self.pid = pid
        self.poll = poll
        self._log_file = log_file

    @classmethod
    def run(cls, command: list[str], log_file: Path, environment: dict[str, str] | None = None) -> "Process":
        with log_file.open("wb") as log:
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=log_file.parent,
                env=clean_environment() | (environment or {}),
            )
        return cls(child.pid, child.poll, log_file)

    @classmethod
    def fork(cls, function: Callable[..., None], arguments: tuple[Any, ...], log_file: Path) -> "Process":
        log_file.touch()
        child = FORKS.Process(target=_run_logged, args=(log_file, function, arguments), daemon=True)
        child.start()
        assert child.pid
        return cls(child.pid, lambda: child.exitcode, log_file)

    @property
    def log(self) -> str:
        return self._log_file.read_text(errors="replace")

    @property
    def resident_bytes(self) -> int:
        return int(psutil.Process(self.pid).memory_info().rss)

    @property
    def cpu_seconds(self) -> float:
        times = psutil.Process(self.pid).cpu_times()
        return times.user + times.system

    def wait_for_log(self, pattern: str, timeout: float = 120) -> re.Match[str]:
        def search() -> re.Match[str] | None:
            has_ended = self.poll() is not None
            if not (found := re.search(pattern, self.log)) and has_ended:
                raise RuntimeError(f"the process ended without logging {pattern!r}:\n{self.log}")
            return found

        return wait_until(search, timeout, f"{pattern!r} in {self._log_file}")

    def signal(self, number: signal.Signals) -> None:
        if self.poll() is None:
            os.kill(self.pid, number)

    def wait(self, timeout: float = 30) -> int | None:
        wait_until(lambda: self.poll() is not None, timeout, f"the end of {self._log_file.stem}")
        return self.poll()

    def kill(self) -> None:
        """With everything that it has started."""
        if self.poll() is None:
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(self.pid)
                kill_all([process, *process.children(recursive=True)])
            self.wait()


def kill_all(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _run_logged(log_file: Path, function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    with log_file.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.chdir(log_file.parent)
    for name in os.environ.keys() - clean_environment().keys():
        del os.environ[name]
    # Under the fork server's start method, tqdm's lock is a named semaphore, which a killed child would leak.
    multiprocessing.set_start_method(None, force=True)
    function(*arguments)
