"""The loop of a process that has a node in it."""

import asyncio
from collections.abc import Awaitable, Callable

from cli.node.node import Node
from cli.supervisor import Supervisor
from shared.errors import FatalError
from shared.redis.link import RedisUnavailableError, RedisUnsuitableError, ScriptError


async def tend_until(supervisor: Supervisor, condition: Callable[[], Awaitable[bool]] | None = None) -> bool:
    """False if the process was asked to stop first."""
    while not supervisor.stop_requests and not (condition and await condition()):
        supervisor.tend()
        await asyncio.sleep(0.05)
    return not supervisor.stop_requests


async def has_started(node: Node, *, owns_redis: bool = False) -> bool:
    try:
        await node.start(owns_redis=owns_redis)
    except RedisUnsuitableError:
        raise
    except ScriptError as error:
        raise FatalError(f"{error}.") from None
    except RedisUnavailableError:  # It may start later. The link logs it.
        await asyncio.sleep(0.2)
        return False
    return True
