"""The routes that run no model."""
