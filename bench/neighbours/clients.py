"""Clients on plain sockets, which parse little and so take little from what is measured."""

import json
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any

from cli.embedded_redis import LOOPBACK

PATIENCE = 90.0
Body = dict[str, Any]


@contextmanager
def _response(port: int, path: str, body: bytes | None) -> Iterator[HTTPResponse]:
    with closing(HTTPConnection(LOOPBACK, port, timeout=PATIENCE)) as connection:
        connection.request("GET" if body is None else "POST", path, body)
        yield connection.getresponse()


def ask(port: int, path: str, body: bytes | None = None) -> str:
    """The status, with an error's code or a large reply's size."""
    try:
        with _response(port, path, body) as response:
            if response.status >= 400:
                return f"{response.status} {json.load(response)['error']['code']}"
            size = sum(map(len, iter(lambda: response.read(2**20), b"")))
            return f"{response.status}, {size / 1e6:.0f} MB" if size > 1e7 else str(response.status)
    except (OSError, HTTPException) as error:
        return type(error).__name__


def dawdle(port: int, at_once: bytes, slowly: bytes, patience: float) -> str:
    """Sends the second part at a byte a second, and then nothing."""
    deadline = time.monotonic() + patience
    with socket.create_connection((LOOPBACK, port), timeout=patience) as connection, suppress(ConnectionError):
        with suppress(TimeoutError):
            connection.sendall(at_once)
        connection.settimeout(1)
        while time.monotonic() < deadline:
            with suppress(TimeoutError):
                if not connection.recv(65536):
                    return "closed"
            connection.send(slowly[:1])
            slowly = slowly[1:]
        return "left open"
    return "closed"


class Neighbours:
    """A stream, small requests and health checks, each over and over on its own thread."""

    def __init__(self, port: int, stream: Body, probe: tuple[str, Body]) -> None:
        self.pauses: list[float] = []
        self.probes: list[float] = []
        self.healths: list[float] = []
        self.failures: set[str] = set()
        self._port, self._stream = port, json.dumps(stream | {"stream": True}).encode()
        self._is_over = threading.Event()
        path, body = probe[0], json.dumps(probe[1]).encode()
        works: list[Callable[[], None]] = [
            self._read_stream,
            lambda: self._time(self.probes, path, body),
            lambda: self._time(self.healths, "/health", None),
        ]
        self._threads = [threading.Thread(target=self._repeat, args=(work,), daemon=True) for work in works]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """What is under way is waited for, since it may be the slowest."""
        self._is_over.set()
        for thread in self._threads:
            thread.join()

    def _repeat(self, work: Callable[[], None]) -> None:
        while not self._is_over.wait(0.05):
            work()

    def _time(self, seconds: list[float], path: str, body: bytes | None) -> None:
        started = time.monotonic()
        if (outcome := ask(self._port, path, body)) != "200":
            self.failures.add(f"{path}: {outcome}")
        seconds.append(time.monotonic() - started)

    def _read_stream(self) -> None:
        last = None
        try:
            with _response(self._port, "/v1/completions", self._stream) as response:
                for line in response:
                    if b'"error"' in line:
                        self.failures.add(f"stream: {json.loads(line.removeprefix(b'data: '))['error']['code']}")
                    if line.startswith(b"data: "):
                        now = time.monotonic()
                        self.pauses += [now - last] if last else []
                        last = now
                        if self._is_over.is_set():
                            return
        except (OSError, HTTPException) as error:
            self.failures.add(f"stream: {type(error).__name__}")
