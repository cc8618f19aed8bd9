"""A model that the user's own vLLM or SGLang server runs. Only its tokeniser and template are read here."""

from dataclasses import replace

from shared.errors import FatalError
from worker.backends.source import Source
from worker.engine.protocol import Engine
from worker.text.profile import TextProfile

ENGINES = ()


def matches(source: Source) -> bool:
    return source.settings.engine_url is not None


def load(source: Source) -> tuple[Engine, TextProfile]:
    from worker.engine.external.engine import ExternalEngine
    from worker.engine.external.remote import connect

    if source.path.is_file():
        raise FatalError("With --engine-url, give the model's hub id or folder, for its tokeniser; not a GGUF file.")
    source.refuse_our_settings("--engine-url")
    settings, names = source.settings, {source.given, source.settings.name or source.given}
    assert settings.engine_url
    with source.open_checkpoint() as (_, text):
        server = connect(settings.engine_url, settings.engine_api_key, names, source.report)
    info = server.describe(text.vocabulary.size, settings.max_model_len)
    return ExternalEngine(info, server, settings.hang_timeout, server.check_seconds), replace(text, images=None)
