"""A cap on memory that needs no privileges: a process that goes over it is killed, as in a container."""

import threading
from contextlib import suppress

import psutil

from bench.harness.processes import Process


class MemoryCap:
    def __init__(self, processes: dict[str, Process], cap: float) -> None:
        self.peaks = dict.fromkeys(processes, 0)
        self.killed: set[str] = set()
        self._processes, self._cap = processes, cap
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._is_over.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._is_over.wait(0.02):
            for name, process in self._processes.items():
                with suppress(psutil.NoSuchProcess):
                    self.peaks[name] = max(self.peaks[name], size := process.resident_bytes)
                    if size > self._cap:
                        self.killed.add(name)
                        process.kill()
