"""A GGUF file, on our own engines. One that they cannot run, or not well, goes to llama.cpp."""

import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from shared.errors import FatalError, NoRoomError
from worker.backends import llama_cpp
from worker.backends.checkpoint import SAMPLE
from worker.backends.source import Source
from worker.engine.external.llama_build import find_program
from worker.engine.fallbacks import Fallbacks
from worker.engine.protocol import Engine, UnsupportedError
from worker.loading.checkpoint import gguf_shards
from worker.loading.imports import importing_transformers
from worker.loading.projector import projector_for, projector_of
from worker.text.profile import TextProfile

logger = logging.getLogger(__name__)

# It shares those of a checkpoint.
ENGINES = ()


def matches(source: Source) -> bool:
    settings = source.settings
    return source.path.is_file() and settings.engine not in llama_cpp.ENGINES and not settings.llama_arguments


def load(source: Source) -> tuple[Engine, TextProfile]:
    if source.settings.quantize:
        raise FatalError("--quantize does not apply to a GGUF file, whose weights are used as they are; leave it out.")
    try:
        return _load_ours(source)
    except UnsupportedError as error:
        reason = str(error)
    return _fall_back(source, reason)


def pull(file: Path) -> None:
    """Some settings send any file to llama.cpp, and the worker may then be offline."""
    is_needed = _needs_llama_cpp(file)
    try:
        llama_cpp.find_llama_server()
    except FatalError as error:
        if is_needed:
            raise
        logger.warning("%s With the usual settings, this file does not need it.", error)


def _needs_llama_cpp(file: Path) -> bool:
    """Whether a worker with the usual settings would want it here."""
    with importing_transformers():
        from worker.gguf.checkpoint import GgufModel, generates
        from worker.gguf.header import read_header

    try:
        header = read_header(gguf_shards(file))
        with _falling_back_only_if(generates(header), file):
            GgufModel(header)
    except UnsupportedError:
        return True
    return generates(header) and projector_of(file) is not None


def _load_ours(source: Source) -> tuple[Engine, TextProfile]:
    with source.importing():
        from transformers import TokenizersBackend

        from worker.engine.build import load_engine
        from worker.gguf.checkpoint import GgufModel, generates
        from worker.gguf.header import read_header
        from worker.text.checkpoint import load_profile

    settings, options = source.settings, source.options
    header = read_header(gguf_shards(source.path))
    with _falling_back_only_if(generates(header), source.path), tempfile.TemporaryDirectory() as scratch:
        model = GgufModel(header, settings.max_model_len)
        if generates(header):
            _check_suits_us(source, model.format)
        checkpoint = model.checkpoint(options.cache_dir, Path(scratch))
        # AutoTokenizer would put the usual tokeniser of some architectures in place of the file's.
        text = load_profile(checkpoint.folder, settings, source.chat_template, TokenizersBackend)
        # Converters take BOS out of some templates, since llama.cpp adds it.
        text = replace(text, vocabulary=model.vocabulary(text.vocabulary), frames_chat=True)
        sample = text.vocabulary.encode(SAMPLE, add_special_tokens=True)
        try:
            return load_engine(checkpoint, options, sample, source.report), text
        except NoRoomError as error:
            if _flag_for_ours(source) or not generates(header):
                raise
            # llama.cpp can keep some layers in main memory, and gives a sequence its context whatever the cache.
            raise UnsupportedError(_as_clause(error)) from None


@contextmanager
def _falling_back_only_if(can_fall_back: bool, file: Path) -> Iterator[None]:
    """We run llama.cpp only to generate text."""
    try:
        yield
    except UnsupportedError as error:
        if can_fall_back:
            raise
        raise FatalError(f"Baton cannot embed or rerank with {file}: {error}; serve the original checkpoint.") from None


def _as_clause(error: FatalError) -> str:
    return str(error).rstrip(".").replace("The ", "the ", 1)


def _check_suits_us(source: Source, saved_format: str) -> None:
    """Raises UnsupportedError if these settings, or this machine, call for llama.cpp."""
    from worker.engine.quantized.weight import TorchProducts
    from worker.loading.placement import place

    options = source.options
    if projector := projector_for(source.path, source.settings):
        raise UnsupportedError(f"it has a projector for images, {projector.name}, which --no-vision leaves out")
    if options.num_gpus > 1 or options.cpu_offloading:
        raise UnsupportedError("it is to be split among several devices")
    if _flag_for_ours(source):
        return
    source.report("preparing kernels")
    try:
        placement = place(None, options, Fallbacks("auto"), wants_kernels=True, saved_format=saved_format)
    except FatalError as error:  # Such as a GPU that this build of torch cannot use.
        raise UnsupportedError(_as_clause(error)) from None
    if isinstance(placement.products, TorchProducts):
        raise UnsupportedError(f"there are no compiled kernels for its weights on {placement.device}")
    if placement.device.type == "cpu" and options.device != "cpu" and _llama_cpp_has_a_gpu(source):
        raise UnsupportedError("llama-server can use a GPU here, and torch cannot")


def _llama_cpp_has_a_gpu(source: Source) -> bool:
    from worker.engine.external.llama_memory import find_gpus
    from worker.loading.placement import NVIDIA_DRIVER

    program: str | Path | None = shutil.which("llama-server")
    if not program and NVIDIA_DRIVER.exists():  # The build that Baton fetches is then one for CUDA.
        with suppress(FatalError):
            program = find_program(source.report)
    return bool(program and find_gpus(Path(program), source.options))


def _flag_for_ours(source: Source) -> str | None:
    """A flag that was given, and that only our engines can follow."""
    settings = source.settings
    given = {
        f"--engine {settings.engine}": settings.engine != "auto",
        f"--path {settings.path}": settings.path != "auto",
        f"--task {settings.task}": settings.task not in ("auto", "generate"),
        "--lora": bool(settings.lora),
    }
    return next((flag for flag, is_given in given.items() if is_given), None)


def _fall_back(source: Source, reason: str) -> tuple[Engine, TextProfile]:
    from worker.loading.placement import release_memory

    if flag := _flag_for_ours(source):
        raise FatalError(f"{flag} needs Baton's own engines, which cannot run {source.path.name}: {reason}.")
    release_memory()
    fallbacks = Fallbacks("auto")
    fallbacks.add("Baton's own engines to llama.cpp", reason)
    engine, text = llama_cpp.load(source)
    engine.info = replace(engine.info, fallback=f"{fallbacks} {engine.info.fallback}".strip())
    return engine, text
