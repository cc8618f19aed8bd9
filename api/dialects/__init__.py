"""The APIs that clients speak. Each turns its requests into a job, and chunks into its replies, and does no more."""

from api.dialects import anthropic, chat, completions, embeddings, fastchat, rerank, responses, tokens
from api.dialects.base import Dialect

_MODULES = (chat, completions, responses, anthropic, embeddings, rerank, tokens, fastchat)
DIALECTS = {dialect.name: dialect for module in _MODULES for dialect in module.DIALECTS}


def dialect_at(path: str) -> Dialect:
    """Any other route words its errors as chat does."""
    return next((dialect for dialect in DIALECTS.values() if dialect.path == path), chat.DIALECTS[0])
