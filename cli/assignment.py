"""All that one worker process is to do: a model's definition, with the worker's own settings over it."""

import sys
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from cli.flags import flag_of
from shared.errors import FatalError
from shared.models.definitions import MODEL_SETTINGS, Definition, template_text
from shared.models.spec import ModelSpec
from shared.settings import WorkerSettings

# -P keeps the current folder off the path, where a user's own api.py or worker/ would shadow ours.
PYTHON = [sys.executable, "-P", "-m"]
BATON = [*PYTHON, "cli"]
_LONGEST_SHOWN = 60


class Assignment(BaseModel):
    """It reaches a new process on its standard input, which keeps secrets out of `ps`."""

    spec: ModelSpec
    # The worker's own settings, and all that it ends up with.
    flags: dict[str, Any]
    values: dict[str, Any]
    # Of the definition, if it follows one.
    revision: str = ""
    node: str = ""
    # It is for a worker that has been running, and starts again in the same process.
    is_reload: bool = False
    worker_id: str | None = None
    # What to go back to if this cannot be loaded.
    fallback: "Assignment | None" = None

    @classmethod
    def of(cls, spec: ModelSpec, flags: dict[str, Any], hints: dict[str, Any] | None = None) -> "Assignment":
        """Flags beat the spec, which beats the hints."""
        values: dict[str, Any] = {**(hints or {}), "aliases": spec.aliases, **spec.worker, **flags, "name": spec.name}
        # The spec's may name an adapter, without which it would be another model.
        arguments = (one.get("llama_arguments") for one in (spec.worker, flags))
        values["llama_arguments"] = " ".join(filter(None, arguments)) or None
        settings = WorkerSettings.only(values)
        if len({spec.name, *settings.aliases, *settings.adapters}) <= len(settings.aliases) + len(settings.adapters):
            raise FatalError(f"{spec.name}, its aliases and its adapters each need a name of their own.")
        spec = spec.model_copy(update={"worker": {}})
        return cls(spec=spec, flags=flags, values=settings.model_dump(mode="json"))

    @classmethod
    def following(
        cls, definition: Definition, flags: dict[str, Any], hints: dict[str, Any] | None = None
    ) -> "Assignment":
        assignment = cls.of(definition.spec, flags, hints)
        assignment.revision = definition.revision
        if definition.is_untrusted:
            assignment.values["trust_remote_code"] = False
            for source in (definition.spec.source, *definition.adapters.values()):
                if not Path(source).is_absolute() and Path(source).exists():
                    raise FatalError(f"{source} was added as a hub id, but here it is a path, which is not allowed.")
        return assignment

    @property
    def settings(self) -> WorkerSettings:
        return WorkerSettings.only(self.values)

    @property
    def command(self) -> list[str]:
        logging = (f"{flag_of(name)}={self.values[name]}" for name in ("log_level", "log_format"))
        return [*BATON, "worker", *logging, "--assigned", "--", self.spec.name]

    def differences_from(self, definition: Definition) -> str:
        """How one machine runs a model is its own affair, unless the definition says."""
        defined, found = definition.spec, []
        if self.spec.source != defined.source:
            found.append(f"its source is {self.spec.source}, not {defined.source}")
        if self.spec.behaviour != defined.behaviour:
            found.append("its prompt or its defaults are not the same")
        wanted = {name: WorkerSettings.model_fields[name].default for name in MODEL_SETTINGS}
        for name, value in sorted((wanted | defined.worker | {"aliases": defined.aliases}).items()):
            if (own := self._value(name)) != value:
                is_shown = name != "engine_api_key" and max(len(str(own)), len(str(value))) <= _LONGEST_SHOWN
                contrast = f"is {_shown(own)}, not {_shown(value)}" if is_shown else "is not the same"
                found.append(f"{flag_of(name)} {contrast}")
        return "; ".join(found)

    def _value(self, name: str) -> Any:
        value = self.values.get(name)
        try:
            return template_text(value) if value and name == "chat_template" else value
        except FatalError:  # Loading reports it.
            return value


def flags_of(settings: WorkerSettings) -> dict[str, Any]:
    """The settings of a worker that were given, by flag or by variable."""
    return settings.model_dump(mode="json", include=settings.model_fields_set & WorkerSettings.model_fields.keys())


def _shown(value: object) -> str:
    return "unset" if value in (None, []) else ",".join(value) if isinstance(value, list) else str(value)
