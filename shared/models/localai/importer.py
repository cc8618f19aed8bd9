"""Reads LocalAI's model files into a ModelSpec. They may add `aliases`, `source`, `chat_template` and `worker`."""

import logging
import re
import shlex
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, AliasChoices, BaseModel, Field

from shared.errors import FatalError
from shared.models.localai.go_template import GoTemplate, TemplateError
from shared.models.localai.media import import_media, is_media
from shared.models.spec import Defaults, ModelSpec, Section, as_hub_id, find_source, one_or_more, worker_settings
from shared.models.yaml_entries import Entry
from shared.settings import ModelName
from shared.system.text_files import read_text

logger = logging.getLogger(__name__)

_TEXT_BACKENDS = re.compile(r"|.*(llama|transformers|vllm|sglang|huggingface|gptq|rerankers|ggml|mlx).*")
# LocalAI's keys that say how to run a model, or what it is, and that Baton decides or finds out for itself.
_NEEDLESS = frozenset(
    "f16 mmap mmlock numa low_vram no_kv_offloading flash_attention cache_type_k cache_type_v main_gpu tensor_split "
    "cuda batch type description usage known_usecases debug prompt_cache_path prompt_cache_all prompt_cache_ro "
    "function options feature_flags grpc reranking reasoning edit multimodal notes defaults".split()
)
_GALLERY_KEYS = ("config_file", "overrides", "url")
_PROMPT_FIELDS = frozenset(
    "Input Instruction SystemPrompt SuppressSystemPrompt Functions MessageIndex ReasoningEffort Metadata".split()
)
_MESSAGE_FIELDS = frozenset(
    "Role RoleName Content SystemPrompt Function FunctionName FunctionCall MessageIndex LastMessage".split()
)
TEMPLATE_FIELDS = dict.fromkeys(("chat", "completion", "function"), _PROMPT_FIELDS) | {"chat_message": _MESSAGE_FIELDS}


def _is_a_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"it is not a regular expression: {error}") from None
    return pattern


class Parameters(Section):
    model: str = ""
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(
        None, ge=0, le=10, validation_alias=AliasChoices("repetition_penalty", "repeat_penalty")
    )
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    max_tokens: int | None = Field(None, validation_alias=AliasChoices("max_tokens", "max_new_tokens"))
    seed: int | None = None


class Templates(Section):
    """Once the file has been read, each is a template's text."""

    chat: str = ""
    chat_message: str = ""
    completion: str = ""
    function: str = ""
    join_chat_messages_by_character: str = "\n"
    use_tokenizer_template: bool = False

    @cached_property
    def parsed(self) -> dict[str, GoTemplate]:
        sources = {name: getattr(self, name) for name in TEMPLATE_FIELDS}
        return {name: GoTemplate(source, TEMPLATE_FIELDS[name]) for name, source in sources.items() if source}

    @property
    def renders_chat(self) -> bool:
        return bool(self.chat or self.chat_message) and not self.use_tokenizer_template


class Download(Section):
    filename: str = ""
    uri: str = ""


class Prompting(Section):
    """What shapes a reply. The order of the fields is part of a worker's fingerprint."""

    stopwords: Annotated[list[str], one_or_more] = []
    system_prompt: str = ""
    roles: dict[str, str] = {}
    template: Templates = Templates()
    cutstrings: Annotated[list[Annotated[str, AfterValidator(_is_a_pattern)]], one_or_more] = []
    trimspace: Annotated[list[str], one_or_more] = []
    trimsuffix: Annotated[list[str], one_or_more] = []


class _File(Prompting):
    name: ModelName
    aliases: Annotated[list[ModelName], one_or_more] = []
    source: str = ""
    backend: str = ""
    parameters: Parameters = Parameters()
    context_size: int | None = None
    chat_template: str = ""
    threads: int | None = Field(None, ge=0)
    gpu_layers: int | None = None
    embeddings: bool = False
    mmproj: str = ""
    lora_adapter: str = ""
    lora_adapters: Annotated[list[str], one_or_more] = []
    download_files: list[Download] = []
    worker: dict[str, Any] = {}


