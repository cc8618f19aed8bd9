"""The Lua scripts that make up the protocol. Each is safe to repeat; its file says what it takes and returns."""

import hashlib
from importlib.resources import files
from typing import Any

from redis.exceptions import NoScriptError

from shared.chunks import encode
from shared.keys import ModelKeys
from shared.link import Link


class Script:
    def __init__(self, name: str, flags: str = "allow-oom") -> None:
        folder = files("shared") / "lua"
        parts = [(folder / f"{part}.lua").read_text(encoding="utf-8") for part in ("prelude", name)]
        self._source = "\n".join([f"#!lua flags={flags}", *parts])
        self._sha = hashlib.sha1(self._source.encode(), usedforsecurity=False).hexdigest()

    async def __call__(self, link: Link, model: str, *texts: bytes, **options: Any) -> Any:
        """Run on one model's keys. `options` become the script's `call` table; `texts` follow it, untouched."""
        await link.connect()
        publish = "SPUBLISH" if link.is_cluster else "PUBLISH"
        call = encode({name: value for name, value in options.items() if value is not None})
        arguments = (1, ModelKeys(model).jobs, publish, call, *texts)
        try:
            return await link.call("EVALSHA", self._sha, *arguments)
        except NoScriptError:
            return await link.call("EVAL", self._source, *arguments)


def as_dict(fields: list[bytes]) -> dict[str, str]:
    """A hash as a script returns it: names and values in turn."""
    return {name.decode(): value.decode() for name, value in zip(fields[::2], fields[1::2], strict=True)}


# A full Redis refuses only new work: everything else may pass `maxmemory`, so that accepted jobs finish.
submit = Script("ensure", flags="")
ensure = Script("ensure")
cancel = Script("cancel")
claim = Script("claim")
commit = Script("commit")
beat = Script("beat")
card = Script("card")
drain = Script("drain")
survey = Script("survey", flags="no-writes")
