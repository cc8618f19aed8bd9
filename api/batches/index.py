"""Lists a key's files or batches, newest first, a page at a time."""

import time
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.datastructures import QueryParams

from api.http.body import whole_number
from shared.errors import Code, RequestError
from shared.redis.link import Link
from shared.redis.names import index_key

MAX_PAGE = 10_000


class Index:
    def __init__(self, link: Link, kind: str, usual_page: int) -> None:
        self._link, self._kind, self._usual_page = link, kind, usual_page

    def key(self, owner: str) -> str:
        return index_key(self._kind, owner)

    async def add(self, owner: str, item_id: str, expires_at: int) -> None:
        key = self.key(owner)
        await self._link.call("ZADD", key, "NX", time.time(), item_id)
        for condition in ("NX", "GT"):  # It lasts as long as the last of its items.
            await self._link.call("EXPIREAT", key, expires_at, condition)

    async def ids(self, owner: str) -> list[str]:
        """Oldest first. Some may have expired."""
        return [one.decode() for one in await self._link.call("ZRANGE", self.key(owner), 0, -1)]

    async def ages(self, owner: str) -> dict[str, float]:
        """When each was added, by its id."""
        scored = await self._link.call("ZRANGE", self.key(owner), 0, -1, "WITHSCORES")
        return {one.decode(): float(added) for one, added in zip(scored[::2], scored[1::2], strict=True)}

    async def page(
        self,
        owner: str,
        query: QueryParams,
        find: Callable[[str], Awaitable[Any]],
        is_wanted: Callable[[Any], bool] = bool,
    ) -> dict[str, Any]:
        """`find` gives an item, or None if it is gone."""
        key, limit = self.key(owner), whole_number(query.get("limit", str(self._usual_page)))
        if not 1 <= limit <= MAX_PAGE:
            raise RequestError(Code.INVALID_REQUEST, f"limit: It must be from 1 to {MAX_PAGE}.", "limit")
        ids = await self.ids(owner)
        ids = ids if query.get("order") == "asc" else ids[::-1]
        if after := query.get("after"):
            if after not in ids:  # An empty page would say that the list has ended.
                raise RequestError(Code.INVALID_REQUEST, "after: It is not in the list; start again.", "after")
            ids = ids[ids.index(after) + 1 :]
        found: dict[str, Any] = {}
        for item_id in ids:
            if (item := await find(item_id)) is None:
                await self._link.call("ZREM", key, item_id)
            elif is_wanted(item):
                found[item_id] = item
            if len(found) > limit:
                break
        shown = list(found)[:limit]
        ends = {"first_id": next(iter(shown), None), "last_id": next(reversed(shown), None)}
        return {"object": "list", "data": [found[one] for one in shown], "has_more": len(found) > limit, **ends}
