"""Backups: their file, and the copying between that and Redis."""
