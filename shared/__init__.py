"""The contract between gateways and workers: settings, key names, jobs, chunks and the Redis scripts."""
