"""Short leases, by which two processes do not both answer one need. A wrong guess costs only a spare worker."""

from shared.redis.link import Link, RedisFullError

_LEASE_MS = 3000


async def take_lease(link: Link, key: str, holder: str) -> bool:
    """True also for its holder."""
    try:
        is_taken = await link.call("SET", key, holder, "NX", "PX", _LEASE_MS)
    except RedisFullError:  # Only a worker can empty it.
        return True
    return bool(is_taken) or await link.call("GET", key) == holder.encode()
