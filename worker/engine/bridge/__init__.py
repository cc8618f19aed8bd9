"""Runs transformers' own model classes inside our engines."""
