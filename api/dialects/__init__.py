"""The APIs that clients speak. Each turns its requests into a job, and chunks into its replies, and does no more."""

from api.dialects import anthropic, chat, completions, embeddings, fastchat, rerank, responses, tokens

_MODULES = (chat, completions, responses, anthropic, embeddings, rerank, tokens, fastchat)
DIALECTS = {dialect.name: dialect for module in _MODULES for dialect in module.DIALECTS}
