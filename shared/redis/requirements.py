"""What Baton needs of a server. One that lacks it is refused at start, and not request by request."""

import hashlib
from typing import Any

from redis import exceptions
from redis.asyncio import Redis
from redis.asyncio.cluster import RedisCluster

from shared.errors import brief
from shared.redis.failures import RedisUnsuitableError

OLDEST_VERSION = (7, 0)
_PROBE_KEY = "baton:{probe}:declared"
# It writes nothing, so it runs on a server that is full, read-only or out of disk.
_PROBE = """
local function refusal(...)
  local reply = redis.pcall(...)
  return type(reply) == 'table' and reply.err or ''
end
return {refusal('TIME'), refusal('EXISTS', KEYS[1] .. ':not')}
"""
_PROBE_SHA = hashlib.sha1(_PROBE.encode(), usedforsecurity=False).hexdigest()
_NEEDS = ("call TIME", "use keys that they have not declared")


def check_server(info: dict[str, Any], label: str) -> None:
    version = str(info["redis_version"])
    if tuple(int(part) for part in version.split(".")[:2] if part.isdigit()) < OLDEST_VERSION:
        raise RedisUnsuitableError(
            f"Redis at {label} is version {version}; Baton needs Redis 7.0 or Valkey 7.2, or newer."
        )
    if info.get("redis_mode", info.get("server_mode")) == "sentinel":
        raise RedisUnsuitableError(f"{label} is a Sentinel; give it as redis+sentinel://{label}/MASTER_NAME.")


async def check_scripts(client: Redis | RedisCluster, label: str) -> None:
    cannot = f"Redis at {label} cannot run Baton's scripts"
    try:
        refusals = await client.execute_command("EVAL", _PROBE, 1, _PROBE_KEY)
        await client.execute_command("EVALSHA", _PROBE_SHA, 1, _PROBE_KEY)
    except exceptions.NoScriptError:
        pass  # A proxy may have sent the two to different servers.
    except exceptions.ResponseError as error:
        if error.status_code == "NOPERM" and "command" not in str(error):
            return  # A user may be confined to the keys of its own models.
        if error.status_code in ("ERR", "NOPERM"):
            raise RedisUnsuitableError(f"{cannot}, which need EVAL and EVALSHA: {brief(error)}.") from None
        raise
    for need, refusal in zip(_NEEDS, refusals, strict=True):
        # A node refuses the undeclared key while the probe's slot is on the move.
        if refusal and b"cluster" not in refusal:
            raise RedisUnsuitableError(f"{cannot}, which {need}: {refusal.decode(errors='replace').rstrip('.')}.")
