"""The Lua scripts that make up the protocol. Each is safe to repeat; its file says what it takes and returns."""

import hashlib
from importlib.resources import files
from typing import Any

from redis.exceptions import NoScriptError

from shared.chunks import encode
from shared.redis.link import Link
from shared.redis.names import ModelKeys

# The buckets of the histograms in a model's totals.
BOUNDS_MS = (5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10000, 30000, 60000)


class Script:
    def __init__(self, *names: str, flags: str = "allow-oom") -> None:
        parts = [(files("shared.queue") / "lua" / f"{name}.lua").read_text(encoding="utf-8") for name in names]
        self._source = "\n".join([f"#!lua flags={flags}", *parts]).replace("$BOUNDS_MS", ", ".join(map(str, BOUNDS_MS)))
        self._sha = hashlib.sha1(self._source.encode(), usedforsecurity=False).hexdigest()

    async def run(self, link: Link, keys: list[str], *texts: bytes, **options: Any) -> Any:
        """`options` become the script's `call` table; `texts` follow it, untouched."""
        return await self._evaluate(link, len(keys), *keys, _as_call(options), *texts)

    async def _evaluate(self, link: Link, *arguments: object) -> Any:
        try:
            return await link.call("EVALSHA", self._sha, *arguments)
        except NoScriptError:
            return await link.call("EVAL", self._source, *arguments)


class ModelScript(Script):
    """Runs on one model's keys."""

    def __init__(self, *names: str, flags: str = "allow-oom") -> None:
        super().__init__("prelude", *names, flags=flags)

    async def __call__(self, link: Link, model: str, *texts: bytes, **options: Any) -> Any:
        await link.connect()
        publish = "SPUBLISH" if link.is_cluster else "PUBLISH"
        return await self._evaluate(link, 1, ModelKeys(model).jobs, publish, _as_call(options), *texts)


def _as_call(options: dict[str, Any]) -> bytes:
    return encode({name: value for name, value in options.items() if value is not None})


def as_dict(fields: list[bytes]) -> dict[str, str]:
    """A hash as a script returns it: names and values in turn."""
    return {name.decode(): value.decode() for name, value in zip(fields[::2], fields[1::2], strict=True)}


# A full Redis refuses only new work: everything else may pass `maxmemory`, so that accepted jobs finish.
submit = ModelScript("counting", "ensure", flags="")
ensure = ModelScript("counting", "ensure")
cancel = ModelScript("cancel")
claim = ModelScript("claim")
request = ModelScript("request", flags="no-writes")
commit = ModelScript("counting", "commit")
beat = ModelScript("beat")
card = ModelScript("card")
drain = ModelScript("drain")
survey = ModelScript("survey", flags="no-writes")
limits = Script("limits")
batch = Script("batch")
write_key = Script("write_key")
