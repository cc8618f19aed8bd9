"""OpenAI's Files and Batch API. Gateways store files and batches in Redis, and `baton batch-worker` runs them."""
