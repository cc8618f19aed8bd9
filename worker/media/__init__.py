"""The models that hear, speak and draw. Each kind is a package here, which imports nothing heavy until it loads."""

from importlib import import_module
from pathlib import Path
from typing import Protocol

from shared.models.spec import Defaults
from worker.backends.source import Source
from worker.engine.protocol import Engine

_PACKAGES = ["transcription", "speech", "images"]


class MediaBackend(Protocol):
    def matches(self, path: Path) -> bool:
        """For a model's folder or file."""

    def load(self, source: Source, defaults: Defaults) -> tuple[Engine, dict[str, str]]:
        """With what it adds to the model's card."""


def backend_for(path: Path) -> MediaBackend | None:
    backends: list[MediaBackend] = [import_module(f"{__name__}.{package}") for package in _PACKAGES]
    return next((backend for backend in backends if backend.matches(path)), None)
