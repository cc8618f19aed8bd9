"""A GGUF file, on llama.cpp's server."""

from pathlib import Path

from shared.system.programs import find_or_fetch
from worker.backends.source import Source
from worker.engine.protocol import Engine
from worker.loading.checkpoint import gguf_shards
from worker.text.profile import TextProfile

ENGINES = ()


def matches(source: Source) -> bool:
    return source.path.is_file()


def load(source: Source) -> tuple[Engine, TextProfile]:
    source.refuse_our_settings("a GGUF file")
    with source.importing():
        from worker.engine.external.engine import ExternalEngine
        from worker.engine.external.llama_cpp import LlamaCpp, Pieces
        from worker.text.gguf import load_gguf_profile

    server = LlamaCpp(find_llama_server(), gguf_shards(source.path), source.options, source.report)
    text = load_gguf_profile(source.path, server.tokenize, server.end_tokens(), source.chat_template)
    server.pieces = Pieces(map(text.vocabulary.piece, range(server.info.vocab_size)))
    return ExternalEngine(server.info, server, source.settings.hang_timeout), text


def find_llama_server() -> Path:
    return find_or_fetch("llama-server", package="llama.cpp")
