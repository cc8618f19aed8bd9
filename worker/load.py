"""From a hub id, a folder or a GGUF file to a model that is ready to run.

Imports here wait until they are needed: they take seconds, in which the worker should already be visible as loading.
"""

import gc
import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from pathlib import Path

from shared.conda import find_or_fetch
from shared.errors import FatalError
from shared.model_files import ModelFile
from shared.settings import PullSettings, WorkerSettings, cache_dir
from worker.engine.hardware import available_cores
from worker.engine.options import EngineOptions
from worker.engine.protocol import Engine
from worker.model import Model, Report
from worker.text.grammar import Grammars
from worker.text.localai import with_model_file
from worker.text.profile import TextProfile
from worker.text.tools import with_tools

_SAMPLE = "The quick brown fox jumps over the lazy dog, and then it runs back to the quiet forest."
# Settings that make one worker's replies differ from another's, beside its files and its template.
_SHAPING = {"quantize", "task", "vision", "max_image_tiles", "llama_arguments"}
# Settings that only our own engines can follow.
_OURS_ONLY = ("lora", "quantize", "max_gpu_memory", "engine", "task")

_find_llama_server = partial(find_or_fetch, "llama-server", package="llama.cpp")


def load_model(source: str, settings: WorkerSettings, report: Report, file: ModelFile | None = None) -> Model:
    if settings.gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(settings.gpus)
    _quieten()
    from worker import checkpoint

    path = checkpoint.locate(source, report, settings, with_weights=not settings.engine_url)
    if path.is_file() or settings.engine_url:
        _check_external(path, settings)
    adapters = {name: checkpoint.locate_adapter(place, report) for name, place in sorted(settings.adapters.items())}
    template = _read_template(settings)
    files = [*(checkpoint.gguf_shards(path) if path.is_file() else [path]), *adapters.values()]
    variant = (settings.model_dump(include=_SHAPING), template, list(adapters), file and file.behaviour)
    background = ThreadPoolExecutor(1)
    fingerprint = background.submit(checkpoint.fingerprint, files, variant, with_weights=not settings.engine_url)
    background.shutdown(wait=False)  # A failure to load is reported at once, however much is left to hash.
    report("importing torch")
    with _without_collecting():
        _import_transformers(is_verbose=settings.log_level == "debug")
    options = _engine_options(settings, adapters)
    if path.is_file():
        engine, text = _load_gguf(files, settings, options, template, report)
    else:
        engine, text = _load_checkpoint(source, path, settings, options, template, report)
    text = with_tools(with_model_file(text, file) if file else text)
    if engine.info.task == "generate":
        text = replace(text, grammars=Grammars(text.vocabulary, text.eos_ids, engine.info.vocab_size))
    return Model(engine, text, fingerprint.result(), tuple(adapters), tuple(settings.aliases))


def pull(source: str, settings: PullSettings, report: Report) -> Path:
    """Fetch all that a worker would."""
    _quieten()
    from worker.checkpoint import locate

    path = locate(source, report, settings)
    if path.is_file():
        _find_llama_server()
    else:
        _import_transformers(is_verbose=False)
        from worker.layouts import as_native

        with tempfile.TemporaryDirectory() as scratch:
            as_native(path, Path(scratch), partial(locate, report=report))
    return path


def _load_checkpoint(
    source: str, folder: Path, settings: WorkerSettings, options: EngineOptions, template: str | None, report: Report
) -> tuple[Engine, TextProfile]:
    with _without_collecting():
        from worker.checkpoint import locate
        from worker.engine.loader import load_engine
        from worker.layouts import as_native
        from worker.text.loader import load_profile

    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = as_native(folder, Path(scratch), partial(locate, report=report))
        text = load_profile(checkpoint.folder, settings, template)
        if not settings.engine_url:
            sample = text.vocabulary.encode(_SAMPLE, add_special_tokens=True)
            return load_engine(checkpoint, options, sample, report), text
    from worker.engine.external.engine import ExternalEngine
    from worker.engine.external.remote import connect

    server = connect(settings.engine_url, settings.engine_api_key, {source, settings.name or source}, report)
    info = server.describe(text.vocabulary.size, settings.max_model_len)
    return ExternalEngine(info, server, settings.hang_timeout), replace(text, images=None)


def _load_gguf(
    shards: list[Path], settings: WorkerSettings, options: EngineOptions, template: str | None, report: Report
) -> tuple[Engine, TextProfile]:
    from worker.engine.external.engine import ExternalEngine
    from worker.engine.external.llama_cpp import LlamaCpp
    from worker.engine.external.pieces import Pieces
    from worker.text.gguf import load_gguf_profile

    server = LlamaCpp(_find_llama_server(), shards, options, report)
    text = load_gguf_profile(shards[0], server.tokenize, server.end_tokens(), template)
    server.pieces = Pieces(map(text.vocabulary.piece, range(server.info.vocab_size)))
    return ExternalEngine(server.info, server, settings.hang_timeout), text


def _check_external(path: Path, settings: WorkerSettings) -> None:
    if path.is_file() and settings.engine_url:
        raise FatalError("With --engine-url, give the model's hub id or folder, for its tokeniser; not a GGUF file.")
    for name in _OURS_ONLY:
        if getattr(settings, name) not in (None, [], "auto", "generate"):
            what = "--engine-url" if settings.engine_url else "a GGUF file"
            raise FatalError(f"--{name.replace('_', '-')} does not apply to {what}, which another program runs.")


def _read_template(settings: WorkerSettings) -> str | None:
    from worker.text.templates import read_template

    return settings.chat_template and read_template(settings.chat_template)


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Imports make a million objects that stay for good, and the collector would go through them again and again."""
    num_modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > num_modules:
            gc.freeze()
        gc.enable()


def _quieten() -> None:
    # The tokeniser's own threads would only compete with the engine's.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")


def _import_transformers(*, is_verbose: bool) -> None:
    from transformers.utils import logging

    logging.disable_progress_bar()
    if not is_verbose:
        logging.set_verbosity_error()


def _engine_options(settings: WorkerSettings, adapters: dict[str, Path]) -> EngineOptions:
    values = settings.model_dump(include={field.name for field in fields(EngineOptions)})
    values["threads"] = settings.threads or available_cores()
    values["num_gpus"] = settings.num_gpus or len(settings.gpus) or 1
    return EngineOptions(**values, adapters=adapters, cache_dir=cache_dir())
