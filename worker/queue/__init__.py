"""The worker's side of Redis: presence, claims and commits. Its I/O overlaps the engine's steps."""
