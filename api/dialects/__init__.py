"""The APIs that clients speak. Each turns its requests into a job, and chunks into its replies, and does no more."""

from api.dialects import chat, completions, embeddings, rerank

DIALECTS = {module.DIALECT.name: module.DIALECT for module in (chat, completions, embeddings, rerank)}
