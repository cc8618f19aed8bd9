"""The pooling engine, for embeddings and reranking."""
