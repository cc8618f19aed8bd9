"""Submits jobs, and follows them to their end."""
