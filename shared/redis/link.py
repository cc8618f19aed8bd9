"""A process's link to Redis: one way to send a command, whatever the topology, and what can go wrong with it."""

import asyncio
import logging
import time
from typing import Any

from redis import exceptions
from redis.asyncio import Connection, Redis, Sentinel
from redis.asyncio.cluster import ClusterNode, RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from shared.errors import FatalError, RedisCallError, brief
from shared.redis.url import RedisUrl

logger = logging.getLogger(__name__)

TIMEOUT = 3.0
OLDEST_VERSION = (7, 0)
_MAX_CONNECTIONS = 32
_FAILURES = (exceptions.RedisError, exceptions.RedisClusterException, OSError)


class ScriptError(RedisCallError):
    """Redis ran one of our scripts, and that failed: the script is wrong, or a key holds what it should not."""


class RedisUnavailableError(RedisCallError):
    """Redis did not answer, or cannot serve now. The command may or may not have taken effect."""


class RedisFullError(RedisUnavailableError):
    """Redis is at its `maxmemory`, and refused a command that needs more."""


class RedisUnsuitableError(RedisUnavailableError, FatalError):
    """Waiting will not help: the server is too old, or refuses these credentials."""


class Link:
    def __init__(self, url: str, *, quiet: bool = False) -> None:
        self._url = RedisUrl.parse(url)
        self._quiet = quiet
        self._sentinel: Sentinel | None = None
        self._client = self._new_client(self._url.topology)
        self._slots = asyncio.Semaphore(_MAX_CONNECTIONS)
        self._checking = asyncio.Lock()
        self._checked = False
        self._lost = False
        self._answered_at = 0.0
        self._script_faults: set[str] = set()

    @property
    def is_cluster(self) -> bool:
        return isinstance(self._client, RedisCluster)

    async def connect(self) -> None:
        """Make sure, once, that the server will do. Commands call this too, so Redis may start later than we do."""
        if self._checked:
            return
        try:
            info = await self.server_info()
            async with self._checking:
                if not self._checked:
                    await self._adapt_to(info)
                    self._checked = True
        except _FAILURES as error:
            raise self._unsuitable(error) or self._failure(error) from error

    async def call(self, *command: Any) -> Any:
        """Send one command. It is never retried here: only the caller knows whether that is safe."""
        await self.connect()
        sent_at = time.monotonic()
        try:
            async with self._slots:
                # In an outage each call holds its slot until it times out, and those behind it need not find out too.
                if self._lost and time.monotonic() - sent_at > TIMEOUT / 2:
                    raise exceptions.TimeoutError("it does not answer")
                reply = await self._client.execute_command(*command)
        except exceptions.NoScriptError:
            raise
        except exceptions.OutOfMemoryError as error:
            raise RedisFullError(f"Redis at {self._url.label} is out of memory") from error
        except (*_FAILURES, AttributeError) as error:  # The last is redis-py's, when sent to a node that has no slots.
            is_stale = self._answered_at > sent_at
            raise self._script_fault(error) or self._failure(error, is_stale=is_stale) from error
        self._answered_at = time.monotonic()
        if self._lost:
            self._lost = False
            self._log(logging.INFO, f"Redis at {self._url.label} is back.")
        return reply

    async def node_of(self, channel: str) -> ClusterNode | None:
        """The Cluster node that carries a channel, or None where one server carries them all."""
        await self.connect()
        if not isinstance(self._client, RedisCluster):
            return None
        try:
            await self._client.initialize()
            return self._client.get_node_from_key(channel)
        except _FAILURES as error:
            raise self._failure(error) from error

    def new_connection(self, node: ClusterNode | None) -> Connection:
        """A connection outside the pool, not yet opened, for pub/sub."""
        if node is not None:
            return node.connection_class(**node.connection_kwargs)
        assert isinstance(self._client, Redis)
        connection: Connection = self._client.connection_pool.make_connection()
        return connection

    async def close(self) -> None:
        await self._client.aclose()
        for sentinel in self._sentinel.sentinels if self._sentinel else ():
            await sentinel.aclose()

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
                self._sentinel = Sentinel(url.nodes, sentinel_kwargs=transport | url.sentinel_options, **options)
                master: Redis = self._sentinel.master_for(url.service)
                return master
            return Redis(host=url.nodes[0][0], port=url.nodes[0][1], **options)
        except (TypeError, *_FAILURES) as error:
            raise RedisUnsuitableError(f"The Redis URL has an option that does not apply: {brief(error)}.") from None

    async def server_info(self) -> dict[str, Any]:
        if isinstance(self._client, RedisCluster):
            await self._client.initialize()
        return dict(await self._client.info())

    async def _adapt_to(self, info: dict[str, Any]) -> None:
        version = str(info["redis_version"])
        if tuple(int(part) for part in version.split(".")[:2] if part.isdigit()) < OLDEST_VERSION:
            raise RedisUnsuitableError(
                f"Redis at {self._url.label} is version {version}; Baton needs Redis 7.0 or Valkey 7.2, or newer."
            )
        if info.get("redis_mode", info.get("server_mode")) == "sentinel":
            raise RedisUnsuitableError(
                f"{self._url.label} is a Sentinel; give it as redis+sentinel://{self._url.label}/MASTER_NAME."
            )
        if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
            self._log(logging.WARNING, f"Redis has maxmemory-policy {policy}, which can lose jobs. Set noeviction.")
        if info.get("cluster_enabled") and not self.is_cluster:
            await self._client.aclose()
            self._client = self._new_client("cluster")

    def _unsuitable(self, error: Exception) -> RedisUnsuitableError | None:
        """For a Cluster redis-py wraps the cause, and for Sentinels it only quotes it."""
        refusals, cause = (exceptions.AuthenticationError, exceptions.NoPermissionError), error.__cause__
        if isinstance(error, refusals) or isinstance(cause, refusals) or "AuthenticationError" in str(error):
            return RedisUnsuitableError(f"Redis at {self._url.label} refused the URL's credentials.")
        if "cluster mode" in str(error).lower():
            return RedisUnsuitableError(f"The URL does not suit Redis at {self._url.label}: {brief(error)}.")
        return None

    def _script_fault(self, error: Exception) -> ScriptError | None:
        """Each is logged once. A script that meets a Cluster slot on the move fails too, but that is an outage."""
        if type(error) is not exceptions.ResponseError or "user_script" not in str(error) or "cluster" in str(error):
            return None
        message = f"A script failed in Redis: {brief(error)}"
        if message not in self._script_faults:
            self._script_faults.add(message)
            self._log(logging.ERROR, f"{message}.")
        return ScriptError(message)

    def _failure(self, error: Exception, *, is_stale: bool = False) -> RedisUnavailableError:
        """An outage is logged once. A command that fails after a later one was answered is no new outage."""
        cause = "nothing listens there" if isinstance(error.__context__, ConnectionRefusedError) else brief(error)
        message = f"Redis at {self._url.label} is unavailable ({cause})"
        if not self._lost and not is_stale:
            self._lost = True
            self._log(logging.WARNING, f"{message}. Retrying.")
        return RedisUnavailableError(message)

    def _log(self, level: int, message: str) -> None:
        if not self._quiet:
            logger.log(level, "%s", message)
