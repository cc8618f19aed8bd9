"""A transformers checkpoint, on our batching, stock or pooling engine."""

from worker.backends.source import Source
from worker.engine.protocol import Engine
from worker.text.profile import TextProfile

ENGINES = ("batching", "stock")
SAMPLE = "The quick brown fox jumps over the lazy dog, and then it runs back to the quiet forest."


def matches(source: Source) -> bool:
    return source.path.is_dir()


def load(source: Source) -> tuple[Engine, TextProfile]:
    with source.importing():
        from worker.engine.build import load_engine
        from worker.loading.prequantized import in_our_format

    with source.open_checkpoint() as (checkpoint, text):
        sample = text.vocabulary.encode(SAMPLE, add_special_tokens=True)
        options = source.options
        return load_engine(in_our_format(checkpoint, options), options, sample, source.report), text
