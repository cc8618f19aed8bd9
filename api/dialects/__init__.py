"""The APIs that clients speak. Each turns its requests into jobs, and chunks into its replies."""

from functools import cache
from importlib import import_module
from types import ModuleType

from api.dialects.base import Dialect

# Each module here has a tuple called DIALECTS, a function `routes(gateway)` for routes that run no job, or both.
_MODULES = [
    "openai.chat",
    "openai.completions",
    "openai.responses",
    "openai.kept_responses",
    "openai.embeddings",
    "anthropic.messages",
    "media.transcription",
    "media.speech",
    "media.images",
    "infill",
    "rerank",
    "tokens",
    "ollama.chat",
    "ollama.generate",
    "ollama.embed",
    "ollama.models",
    "fastchat.worker",
    "fastchat.controller",
]


def modules() -> list[ModuleType]:
    return [import_module(f"{__name__}.{module}") for module in _MODULES]


@cache
def dialects() -> dict[str, Dialect]:
    return {dialect.name: dialect for module in modules() for dialect in getattr(module, "DIALECTS", ())}


def dialect_at(path: str) -> Dialect:
    """Any other route words its errors as a chat does: Ollama's under /api, and otherwise OpenAI's."""
    is_ollamas = path.startswith("/api/") and not path.startswith("/api/v1/")
    usual = dialects()["ollama_chat" if is_ollamas else "chat"]
    return next((dialect for dialect in dialects().values() if dialect.path == path), usual)
