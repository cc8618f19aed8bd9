"""Short leases, by which two processes do not both answer one need. A wrong guess costs only a spare worker."""

from shared.redis.link import Link, RedisFullError


async def take_lease(link: Link, key: str, holder: str, milliseconds: int) -> bool:
    """Or renew it."""
    try:
        before = await link.call("SET", key, holder, "NX", "GET", "PX", milliseconds)
    except RedisFullError:  # Only a worker can empty it.
        return True
    return before is None or (before.decode() == holder and bool(await link.call("PEXPIRE", key, milliseconds)))
