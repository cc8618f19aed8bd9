"""Models' definitions, which Redis holds once for every process."""

import hashlib
import json
import logging
import secrets
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from shared.errors import FatalError, brief
from shared.models.spec import ModelSpec
from shared.models.templates import names_a_file
from shared.redis.link import Link
from shared.redis.names import DEFINITIONS
from shared.redis.scripts import Script
from shared.settings import WorkerSettings
from shared.system.text_files import read_text

logger = logging.getLogger(__name__)

# The settings that say what a model is. The others say how one machine runs it.
MODEL_SETTINGS = frozenset(
    "aliases revision trust_remote_code task chat_template trust_control_tokens truncate normalize_scores lora engine "
    "llama_arguments vision max_image_pixels max_image_tiles quantize max_model_len".split()
)
# These belong to a process, and never to a definition.
PROCESS_SETTINGS = frozenset({"redis_url", "log_level", "log_format", "models_dir"})
# No model's name starts with a colon.
VERSION_FIELD = ":version"
_WRITE = Script(f"""
local call = cjson.decode(ARGV[1])
if (redis.call('HGET', KEYS[1], '{VERSION_FIELD}') or '') ~= call.expected then return 0 end
for name, text in pairs(call.entries) do
  if text == '' then redis.call('HDEL', KEYS[1], name) else redis.call('HSET', KEYS[1], name, text) end
end
redis.call('HSET', KEYS[1], '{VERSION_FIELD}', call.version)
return 1
""")


class Definition(BaseModel):
    v: Literal[1] = 1
    spec: ModelSpec
    # For one that a model file wrote: that file, and the folder that it was watched in, as HOST:PATH.
    file: str = ""
    folder: str = ""
    # For one that stands on the command line of `baton up`: that node.
    node: str = ""
    # Its source was chosen over HTTP, so its code never runs, whatever a worker's flags say.
    is_untrusted: bool = False
    changed_at: float = 0
    changed_by: str = ""

    @classmethod
    def of(cls, spec: ModelSpec, **origin: Any) -> "Definition":
        """With its settings checked, and in a form that means the same in any process and from any folder."""
        checked = WorkerSettings.only({"aliases": spec.aliases, **spec.worker})
        worker = checked.model_dump(mode="json", include=spec.worker.keys() - PROCESS_SETTINGS - {"name", "aliases"})
        if checked.chat_template and "chat_template" in worker:
            worker["chat_template"] = template_text(checked.chat_template)
        changes = {"worker": worker, "aliases": checked.aliases}
        definition = cls(spec=ModelSpec.model_validate(spec.model_dump() | changes), **origin)
        if len(set(definition.names)) < len(definition.names):
            raise FatalError(f"{spec.name}, its aliases and its adapters each need a name of their own.")
        return definition

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def adapters(self) -> dict[str, str]:
        return {name: path for name, _, path in (entry.partition("=") for entry in self.spec.worker.get("lora", []))}

    @property
    def names(self) -> list[str]:
        return [self.name, *self.spec.aliases, *self.adapters]

    @cached_property
    def revision(self) -> str:
        """It changes when the model's workers have to be replaced."""
        # Without defaults, so that a version which adds a key computes the same.
        spec = self.spec.model_dump(exclude={"replicas"}, exclude_defaults=True)
        content = json.dumps([spec, self.is_untrusted], sort_keys=True)
        return hashlib.sha256(content.encode()).hexdigest()[:12]


def template_text(given: str) -> str:
    """Another machine does not have a template's file."""
    if not names_a_file(given):
        return given
    if names_a_file(text := read_text(Path(given).expanduser())):
        raise FatalError(f"{given} is not a Jinja template.")
    return text


class Definitions:
    """One process's copy. Reading it again costs one short command unless something has changed."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.known: dict[str, Definition] = {}
        self.version = ""
        self._damaged: set[bytes] = set()

    async def read(self) -> dict[str, Definition]:
        version = (await self.link.call("HGET", DEFINITIONS, VERSION_FIELD) or b"").decode()
        if version and version == self.version:
            return self.known
        if not version and self.known:  # Redis has lost its data.
            await self.write(self.known, expected="")
        entries = await self.link.call("HGETALL", DEFINITIONS)
        self.version = entries.pop(VERSION_FIELD.encode(), b"").decode()
        found = filter(None, (self._decode(*entry) for entry in sorted(entries.items())))
        self.known = {definition.name: definition for definition in found}
        return self.known

    async def write(self, entries: Mapping[str, Definition | None], expected: str) -> bool:
        """None deletes an entry. Nothing is written if anything has changed since the `expected` version."""
        texts = {name: one.model_dump_json() if one else "" for name, one in entries.items()}
        call = {"expected": expected, "entries": texts, "version": secrets.token_hex(8)}
        async with self.link.replicated(DEFINITIONS):
            return bool(await _WRITE.run(self.link, [DEFINITIONS], call))

    def _decode(self, name: bytes, text: bytes) -> Definition | None:
        try:
            return Definition.model_validate_json(text)
        except ValidationError as error:
            if text not in self._damaged:
                self._damaged.add(text)
                cause = brief(error)
                logger.error("The definition of %r is damaged or newer, so it is passed over: %s.", name, cause)
            return None
