"""The ways to run a model. Each makes an engine and a text profile from a model's files."""

from importlib import import_module
from typing import Protocol

from worker.backends.source import Source
from worker.engine.protocol import Engine
from worker.text.profile import TextProfile

# The first that matches is taken.
_MODULES = ["remote", "gguf", "llama_cpp", "checkpoint"]


class Backend(Protocol):
    """A module here."""

    # Its names for --engine.
    ENGINES: tuple[str, ...]

    def matches(self, source: Source) -> bool: ...

    def load(self, source: Source) -> tuple[Engine, TextProfile]:
        """Only this imports torch and transformers, so that a mistake is refused without waiting for them."""


BACKENDS: list[Backend] = [import_module(f"{__name__}.{module}") for module in _MODULES]
