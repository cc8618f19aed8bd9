"""What nodes and watched folders say of themselves. A notice lapses unless it is posted again."""

import json
from contextlib import suppress
from typing import Generic, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from shared.redis.link import Link
from shared.redis.names import FOLDERS, NODES
from shared.redis.scripts import Script

NOTICE_SECONDS = 5
# A script may write to a full Redis, where nodes must still see each other.
_POST = Script("return redis.call('HSET', KEYS[1], cjson.decode(ARGV[1]).id, ARGV[2])")


class Notice(BaseModel):
    v: Literal[1] = 1
    id: str
    until: float = Field(0, description="When it lapses, by Redis's clock.")


class NodeModel(BaseModel):
    changed_at: float = Field(description="The time of the definition that this is about.")
    workers: int = Field(0, description="Those that the node runs, or is starting.")
    kept: int = Field(0, description="Those of them that stay when the model is idle.")
    replicas: int = Field(0, description="Those of the kept that may move to another node.")
    has_files: bool = Field(False, description="The model's files are on this node.")
    progress: str = Field("", description="What it is doing, while it fetches the files.")
    completed: int = Field(0, description="Bytes that it has downloaded.")
    total: int = Field(0, description="Bytes that it has to download.")
    lacks_room: bool = Field(False, description="The model does not fit in the node's free memory.")
    error: str = Field("", description="Why its last start failed.")
    stops_at: float | None = Field(None, description="When the model will be stopped, unless it is used.")

    @property
    def is_able(self) -> bool:
        """For all that is known, the node could start a worker."""
        return not (self.lacks_room or self.error)


class NodeStatus(Notice):
    host: str = Field(description="The machine's name.")
    pid: int = Field(description="The node's process id.")
    memory: int = Field(description="Bytes that its models may take.")
    memory_used: int = Field(description="By its own estimate.")
    models: dict[str, NodeModel] = Field({}, description="What it does about each defined model.")


class FolderStatus(Notice):
    problems: list[str] = Field([], description="A sentence for each file that is not in effect.")
    warnings: list[str] = Field([], description="One for each key that is passed over.")


N = TypeVar("N", bound=Notice)


class Board(Generic[N]):
    def __init__(self, link: Link, key: str, kind: type[N]) -> None:
        self._link, self._key, self._kind = link, key, kind

    async def post(self, notice: N) -> None:
        text = json.dumps(
            notice.model_dump(exclude_defaults=True) | {"v": 1, "until": await self._now() + NOTICE_SECONDS}
        )
        await _POST.run(self._link, [self._key], {"id": notice.id}, text.encode())

    async def take_down(self, notice_id: str) -> None:
        await self._link.call("HDEL", self._key, notice_id)

    async def read(self) -> list[N]:
        now = await self._now()
        return [notice for notice in await self._read_all() if notice.until > now]

    async def prune(self) -> None:
        now = await self._now()
        for notice in await self._read_all():
            if notice.until < now - 3600:
                await self.take_down(notice.id)

    async def _read_all(self) -> list[N]:
        notices = []
        for _, text in sorted((await self._link.call("HGETALL", self._key)).items()):
            with suppress(ValidationError):  # A newer version's.
                notices.append(self._kind.model_validate_json(text))
        return notices

    async def _now(self) -> float:
        seconds, micros = await self._link.call("TIME")
        return float(seconds + micros / 1e6)


def nodes(link: Link) -> Board[NodeStatus]:
    return Board(link, NODES, NodeStatus)


def folders(link: Link) -> Board[FolderStatus]:
    return Board(link, FOLDERS, FolderStatus)
