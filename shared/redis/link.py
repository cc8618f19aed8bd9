"""A process's link to Redis: one way to send a command, whatever the topology."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from redis import exceptions
from redis.asyncio import Connection, Redis
from redis.asyncio.cluster import ClusterNode, RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from shared.errors import RedisCallError, brief
from shared.redis import requirements
from shared.redis.failures import (
    FAILING_OVER,
    FAILURES,
    MOVING,
    UNREACHABLE,
    RedisFullError,
    RedisUnavailableError,
    RedisUnsuitableError,
    ScriptError,
    diagnose,
    unsuitable,
)
from shared.redis.incidents import Incidents, incidents_of
from shared.redis.replicas import Replicas
from shared.redis.sentinels import Address, Sentinels
from shared.redis.url import RedisUrl

__all__ = ["TIMEOUT", "Link", "RedisFullError", "RedisUnavailableError", "RedisUnsuitableError", "ScriptError"]

TIMEOUT = 3.0
_MAX_CONNECTIONS = 32
_MOVING_PAUSE = 0.05


class Link:
    def __init__(self, url: str, *, quiet: bool = False) -> None:
        """A `quiet` link is for a short visit: it logs no failure, and does not try the server's scripts first."""
        self._url = RedisUrl.parse(url)
        self._quiet = quiet
        self._incidents = Incidents(self._url.label, quiet=True) if quiet else incidents_of(self._url.label)
        self._replicas = Replicas(incidents_of(self._url.label))
        self._sentinels: Sentinels | None = None
        self._client = self._new_client(self._url.topology)
        self._slots = asyncio.Semaphore(_MAX_CONNECTIONS)
        self._checking = asyncio.Lock()
        self._checked = False
        self._is_silent = False
        self._was_unsuitable = False
        self._answered_at = 0.0

    @property
    def is_cluster(self) -> bool:
        return isinstance(self._client, RedisCluster)

    @property
    def master_address(self) -> Address | None:
        """The master that the Sentinels last named, or None without Sentinels."""
        return self._sentinels.address if self._sentinels else None

    def next_switch(self) -> asyncio.Event:
        """Set when the Sentinels name another master. Whoever holds a `new_connection` must then replace it."""
        return self._sentinels.switched if self._sentinels else asyncio.Event()

    async def connect(self) -> None:
        """Make sure, once, that the server will do. Commands call this too, so Redis may start later than we do."""
        if self._checked:
            return
        try:
            try:
                await self._check()
            except FAILURES as error:
                raise unsuitable(error, self._url) or self._failure(error) from error
        except RedisUnsuitableError as error:
            if self._was_unsuitable:  # A process that stops at the first says why itself.
                self._incidents.warn(str(error), every=math.inf)
            self._was_unsuitable = True
            raise

    async def check_scripts(self) -> None:
        """Raises RedisUnsuitableError if the server cannot run our scripts."""
        try:
            await requirements.check_scripts(self._client, self._url.label)
        except FAILURES as error:
            if lasting := unsuitable(error, self._url):
                raise lasting from error
            if not self.is_cluster:  # There, only the probe's own node may be in trouble.
                raise self._failure(error) from error

    async def call(self, *command: Any) -> Any:
        """Send one command. It is sent again only while its slot is on the move, since Redis has then not run it.
        After any other failure, only the caller knows whether that is safe."""
        deadline = time.monotonic() + TIMEOUT
        while True:
            try:
                return await self._call_once(command)
            except RedisUnavailableError as error:
                if error.reason != MOVING or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(_MOVING_PAUSE)

    async def _call_once(self, command: tuple[Any, ...]) -> Any:
        await self.connect()
        sent_at = time.monotonic()
        try:
            async with self._slots:
                # In an outage each call holds its slot until it times out, and those behind it need not find out too.
                if self._is_silent and time.monotonic() - sent_at > TIMEOUT / 2:
                    raise exceptions.TimeoutError("it does not answer")
                if self._sentinels:
                    await self._sentinels.hold()
                reply = await self._client.execute_command(*command)
        except exceptions.NoScriptError:
            raise
        except (*FAILURES, AttributeError) as error:  # The last is redis-py's, when sent to a node that has no slots.
            raise self._failure(error, command, is_stale=self._answered_at > sent_at) from error
        self._answered_at, self._is_silent = time.monotonic(), False
        if self._incidents.has_open:
            self._incidents.succeeded("", _first_key(command), _kind_of(command))
        return reply

    @asynccontextmanager
    async def replicated(self, *keys: str) -> AsyncIterator[None]:
        """For writes that nobody could make again. On leaving, the replicas of `keys` have what was written inside,
        unless they lag. Raises RedisUnavailableError if a failover may have lost any of it."""
        await self.connect()
        if self._sentinels:
            await self._sentinels.hold()
        address = self.master_address
        yield
        try:
            if isinstance(self._client, RedisCluster):
                for node, key in {self._client.get_node_from_key(key): key for key in keys}.items():
                    assert node
                    await self._replicas.wait(node.name, node, key)
            else:
                await self._replicas.wait(address, self._client, keys[0])
        except FAILURES as error:
            raise self._failure(error, ("WAIT", keys[0])) from error
        # The old master's other replicas still confirm its writes, so WAIT alone cannot tell.
        if self._sentinels and not await self._sentinels.is_still_master(address):
            raise RedisUnavailableError(f"Redis at {self._url.label} {FAILING_OVER}", FAILING_OVER)

    async def node_of(self, channel: str) -> ClusterNode | None:
        """The Cluster node that carries a channel, or None where one server carries them all."""
        await self.connect()
        if not isinstance(self._client, RedisCluster):
            return None
        try:
            await self._client.initialize()
            return self._client.get_node_from_key(channel)
        except FAILURES as error:
            raise self._failure(error) from error

    def new_connection(self, node: ClusterNode | None) -> Connection:
        """A connection outside the pool, not yet opened, for pub/sub."""
        if node is not None:
            return node.connection_class(**node.connection_kwargs)
        assert isinstance(self._client, Redis)
        connection: Connection = self._client.connection_pool.make_connection()
        return connection

    async def close(self) -> None:
        if self._sentinels:
            await self._sentinels.close()
        await self._client.aclose()

    def _new_client(self, topology: str) -> Redis | RedisCluster:
        url = self._url
        transport: dict[str, Any] = {
            "socket_timeout": TIMEOUT,
            "socket_connect_timeout": TIMEOUT,
            "socket_keepalive": True,
            "retry": Retry(NoBackoff(), 0),
            "protocol": 2,
        }
        options: dict[str, Any] = transport | url.options | {"protocol": 2, "decode_responses": False}
        try:
            if topology == "cluster":
                return RedisCluster(
                    startup_nodes=[ClusterNode(*node) for node in url.nodes], require_full_coverage=False, **options
                )
            if topology == "sentinel":
                self._sentinels = Sentinels(url, transport, options)
                return self._sentinels.master
            return Redis(host=url.nodes[0][0], port=url.nodes[0][1], **options)
        except (TypeError, *FAILURES) as error:
            raise RedisUnsuitableError(f"The Redis URL has an option that does not apply: {brief(error)}.") from None

    async def server_info(self) -> dict[str, Any]:
        if isinstance(self._client, RedisCluster):
            await self._client.initialize()
        return dict(await self._client.info())

    async def _check(self) -> None:
        info = await self.server_info()
        async with self._checking:
            if self._checked:
                return
            requirements.check_server(info, self._url.label)
            if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
                warning = f"Redis has maxmemory-policy {policy}, which can lose jobs. Set noeviction."
                self._incidents.warn(warning, every=math.inf)
            if info.get("cluster_enabled") and not self.is_cluster:
                await self._client.aclose()
                self._client = self._new_client("cluster")
            if not self._quiet:
                await self.check_scripts()
            self._replicas.count(self.master_address, info)
            if self._sentinels:
                self._sentinels.start_following()
            self._checked = True

    def _failure(self, error: Exception, command: tuple[Any, ...] = (), *, is_stale: bool = False) -> RedisCallError:
        """A command that gets no answer after a later one was answered is no new outage."""
        failure = diagnose(error, self._url, _first_key(command))
        if failure.reason == FAILING_OVER:  # A single event, not a state: the next write finds out what follows it.
            return failure
        if failure.reason != UNREACHABLE:
            self._incidents.failed(failure, _kind_of(command))
        elif not is_stale:
            self._is_silent = True
            # A Cluster's other nodes go on answering, which says nothing of this one.
            self._incidents.failed(failure, _first_key(command) if self.is_cluster else "")
        return failure


def _first_key(command: tuple[Any, ...]) -> str:
    if command and command[0] == "XREAD":
        return str(command[command.index("STREAMS") + 1])
    place = 3 if command and command[0] in ("EVAL", "EVALSHA") else 1
    return str(command[place]) if len(command) > place else ""


def _kind_of(command: tuple[Any, ...]) -> str:
    """Commands of one kind are refused or accepted alike."""
    return f"{command[:2]} {_first_key(command)}" if command else ""
