"""A TCP proxy on loopback that is slow, loses replies, refuses connections or lets them go silent."""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from cli.embedded_redis import LOOPBACK


class LossyProxy:
    def __init__(self, target_port: int) -> None:
        self._target = (LOOPBACK, target_port)
        self._listener = socket.create_server((LOOPBACK, 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"redis://{LOOPBACK}:{self.port}"
        self.is_refusing = False
        # A client then learns that the server has closed a connection only by using it.
        self.withholds_closes = False
        self.num_refused = self.num_dropped = 0
        # Bytes to replace in replies, and what with.
        self.rewrite = (b"", b"")
        # In each direction.
        self.delay = self.seconds_per_byte = 0.0
        self._silenced: set[socket.socket] = set()
        self._marker: bytes | None = None
        self._actions: dict[bytes, Callable[[], object]] = {}
        self._doomed: set[socket.socket] = set()
        self._sockets: set[socket.socket] = set()
        # So that a connection cannot be let in before a cut, and recorded after it.
        self._admitting = threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def drop_reply_to(self, marker: bytes) -> None:
        """The next command that holds `marker` is carried out, but its connection closes in place of the reply."""
        self._marker = marker

    def before_passing(self, marker: bytes, action: Callable[[], object]) -> None:
        """The next command that holds `marker` waits for `action`."""
        self._actions[marker] = action

    def cut_connections(self) -> None:
        with self._admitting:
            for connection in list(self._sockets):
                _shut(connection)

    def silence_connections(self) -> None:
        """Those that are open now stay open and pass nothing, as when a host vanishes."""
        with self._admitting:
            self._silenced |= self._sockets

    def close(self) -> None:
        self.is_refusing = True  # A client may have been accepted, and not yet let in.
        _shut(self._listener)
        self._listener.close()
        self.cut_connections()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                with self._admitting:
                    self._admit(client)

    def _admit(self, client: socket.socket) -> None:
        try:
            if self.is_refusing:
                raise ConnectionRefusedError
            server = socket.create_connection(self._target)
        except OSError:
            self.num_refused += 1
            client.close()
            return
        for source, sink in ((client, server), (server, client)):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._sockets.add(source)
            threading.Thread(target=self._pump, args=(source, sink, sink is server), daemon=True).start()

    def _pump(self, source: socket.socket, sink: socket.socket, is_command: bool) -> None:
        with source, suppress(OSError):
            while data := source.recv(65536):
                for marker in [marker for marker in list(self._actions) if is_command and marker in data]:
                    self._actions.pop(marker)()
                if is_command and self._marker and self._marker in data:
                    self._marker = None
                    self._doomed.add(sink)
                elif source in self._doomed and not data.startswith(b"-NOSCRIPT"):
                    self.num_dropped += 1
                    break
                time.sleep(self.delay + len(data) * self.seconds_per_byte)
                if source not in self._silenced:
                    sink.sendall(data.replace(*self.rewrite))
        if is_command or not self.withholds_closes:
            _shut(sink)
        self._sockets.discard(source)
        self._doomed.discard(source)


def _shut(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
