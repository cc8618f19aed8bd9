"""Checkpoints in their publishers' original layouts, presented as transformers' own. Weights are never copied."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Protocol

from worker.engine.files import Checkpoint, read_json
from worker.layouts.common import Original

_MODULES = ["glm4", "internvl", "llava", "mobillama"]


class Layout(Protocol):
    """A module here."""

    def matches(self, original: Original) -> bool: ...

    def translate(self, original: Original, target: Path) -> Checkpoint: ...


_LAYOUTS: list[Layout] = [import_module(f"{__name__}.{module}") for module in _MODULES]


def as_native(folder: Path, scratch: Path, locate: Callable[[str], Path]) -> Checkpoint:
    """A translation's config and tokeniser go in `scratch`. `locate` finds any other repository that it needs."""
    original = Original(folder, read_json(folder / "config.json"), locate)
    layout = next((layout for layout in _LAYOUTS if layout.matches(original)), None)
    return layout.translate(original, scratch) if layout else Checkpoint.of(folder)
