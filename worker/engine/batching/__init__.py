"""The batching engine: continuous batching over a paged KV cache."""
