"""Waits until a master's replicas have all that it has been told so far."""

import asyncio
import re
import time
from typing import Any

from redis.asyncio import Redis
from redis.asyncio.cluster import ClusterNode, PipelineCommand
from redis.exceptions import ResponseError

from shared.errors import brief
from shared.redis.incidents import Incidents

WAIT_MS = 1000
_RECOUNT_EVERY = 5.0
# A replica reports every second. One that has been silent for longer than this is not waited for.
_LONGEST_LAG = 2
_AT_A_TIME = 8
# WAIT covers only what came before its own connection's last write, so one is made that leaves nothing behind.
WRITE_NOTHING = "#!lua flags=allow-oom\nredis.call('SET', KEYS[1], '')\nreturn redis.call('DEL', KEYS[1])"


def scratch_key(beside: str) -> str:
    """A key that never exists, in the same Cluster slot."""
    tag = re.search(r"\{([^}]+)\}", beside)
    return f"baton:{{{tag[1] if tag else beside}}}:scratch"


class Replicas:
    def __init__(self, incidents: Incidents) -> None:
        self._incidents = incidents
        # For each master: how many replicas keep up with it, and when they were counted.
        self._counts: dict[object, tuple[int, float]] = {}
        self._slots = asyncio.Semaphore(_AT_A_TIME)

    def count(self, name: object, info: dict[str, Any]) -> None:
        listed = [info.get(f"slave{number}", {}) for number in range(info.get("connected_slaves", 0))]
        in_step = [one for one in listed if one.get("state") == "online" and one.get("lag", 0) <= _LONGEST_LAG]
        self._counts[name] = (len(in_step), time.monotonic())

    async def wait(self, name: object, master: Redis | ClusterNode, key: str) -> None:
        """For all of them, since any may be the one that is promoted. One that lags costs a single timeout."""
        async with self._slots:
            if name not in self._counts or time.monotonic() - self._counts[name][1] > _RECOUNT_EVERY:
                self.count(name, await master.execute_command("INFO", "replication"))
            if not (wanted := self._counts[name][0]):
                return
            commands = [("EVAL", WRITE_NOTHING, 1, scratch_key(key)), ("WAIT", wanted, WAIT_MS)]
            written, confirmed = await _on_one_connection(master, commands)
            if error := next((reply for reply in (written, confirmed) if isinstance(reply, Exception)), None):
                if not (isinstance(error, ResponseError) and error.status_code in ("ERR", "NOPERM")):
                    raise error
                self._incidents.warn(f"Redis refuses WAIT ({brief(error)}), so a failover may lose the latest writes.")
                confirmed = 0
            elif confirmed < wanted:
                self._incidents.warn("A replica of Redis has not confirmed a write, so a failover now could lose it.")
            if confirmed < wanted:
                self._counts[name] = (confirmed, time.monotonic())


async def _on_one_connection(master: Redis | ClusterNode, commands: list[Any]) -> list[Any]:
    """Each command's reply, or its error."""
    if isinstance(master, ClusterNode):
        batch = [PipelineCommand(number, *command) for number, command in enumerate(commands)]
        await master.execute_pipeline(batch)
        return [command.result for command in batch]
    async with master.pipeline(transaction=False) as pipeline:
        for command in commands:
            pipeline.execute_command(*command)
        return await pipeline.execute(raise_on_error=False)
