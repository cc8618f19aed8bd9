"""Live chunks, over one pub/sub connection for the whole process (one for each node of a Cluster).

It promises nothing. When a connection ends, its listeners are told, and each subscribes again and reads the log.
"""

import asyncio
import logging
import math
from typing import Any, Protocol

from redis.asyncio import Connection
from redis.exceptions import ResponseError

from shared.redis.failures import FAILURES
from shared.redis.link import TIMEOUT, Link, RedisUnavailableError
from shared.system.tasks import cancel

logger = logging.getLogger(__name__)


class Listener(Protocol):
    def on_message(self, message: bytes) -> None: ...

    def on_unsubscribed(self) -> None: ...


class Subscriber:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._lines: dict[str, _Line] = {}

    async def subscribe(self, channel: str, listener: Listener) -> bool:
        """True once the server has confirmed it, and False if that cannot be had now."""
        try:
            node = await self._link.node_of(channel)
        except RedisUnavailableError:
            return False
        name = node.name if node else ""
        if name not in self._lines or self._lines[name].task.done():
            self._lines[name] = _Line(self._link.new_connection(node), "S" if node else "", self._link.next_switch())
        return await self._lines[name].add(channel.encode(), listener)

    def unsubscribe(self, channel: str, listener: Listener) -> None:
        for line in self._lines.values():
            line.remove(channel.encode(), listener)

    async def close(self) -> None:
        await cancel(*(line.task for line in self._lines.values()))


class _Line:
    """One connection, from its opening to its first failure or a change of master."""

    def __init__(self, connection: Connection, command_prefix: str, switched: asyncio.Event) -> None:
        self._switched = switched
        self._connection = connection
        self._prefix = command_prefix
        self._listeners: dict[bytes, set[Listener]] = {}
        self._confirmed: dict[bytes, asyncio.Future[bool]] = {}
        self._commands: list[tuple[Any, ...]] = []
        self._has_commands = asyncio.Event()
        self._has_heard = True
        self._is_broken = False
        self.task = asyncio.create_task(self._run())

    async def add(self, channel: bytes, listener: Listener) -> bool:
        if self._is_broken:
            return False
        if channel not in self._listeners:
            self._listeners[channel] = set()
            self._confirmed[channel] = asyncio.get_running_loop().create_future()
            self._send(f"{self._prefix}SUBSCRIBE", channel)
        self._listeners[channel].add(listener)
        return await asyncio.shield(self._confirmed[channel]) and channel in self._listeners

    def remove(self, channel: bytes, listener: Listener) -> None:
        if listener in (listeners := self._listeners.get(channel, set())):
            listeners.remove(listener)
            if not listeners:
                self._forget(channel)
                self._send(f"{self._prefix}UNSUBSCRIBE", channel)

    def _forget(self, channel: bytes) -> None:
        confirmed, listeners = self._confirmed.pop(channel), self._listeners.pop(channel)
        if not confirmed.done():
            confirmed.set_result(False)
            return
        for listener in listeners:
            listener.on_unsubscribed()

    def _send(self, *command: Any) -> None:
        self._commands.append(command)
        self._has_commands.set()

    async def _run(self) -> None:
        tasks: list[asyncio.Task[None]] = []
        try:
            await self._connection.connect()
            duties = (self._read(), self._write(), self._check_health(), self._until_switch())
            tasks = [asyncio.create_task(duty) for duty in duties]
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            ended.pop().result()
        except FAILURES:
            logger.debug("The pub/sub connection ended.", exc_info=True)
        except Exception:
            logger.exception("The pub/sub connection failed, and will be replaced.")
        finally:
            self._is_broken = True
            for channel in list(self._listeners):
                self._forget(channel)
            await cancel(*tasks)
            await self._connection.disconnect(nowait=True)
        await asyncio.sleep(0.1)  # Until this task ends no new connection is tried, however many listeners ask.

    async def _read(self) -> None:
        while True:
            try:
                reply = await self._connection.read_response(timeout=math.inf)
            except ResponseError:
                self._has_heard = True  # A server whose disk is full refuses even PING.
                # A full server refuses new subscriptions but keeps the old. Replies come in order, so it is the oldest.
                if refused := next((name for name, wait in self._confirmed.items() if not wait.done()), None):
                    self._forget(refused)
                continue
            self._has_heard = True
            kind = reply[0]
            if kind in (b"message", b"smessage"):
                self._deliver(reply[1], reply[2])
            elif kind in (b"subscribe", b"ssubscribe"):
                if (confirmed := self._confirmed.get(reply[1])) and not confirmed.done():
                    confirmed.set_result(True)
            elif kind == b"sunsubscribe" and (confirmed := self._confirmed.get(reply[1])) and confirmed.done():
                self._forget(reply[1])  # Not our doing: the slot has moved to another node.

    def _deliver(self, channel: bytes, message: bytes) -> None:
        """Apart from `_read`, whose frame would keep the last listener alive for as long as all is quiet."""
        for listener in self._listeners.get(channel, ()):
            listener.on_message(message)

    async def _write(self) -> None:
        while True:
            await self._has_commands.wait()
            self._has_commands.clear()
            commands, self._commands = self._commands, []
            await self._connection.send_packed_command(self._connection.pack_commands(commands), check_health=False)

    async def _until_switch(self) -> None:
        """The old master keeps the connection open, but nothing is published there any more."""
        await self._switched.wait()

    async def _check_health(self) -> None:
        """A server that has vanished closes nothing, so silence must be noticed."""
        while self._has_heard:
            self._has_heard = False
            self._send("PING")
            await asyncio.sleep(TIMEOUT)
        raise TimeoutError
