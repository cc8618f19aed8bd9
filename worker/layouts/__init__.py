"""Checkpoints in their publishers' original layouts, presented as transformers' own. Weights are never copied."""

from collections.abc import Callable
from pathlib import Path

from worker.engine.files import Checkpoint, read_json
from worker.layouts import glm4, internvl, llava, mobillama
from worker.layouts.common import Original

# Each has `matches(original)` and `translate(original, target)`.
FAMILIES = (glm4, internvl, llava, mobillama)


def as_native(folder: Path, scratch: Path, locate: Callable[[str], Path]) -> Checkpoint:
    """A translation's config and tokeniser go in `scratch`. `locate` finds any other repository that it needs."""
    original = Original(folder, read_json(folder / "config.json"), locate)
    family = next((family for family in FAMILIES if family.matches(original)), None)
    return family.translate(original, scratch) if family else Checkpoint.of(folder)
