"""A short visit to Redis, for the commands that ask it one thing."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from shared.errors import FatalError
from shared.redis.failures import UNREACHABLE
from shared.redis.link import Link, RedisUnavailableError, ScriptError

T = TypeVar("T")


def with_link(url: str, work: Callable[[Link], Awaitable[T]]) -> T:
    async def visit() -> T:
        link = Link(url, quiet=True)
        try:
            return await work(link)
        finally:
            await link.close()

    try:
        return asyncio.run(visit())
    except FatalError:
        raise
    except ScriptError as error:
        raise FatalError(f"{error}.") from None
    except RedisUnavailableError as error:
        if error.reason != UNREACHABLE:
            raise RefusedError(f"{error}.") from None
        raise UnreachableError(f"{error}. Is `baton up` running, or does this need a --redis-url?") from None


class UnreachableError(FatalError):
    """Redis cannot serve now, but may later."""


class RefusedError(UnreachableError):
    """It answered, and said why not."""