def import_spec(entry: Entry) -> ModelSpec | None:
    """None for a kind of model that Baton does not serve."""
    if is_media(backend := str(entry.data.get("backend") or "")):
        return import_media(entry, backend)
    if not _TEXT_BACKENDS.fullmatch(backend):
        logger.warning("%s: Baton does not serve %s models, so this one is left out.", entry.place("backend"), backend)
        return None
    has_model = entry.data.get("source") or entry.data.get("parameters")
    if gallery := next((key for key in _GALLERY_KEYS if key in entry.data and not has_model), None):
        raise FatalError(
            f"{entry.place(gallery)}: this is an entry of LocalAI's gallery, not a model file. Give the file that "
            "LocalAI writes into its models folder when it installs the entry."
        )
    notes = _ignored(entry, _File)
    file: _File = entry.validate(_File, entry.named)
    notes += _ignored(entry, Parameters, "parameters") + _ignored(entry, Templates, "template")
    if file.mmproj and not (entry.path.parent / file.mmproj).is_file():
        notes.append(f"{entry.place('mmproj')}: there is no such file, so only one that comes with the model is used.")
    source, file.template = _source(entry, file), _templates(entry, file.template)
    parameters = file.parameters.model_dump(exclude={"model"})
    # These are LocalAI's ways to leave a value unset.
    unset = {
        "repetition_penalty": parameters["repetition_penalty"] or None,
        "max_tokens": max(parameters["max_tokens"] or 0, 0) or None,
        "seed": None if parameters["seed"] == -1 else parameters["seed"],
    }
    spec = ModelSpec(
        **file.model_dump(include={"name", "aliases", "system_prompt", "worker"}),
        source=source,
        defaults=Defaults(**parameters | unset, stop=file.stopwords),
        localai=file.model_dump(include=set(Prompting.model_fields)) | parameters,
        path=entry.path,
        notes=notes,
    )
    spec.worker = _settings(entry, file, spec)
    return spec


def _source(entry: Entry, file: _File) -> str:
    given = file.source or file.parameters.model
    hub_id = as_hub_id(next((download.uri for download in file.download_files if download.filename == given), given))
    if not hub_id and file.backend == "sentencetransformers" and "/" not in given:
        hub_id = f"sentence-transformers/{given}"
    return find_source(entry, given, hub_id)


def _templates(entry: Entry, templates: Templates) -> Templates:
    sources = {}
    for name, fields in TEMPLATE_FIELDS.items():
        given, place = getattr(templates, name), entry.place("template", name)
        if given and "{{" not in given:
            if not (file := entry.path.with_name(f"{Path(given).name.removesuffix('.tmpl')}.tmpl")).is_file():
                raise FatalError(f"{place}: it is not a template, and there is no file {file}.")
            given, place = read_text(file), f"{place}, {file.name}"
        try:
            sources[name] = GoTemplate(given, fields).source
        except TemplateError as error:
            raise FatalError(f"{place}: {error}.") from None
    return templates.model_copy(update=sources)


def _settings(entry: Entry, file: _File, spec: ModelSpec) -> dict[str, Any]:
    is_gguf = spec.source.endswith((".gguf", ".bin"))
    adapters = [one for one in (file.lora_adapter, *file.lora_adapters) if one]
    if adapters and not is_gguf:
        raise FatalError(f"{entry.place('lora_adapter')}: it is for GGUF; give lora: NAME=PATH under worker.")
    settings = worker_settings(
        entry,
        spec,
        max_model_len=max(file.context_size or 0, 0),
        threads=file.threads,
        task="embed" if file.embeddings and not is_gguf else None,
        chat_template=file.chat_template,
    )
    # Any argument sends the file to llama.cpp, which Baton runs only to generate text.
    has_layers = is_gguf and file.gpu_layers is not None and not file.embeddings
    arguments = ["--n-gpu-layers", str(file.gpu_layers)] if has_layers else []
    arguments += [word for adapter in adapters for word in ("--lora", str(entry.path.parent / adapter))]
    if is_gguf and (projector := entry.path.parent / file.mmproj).is_file():
        arguments += ["--mmproj", str(projector)]
    if joined := f"{shlex.join(arguments)} {settings.pop('llama_arguments', None) or ''}".strip():
        settings["llama_arguments"] = joined
    return settings


def _ignored(entry: Entry, schema: type[BaseModel], *under: str) -> list[str]:
    """LocalAI has many more keys than matter here, so only one that looks like a slip is an error."""
    aliases = (field.validation_alias for field in schema.model_fields.values())
    known = {str(name) for alias in aliases if isinstance(alias, AliasChoices) for name in alias.choices}
    places = entry.unknown_fields({*known, *schema.model_fields}, *under, passed_over=_NEEDLESS)
    return [f"{place}: Baton has no such key, and ignores it." for place in places]
