"""The APIs that clients speak. Each turns its requests into a job, and chunks into its replies, and does no more."""

from importlib import import_module

from api.dialects.base import Dialect

# Each module here has a tuple called DIALECTS.
_MODULES = [
    "openai.chat",
    "openai.completions",
    "openai.responses",
    "openai.embeddings",
    "anthropic.messages",
    "rerank",
    "tokens",
    "fastchat.worker",
]

DIALECTS: dict[str, Dialect] = {
    dialect.name: dialect for module in _MODULES for dialect in import_module(f"{__name__}.{module}").DIALECTS
}


def dialect_at(path: str) -> Dialect:
    """Any other route words its errors as chat does."""
    return next((dialect for dialect in DIALECTS.values() if dialect.path == path), DIALECTS["chat"])
