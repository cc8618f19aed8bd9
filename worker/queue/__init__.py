"""The worker's side of Redis: heartbeats, claims and commits. Its I/O overlaps the engine's steps."""
