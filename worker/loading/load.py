"""From a hub id, a folder or a GGUF file to a model that is ready to run."""

import os
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from shared.errors import FatalError
from shared.models.facts import Facts
from shared.models.spec import Defaults, ModelSpec, SamplingDefaults
from shared.settings import PullSettings, WorkerSettings
from worker.backends import BACKENDS, gguf
from worker.backends.source import Source
from worker.compat.fastchat import card_fields
from worker.compat.localai import with_localai
from worker.engine.protocol import Report
from worker.loading.checkpoint import fingerprint, gguf_shards, locate, locate_adapter, voice_config, weight_files_of
from worker.loading.facts import facts_of
from worker.loading.imports import importing_transformers
from worker.loading.projector import projector_for
from worker.media import MediaBackend, backend_for
from worker.model import Model
from worker.tasks import tasks_for
from worker.text.grammar import Grammars
from worker.text.profile import TextProfile
from worker.text.templates import read_template
from worker.text.tools import with_tools

# Settings that make one worker's replies differ from another's, beside its files and its template.
_SHAPING = {"quantize", "task", "vision", "max_image_tiles", "llama_arguments"}
# These count only when set, so that a worker without them keeps the fingerprint that older workers have.
_SHAPING_IF_SET = {"truncate", "trust_control_tokens", "normalize_scores"}


def load_model(given: str, settings: WorkerSettings, report: Report, spec: ModelSpec | None = None) -> Model:
    if settings.gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(settings.gpus)
    source = _find_source(given, settings, report)
    digest = _start_fingerprint(source, spec)
    if media := backend_for(source.path):
        return _load_media(media, source, spec.defaults if spec else Defaults(), digest)
    engine, text = next(backend for backend in BACKENDS if backend.matches(source)).load(source)
    text = replace(text, truncates=settings.truncate, normalizes_scores=settings.normalize_scores)
    text = replace(text, trusts_control_tokens=settings.trust_control_tokens)
    text = with_tools(_with_spec(text, spec) if spec else text)
    if engine.info.task == "generate":
        text = replace(text, grammars=Grammars(text.vocabulary, text.eos_ids, engine.info.vocab_size))
    fields = card_fields(text) | facts_of(source.path, settings.quantize, engine.info, text).card_fields
    model = Model(engine, text, digest.result(), tuple(source.adapters), tuple(settings.aliases), fields)
    return replace(model, tasks=tuple(tasks_for(model)))


def _load_media(backend: MediaBackend, source: Source, defaults: Defaults, digest: Future[str]) -> Model:
    if source.settings.engine_url:
        raise FatalError("--engine-url does not apply to a model that hears, speaks or draws.")
    engine, fields = backend.load(source, defaults)
    files = weight_files_of(source.path)
    facts = Facts(format=files[0].suffix.lstrip("."), weight_bytes=sum(file.stat().st_size for file in files))
    model = Model(engine, None, digest.result(), (), tuple(source.settings.aliases), facts.card_fields | fields)
    return replace(model, tasks=tuple(tasks_for(model)))


def pull(given: str, settings: PullSettings, report: Report) -> Path:
    """Fetch all that a worker would."""
    path = locate(given, report, settings)
    if backend_for(path):
        return path
    if path.is_file():
        gguf.pull(path)
        return path
    with importing_transformers():
        from worker.layouts import as_native
    with tempfile.TemporaryDirectory() as scratch:
        as_native(path, Path(scratch), partial(locate, report=report))
    return path


def _find_source(given: str, settings: WorkerSettings, report: Report) -> Source:
    engines = ["auto", *(name for backend in BACKENDS for name in backend.ENGINES)]
    if settings.engine not in engines:
        raise FatalError(f"--engine is {settings.engine!r}, but it must be one of {', '.join(engines)}.")
    template = settings.chat_template and read_template(settings.chat_template)
    path = locate(given, report, settings, with_weights=not settings.engine_url)
    adapters = {name: locate_adapter(place, report) for name, place in sorted(settings.adapters.items())}
    return Source(given, path, settings, adapters, template, report)


def _with_spec(text: TextProfile, spec: ModelSpec) -> TextProfile:
    defaults = spec.defaults
    sampling = defaults.model_dump(include=set(SamplingDefaults.model_fields), exclude_none=True)
    text = replace(
        text,
        system_prompt=spec.system_prompt,
        default_sampling=replace(text.default_sampling, **sampling),
        default_max_tokens=defaults.max_tokens,
        default_seed=defaults.seed,
        stops=defaults.stop,
    )
    return with_localai(text, spec.localai) if spec.localai else text


def _start_fingerprint(source: Source, spec: ModelSpec | None) -> Future[str]:
    settings, path = source.settings, source.path
    files = [*(gguf_shards(path) if path.is_file() else [path]), *source.adapters.values()]
    if path.suffix == ".onnx":
        files.append(voice_config(path))
    elif path.is_file() and (projector := projector_for(path, settings)):
        files.append(projector)
    shaping = settings.model_dump(include=_SHAPING)
    shaping |= settings.model_dump(include=_SHAPING_IF_SET, exclude_defaults=True)
    if spec and spec.localai:  # As older workers have it.
        shaping["llama_arguments"] = settings.llama_arguments or ""
    variant = (shaping, source.chat_template, list(source.adapters), spec and spec.behaviour)
    background = ThreadPoolExecutor(1)
    digest = background.submit(fingerprint, files, variant, with_weights=not settings.engine_url)
    background.shutdown(wait=False)  # A failure to load is reported at once, however much is left to hash.
    return digest
