"""rq's own connection to Redis, which blocks, and so cannot be a Link."""

from typing import Any

from redis import Redis, Sentinel
from redis.backoff import NoBackoff
from redis.retry import Retry

from shared.redis.link import TIMEOUT, Link
from shared.redis.sentinels import Address
from shared.redis.url import RedisUrl
from shared.settings import BatchSettings


class _Sentinel(Sentinel):
    # What a Link has learnt, which is sooner than redis-py would.
    address: Address | None = None

    def discover_master(self, service_name: str) -> Any:
        return self.address or super().discover_master(service_name)


class RqConnection:
    def __init__(self, settings: BatchSettings) -> None:
        self.url = url = RedisUrl.parse(settings.rq_url or settings.redis_url)
        self.is_shared = settings.rq_url in (None, "", settings.redis_url)
        options: dict[str, Any] = {"socket_connect_timeout": TIMEOUT, "socket_keepalive": True, "protocol": 2}
        options |= {"retry": Retry(NoBackoff(), 0)} | url.options
        self._sentinel: _Sentinel | None = None
        if url.topology == "sentinel":
            own = url.sentinel_options | {"socket_timeout": TIMEOUT}
            self._sentinel = _Sentinel(url.nodes, sentinel_kwargs=own, **options)
            self.client: Redis = self._sentinel.master_for(url.service)
        else:
            self.client = Redis(host=url.nodes[0][0], port=url.nodes[0][1], **options)

    async def follow(self, link: Link) -> None:
        """Moves to the master that `link`, to the same Sentinels, has last heard of."""
        if self._sentinel:
            await link.connect()
            before, self._sentinel.address = self._sentinel.address, link.master_address
            if before not in (None, link.master_address):
                self.client.connection_pool.disconnect()  # This also ends the worker's wait on the old master.
