"""Reads model files, and works out what their keys mean for a worker."""

import difflib
import logging
import re
import shlex
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel

from shared.errors import FatalError
from shared.models.localai.go_template import GoTemplate, TemplateError
from shared.models.localai.schema import TEMPLATE_FIELDS, ModelFile, Parameters, Templates
from shared.models.templates import names_a_file
from shared.models.yaml_entries import Entry, read_entries
from shared.settings import WorkerSettings
from shared.system.text_files import read_text

logger = logging.getLogger(__name__)

SUFFIXES = (".yaml", ".yml")
MAX_FILE_BYTES = 2**20
_TEXT_BACKENDS = re.compile(r"|.*(llama|transformers|vllm|sglang|huggingface|gptq|rerankers|ggml|mlx).*")
# LocalAI's keys that say how to run a model, or what it is, and that Baton decides or finds out for itself.
_NEEDLESS = frozenset(
    "f16 mmap mmlock numa low_vram no_kv_offloading flash_attention cache_type_k cache_type_v main_gpu tensor_split "
    "cuda batch type description usage known_usecases debug prompt_cache_path prompt_cache_all prompt_cache_ro "
    "function options feature_flags grpc reranking reasoning edit multimodal notes".split()
)
_HUB_URI = re.compile(
    r"(?:(?:huggingface|hf)://|(?:https://)?(?:huggingface|hf)\.co/)([^/?]+/[^/?]+)(?:/(?:resolve|blob|tree)/main)?"
    r"(/[^?@]+)?.*"
)


def as_hub_id(address: str) -> str | None:
    """The model that the address of a page or a file on the hub stands for."""
    return parts[1] + (parts[2] or "") if (parts := _HUB_URI.fullmatch(address)) else None


def read_models_dir(folder: Path) -> list[ModelFile]:
    if not folder.is_dir():
        raise FatalError(f"--models-dir is {folder}, which is not a folder.")
    files = sorted(file for file in folder.iterdir() if is_model_file(file) and not file.name.startswith("."))
    models = [model for file in files for model in read_model_file(file)]
    owners: dict[str, Path] = {}
    for model in models:
        for name in (model.name, *model.aliases):
            if name in owners:
                raise FatalError(f"{model.path} and {owners[name]} both have a model called {name}.")
            owners[name] = model.path
    return models


def is_model_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


def read_model_file(path: Path) -> list[ModelFile]:
    """One model, a list of them, or several documents."""
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise FatalError(f"{path} is over the limit of {MAX_FILE_BYTES} bytes for a model file.")
    return [model for entry in read_entries(path) if (model := _Reading(entry).read())]


class _Reading:
    def __init__(self, entry: Entry) -> None:
        self._path, self._data, self._place, self._validate = entry.path, entry.data, entry.place, entry.validate
        self._notes: list[str] = []

    def read(self) -> ModelFile | None:
        if not isinstance(self._data, dict):
            raise FatalError(f"{self._place()}: a model must be a mapping of keys to values.")
        if not _TEXT_BACKENDS.fullmatch(backend := str(self._data.get("backend") or "")):
            logger.warning(
                "%s: Baton does not serve %s models, so this one is left out.", self._place("backend"), backend
            )
            return None
        self._check_keys(ModelFile, self._data)
        given = {"name": self._path.stem} | self._data | {"path": self._path, "notes": []}
        model: ModelFile = self._validate(ModelFile, given)
        self._check_keys(Parameters, self._data.get("parameters") or {}, "parameters")
        self._check_keys(Templates, self._data.get("template") or {}, "template")
        model.source = self._source(model)
        model.template = self._templates(model)
        model.worker = self._settings(model)
        if model.mmproj:
            self._notes.append(f"{self._place('mmproj')}: a GGUF model is served for text only.")
        model.notes = self._notes
        return model

    def _source(self, model: ModelFile) -> str:
        if not (given := model.source or model.parameters.model):
            raise FatalError(f"{self._place('source')}: it is missing; give a hub id, a folder or a GGUF file.")
        if (beside := self._path.parent / Path(given).expanduser()).exists():
            return str(beside)
        uri = next((download.uri for download in model.download_files if download.filename == given), given)
        if hub_id := as_hub_id(uri):
            return hub_id
        if model.backend == "sentencetransformers" and "/" not in given:
            return f"sentence-transformers/{given}"
        is_path = given.startswith((".", "/", "~")) or (given.endswith((".gguf", ".bin")) and given.count("/") < 2)
        return str(beside) if is_path else given

    def _templates(self, model: ModelFile) -> Templates:
        sources = {}
        for name, fields in TEMPLATE_FIELDS.items():
            given, place = getattr(model.template, name), self._place("template", name)
            if given and "{{" not in given:
                if not (file := self._path.with_name(f"{Path(given).name.removesuffix('.tmpl')}.tmpl")).is_file():
                    raise FatalError(f"{place}: it is not a template, and there is no file {file}.")
                given, place = read_text(file), f"{place}, {file.name}"
            try:
                sources[name] = GoTemplate(given, fields).source
            except TemplateError as error:
                raise FatalError(f"{place}: {error}.") from None
        return model.template.model_copy(update=sources)

    def _settings(self, model: ModelFile) -> dict[str, Any]:
        folder, is_gguf = self._path.parent, model.source.endswith((".gguf", ".bin"))
        own = {str(name).replace("-", "_"): value for name, value in model.worker.items()}
        for key in model.worker:
            if str(key).replace("-", "_") not in WorkerSettings.model_fields:
                raise FatalError(f"{self._place('worker', key)}: `baton worker` has no such setting.")
        arguments = ["--n-gpu-layers", str(model.gpu_layers)] if model.gpu_layers is not None else []
        adapters = [one for one in (model.lora_adapter, *model.lora_adapters) if one]
        arguments += [word for adapter in adapters for word in ("--lora", str(folder / adapter))]
        if adapters and not is_gguf:
            raise FatalError(f"{self._place('lora_adapter')}: it is for GGUF; give lora: NAME=PATH under worker.")
        template = str(own.pop("chat_template", None) or model.chat_template)
        if template and names_a_file(template):
            template = str(folder / Path(template).expanduser())
        implied = {
            "name": model.name,
            "aliases": model.aliases,
            "max_model_len": max(model.context_size or 0, 0),
            "threads": model.threads,
            "task": "embed" if model.embeddings and not is_gguf else None,
            "chat_template": template,
            "llama_arguments": f"{shlex.join(arguments) * is_gguf} {own.pop('llama_arguments', None) or ''}".strip(),
        }
        values = {name: value for name, value in implied.items() if value} | own
        checked = self._validate(WorkerSettings, values, "worker")
        if checked.lora:
            beside = {name: folder / path for name, path in checked.adapters.items() if (folder / path).exists()}
            values["lora"] = [f"{name}={path}" for name, path in (checked.adapters | beside).items()]
        return values

    def _check_keys(self, schema: type[BaseModel], data: dict[Any, Any], *under: str) -> None:
        """LocalAI has many more keys than matter here, so only one that looks like a slip is an error."""
        known = {name for name, field in schema.model_fields.items() if not field.exclude}
        aliases = (field.validation_alias for field in schema.model_fields.values())
        known |= {str(name) for alias in aliases if isinstance(alias, AliasChoices) for name in alias.choices}
        for key in (key for key in data if key not in known | _NEEDLESS):
            place = self._place(*under, key)
            if near := difflib.get_close_matches(str(key), known, 1, cutoff=0.85):
                raise FatalError(f"{place}: there is no such key; did you mean {near[0]}?")
            self._notes.append(f"{place}: Baton has no such key, and ignores it.")
