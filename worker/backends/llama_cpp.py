"""A GGUF file, on llama.cpp's server."""

import logging
from dataclasses import replace
from pathlib import Path

from shared.errors import FatalError
from worker.backends.source import Source
from worker.engine.external.llama_build import find_build
from worker.engine.protocol import Engine
from worker.loading.checkpoint import gguf_shards
from worker.loading.projector import named_projector, projector_for
from worker.text.profile import TextProfile

logger = logging.getLogger(__name__)

ENGINES = ("llama.cpp",)


def matches(source: Source) -> bool:
    return source.path.is_file() or source.settings.engine in ENGINES


def load(source: Source) -> tuple[Engine, TextProfile]:
    if not source.path.is_file():
        raise FatalError(f"--engine llama.cpp runs only GGUF files, and {source.given} is a transformers checkpoint.")
    source.refuse_our_settings("a GGUF file", engines=ENGINES)
    settings, projector = source.settings, projector_for(source.path, source.settings)
    with source.importing():
        from worker.engine.external.engine import ExternalEngine
        from worker.engine.external.llama_cpp import LlamaCpp, Pieces, ProjectorError
        from worker.text.gguf import load_gguf_profile
        from worker.text.served_images import ServedImages

    build, shards = find_build(source.report), gguf_shards(source.path)
    try:
        server = LlamaCpp(build, shards, projector, source.options, source.report)
    except ProjectorError as error:
        if named_projector(settings):
            raise
        # It was chosen by its name alone, and a wrong guess must not keep the model from starting.
        logger.warning("%s The model is served for text only.", error)
        server = LlamaCpp(build, shards, None, source.options, source.report)
    text = load_gguf_profile(source.path, server.tokenize, server.end_tokens(), source.chat_template)
    server.pieces = Pieces(map(text.vocabulary.piece, range(server.info.vocab_size)))
    if server.has_vision:
        limits = {"max_pixels": settings.max_image_pixels, "max_tiles": settings.max_image_tiles}
        text = replace(text, images=ServedImages(text.vocabulary, server.measure, **limits))
    return ExternalEngine(server.info, server, settings.hang_timeout), text


def find_llama_server() -> Path:
    """Fetches all that it needs in order to run."""
    return find_build(lambda _: None).program
