"""What `baton doctor` asks of Redis. It leaves nothing there."""

import re
from collections.abc import AsyncIterator, Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

from shared.api_keys import read_stored
from shared.errors import RedisCallError, brief
from shared.queue.fleet import model_names, survey_model
from shared.redis import names
from shared.redis.link import Link
from shared.redis.replicas import WRITE_NOTHING, scratch_key

Finding = tuple[Literal["ok", "note", "FAIL"], str]

_TYPES = {
    names.MODELS: "set",
    names.API_KEYS: "hash",
    names.ERRORS: "hash",
    names.DEFINITIONS: "hash",
    names.NODES: "hash",
    names.FOLDERS: "hash",
    names.CHANGES: "stream",
    names.OPEN_GATEWAYS: "zset",
    names.OPEN_BATCHES: "zset",
}
_MODEL_TYPES = {
    **dict.fromkeys(("jobs", "dead"), "stream"),
    **dict.fromkeys(("waiting", "ready", "contexts"), "zset"),
    **dict.fromkeys(("card", "affinity", "clocks", "stats", "usage"), "hash"),
}
# How both Python and Lua send a command. Reading the source keeps the list from going out of date.
_CALL = re.compile(r"""\bcall\(\s*["']((?:XGROUP|XINFO)["'], ["'][A-Z]+|(?!EVAL)[A-Z]+)["']""")
# Gives those of ARGV, each a command and then a key, that the user may not send. The check insists on a number of
# arguments that the command takes.
_DENIED = """
local denied = {}
for i = 1, #ARGV, 2 do
  local words = {}
  for word in ARGV[i]:gmatch('%S+') do words[#words + 1] = word end
  local least = #words
  while #words < 9 do words[#words + 1] = ARGV[i + 1] end
  for length = #words, least, -1 do
    local is_valid, is_allowed = pcall(redis.acl_check_cmd, unpack(words, 1, length))
    if is_valid then
      if not is_allowed then denied[#denied + 1] = (i - 1) / 2 end
      break
    end
  end
end
return denied
"""


async def examine(link: Link) -> list[Finding]:
    await link.connect()
    await link.check_scripts()
    findings = list(_read_info(await link.server_info()))
    for check in (_permissions, _writes, _types, _api_keys, _queues, _past_failures):
        try:
            async for finding in check(link):
                findings.append(finding)
        except RedisCallError as error:
            findings.append(("FAIL", f"{str(error).rstrip('.')}."))
    return list(dict.fromkeys(findings))


def _read_info(info: dict[str, Any]) -> Iterator[Finding]:
    version = info.get("valkey_version", info["redis_version"])
    yield "ok", f"Version {version} answers, using {info['used_memory_human']}."
    if (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        yield "FAIL", f"Its maxmemory-policy is {policy}, which can lose jobs and keys. Set it to noeviction."
    if not info.get("aof_enabled"):
        yield "note", "It keeps no append-only file, so a restart may lose keys, usage and batches. Set appendonly yes."
    if info.get("maxmemory") and info["used_memory"] > 0.9 * info["maxmemory"]:
        yield "FAIL", "It is over 90% full, and will refuse new requests. Raise maxmemory, or lower --file-ttl."
    saves = {"aof_last_write": "write to", "aof_last_bgrewrite": "rewrite of"}
    for field, what in saves.items():
        if info.get(f"{field}_status", "ok") != "ok":
            yield "FAIL", f"The last {what} its append-only file failed. Check its disk."
    if info.get("rdb_last_bgsave_status", "ok") != "ok":
        yield "FAIL", "Its last snapshot failed. Check its disk."


async def _permissions(link: Link) -> AsyncIterator[Finding]:
    async def denied(calls: dict[str, tuple[str, str]]) -> str:
        places = await link.call("EVAL", _DENIED, 0, *(word for call in calls.values() for word in call))
        return ", ".join(list(calls)[place] for place in places)

    own = names.ModelKeys("MODEL")
    keys = [*_TYPES, own.jobs, own.job("ID"), names.response_key("ID"), names.index_key("files", "KEY")]
    keys += [names.limit_keys("KEY")[0], names.file_keys("file-ID")[0], names.batch_keys("ID")[0]]
    if lacking := await denied({key: ("HINCRBY", key) for key in keys}):
        yield "FAIL", f"Its user may not write to {lacking} (NOPERM). Grant ~baton:* and +@write."
    elif lacking := await denied({command: (command, own.jobs) for command in _commands()}):
        yield "FAIL", f"Its user may not run {lacking} (NOPERM). Grant +@all -@dangerous +info."
    pubsub = ("SPUBLISH", "SSUBSCRIBE") if link.is_cluster else ("PUBLISH", "SUBSCRIBE")
    if lacking := await denied({command: (command, own.chunks("ID")) for command in pubsub}):
        yield "note", f"Its user may not {lacking}, so replies are polled for. Grant &baton:* and +@pubsub."


def _commands() -> list[str]:
    folders = [Path(str(files(package))) for package in ("api", "shared")]
    sources = [file for folder in folders for kind in ("py", "lua") for file in folder.rglob(f"*.{kind}")]
    found = {name for file in sources for name in _CALL.findall(file.read_text(encoding="utf-8"))}
    return sorted(re.sub(r"\W+", " ", name) for name in found)


async def _writes(link: Link) -> AsyncIterator[Finding]:
    """On a Cluster, each of these may be on another node."""
    await link.call("EVAL", WRITE_NOTHING, 1, scratch_key(names.API_KEYS))
    for model in await model_names(link):
        try:
            await link.call("EVAL", WRITE_NOTHING, 1, scratch_key(names.ModelKeys(model).jobs))
        except RedisCallError as error:
            yield "FAIL", f"For {model}: {error}."


async def _types(link: Link) -> AsyncIterator[Finding]:
    async def wanted() -> AsyncIterator[tuple[str, str]]:
        for pair in _TYPES.items():
            yield pair
        for model in await model_names(link):
            for suffix, kind in _MODEL_TYPES.items():
                yield names.ModelKeys(model).jobs.removesuffix("jobs") + suffix, kind

    async for key, kind in wanted():
        if (found := (await link.call("TYPE", key)).decode()) not in (kind, "none"):
            yield "FAIL", f"The key {key} is a {found}, and must be a {kind} (WRONGTYPE). Rename or delete it."


async def _api_keys(link: Link) -> AsyncIterator[Finding]:
    for problem in (await read_stored(link)).damaged.values():
        yield "FAIL", problem


async def _queues(link: Link) -> AsyncIterator[Finding]:
    for model in await model_names(link):
        try:
            await survey_model(link, model)
        except (RedisCallError, ValueError) as error:
            yield "FAIL", f"The queue of {model} cannot be read: {brief(error)}."


async def _past_failures(link: Link) -> AsyncIterator[Finding]:
    """Most scripts cannot be tried without doing their work, but Redis counts those that have failed."""
    stats = await link.call("INFO", "commandstats", "errorstats")
    failed = sum(stats.get(f"cmdstat_{name}", {}).get("failed_calls", 0) for name in ("eval", "evalsha"))
    if (failed := failed - stats.get("errorstat_NOSCRIPT", {}).get("count", 0)) > 0:
        yield (
            "note",
            f"Scripts have failed {failed} times since it started. Baton's logs say why, if they were its own.",
        )
