"""Runs a Lua script. Its first comment says what it takes and returns, and whether it is unsafe to repeat."""

import hashlib
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

from redis.exceptions import NoScriptError

from shared.chunks import encode
from shared.redis.link import Link


def read_lua(package: str, name: str) -> str:
    return (files(package) / f"{name}.lua").read_text(encoding="utf-8")


class Script:
    def __init__(self, source: str, flags: str = "allow-oom") -> None:
        """By default it may pass `maxmemory`: a full Redis should refuse only new work, and let the rest finish."""
        self._source = f"#!lua flags={flags}\n{source}"
        self._sha = hashlib.sha1(self._source.encode(), usedforsecurity=False).hexdigest()

    async def run(self, link: Link, keys: Sequence[str], call: Mapping[str, object], *texts: bytes) -> Any:
        """ARGV[1] is `call` as JSON, without its Nones. `texts` follow it untouched, as cjson would change them."""
        options = encode({name: value for name, value in call.items() if value is not None})
        try:
            return await link.call("EVALSHA", self._sha, len(keys), *keys, options, *texts)
        except NoScriptError:
            return await link.call("EVAL", self._source, len(keys), *keys, options, *texts)


def as_dict(fields: list[bytes] | dict[bytes, bytes]) -> dict[str, str]:
    """A hash as HGETALL gives it, or as a script does: names and values alternating."""
    pairs = fields.items() if isinstance(fields, dict) else zip(fields[::2], fields[1::2], strict=True)
    return {name.decode(): value.decode() for name, value in pairs}
