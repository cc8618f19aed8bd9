"""What a model is defined as. A model file in Baton's own schema holds just this, and LocalAI's are read into it."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from shared.errors import FatalError
from shared.models.templates import names_a_file
from shared.models.yaml_entries import Entry
from shared.settings import ModelName, WorkerSettings

_HUB_URI = re.compile(
    r"(?:(?:huggingface|hf)://|(?:https://)?(?:huggingface|hf)\.co/)([^/?]+/[^/?]+)(?:/(?:resolve|blob|tree)/main)?"
    r"(/[^?@]+)?.*"
)

MAX_REPLICAS = 1000

one_or_more = BeforeValidator(lambda given: [given] if isinstance(given, str) else given)


class Section(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_empty(cls, data: Any) -> Any:
        return {name: value for name, value in data.items() if value is not None} if isinstance(data, dict) else data


class SamplingDefaults(Section):
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0, le=10)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)


class Defaults(SamplingDefaults):
    """For what a request leaves unset. `stop` adds to a request's own."""

    max_tokens: int | None = Field(None, ge=1)
    seed: int | None = None
    stop: Annotated[list[str], one_or_more] = []
    # For a model that hears.
    language: str | None = None
    translate: bool | None = None
    # For one that speaks.
    voice: str | None = None
    # For one that draws. `scheduler` and `pipeline` are diffusers' classes, or LocalAI's names for them.
    steps: int | None = Field(None, ge=1, le=1000)
    guidance: float | None = Field(None, ge=0, le=100)
    negative_prompt: str | None = None
    size: str | None = Field(None, pattern=r"^[0-9]{1,5}x[0-9]{1,5}$")
    scheduler: str | None = None
    pipeline: str | None = None
    clip_skip: int | None = Field(None, ge=0, le=12)


class ModelSpec(Section):
    # The version of this schema.
    baton: Literal[1] = 1
    name: ModelName
    aliases: Annotated[list[ModelName], one_or_more] = []
    # A path or a hub id.
    source: str = ""
    # The workers that nodes keep running. With none, it starts when it is asked for.
    replicas: int = Field(0, ge=0, le=MAX_REPLICAS)
    system_prompt: str = ""
    defaults: Defaults = Defaults()
    # Settings of `baton worker`.
    worker: dict[str, Any] = {}
    # From one of LocalAI's files: all that it says about replies, in its own words. Only worker/compat reads it.
    localai: dict[str, Any] | None = None
    path: Path = Field(Path(), exclude=True)
    # What its worker should warn of.
    notes: list[str] = Field([], exclude=True)

    @property
    def behaviour(self) -> dict[str, Any] | None:
        """All in it that shapes a reply. It is part of a worker's fingerprint."""
        return self.localai or self.model_dump(include={"system_prompt", "defaults"}, exclude_defaults=True) or None


def read_spec(entry: Entry) -> ModelSpec:
    """From a file in Baton's own schema."""

    def refuse_unknown(known: set[str], *under: str) -> None:
        if places := entry.unknown_fields(known, *under):
            raise FatalError(f"{places[0]}: there is no such key. Those there are: {', '.join(sorted(known))}.")

    if entry.data["baton"] not in (1, "1"):
        raise FatalError(f"{entry.place('baton')}: this version of Baton reads only `baton: 1`.")
    refuse_unknown(set(ModelSpec.model_fields) - {"localai", "path", "notes"})
    spec: ModelSpec = entry.validate(ModelSpec, entry.named | {"baton": 1, "path": entry.path})
    refuse_unknown(set(Defaults.model_fields), "defaults")
    spec.source, spec.worker = find_source(entry, spec.source), worker_settings(entry, spec)
    return spec


def as_hub_id(address: str) -> str | None:
    """The model that the address of a page or a file on the hub stands for."""
    return parts[1] + (parts[2] or "") if (parts := _HUB_URI.fullmatch(address)) else None


def absolute(source: str) -> str:
    """A path as any process finds it, or a hub id."""
    path = Path(source).expanduser()
    is_path = path.exists() or source.startswith((".", "/", "~"))
    return str(path.absolute()) if is_path else as_hub_id(source) or source


def find_source(entry: Entry, given: str, hub_id: str | None = None) -> str:
    """A path is relative to the file. `hub_id` is what `given` stands for if nothing lies there."""
    if not given:
        raise FatalError(f"{entry.place('source')}: it is missing; give a hub id, a folder or a GGUF file.")
    beside = entry.path.parent / Path(given).expanduser()
    if not beside.exists() and (hub_id := hub_id or as_hub_id(given)):
        return hub_id
    is_path = given.startswith((".", "/", "~")) or (given.endswith((".gguf", ".bin", ".onnx")) and given.count("/") < 2)
    return str(beside) if is_path or beside.exists() else given


def worker_settings(entry: Entry, spec: ModelSpec, **implied: Any) -> dict[str, Any]:
    """The spec's settings over `implied`, checked, and with their paths relative to the file."""
    folder = entry.path.parent
    for name in spec.worker:
        if str(name).replace("-", "_") not in WorkerSettings.model_fields:
            raise FatalError(f"{entry.place('worker', name)}: `baton worker` has no such setting.")
    implied |= {"name": spec.name, "aliases": spec.aliases}
    values = {name: value for name, value in implied.items() if value}
    values |= {str(name).replace("-", "_"): value for name, value in spec.worker.items() if value is not None}
    if template := str(values.pop("chat_template", None) or implied.get("chat_template", "")):
        values["chat_template"] = str(folder / Path(template).expanduser()) if names_a_file(template) else template
    checked = entry.validate(WorkerSettings, values, "worker")
    if checked.lora:
        beside = {name: folder / path for name, path in checked.adapters.items() if (folder / path).exists()}
        values["lora"] = [f"{name}={path}" for name, path in (checked.adapters | beside).items()]
    return values
