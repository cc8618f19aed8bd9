"""Draws and edits pictures with diffusers' pipelines."""

from pathlib import Path

from shared.models.spec import Defaults
from worker.backends.source import Source
from worker.engine.protocol import Engine
from worker.loading.checkpoint import is_pipeline
from worker.media.extras import require


def matches(path: Path) -> bool:
    return is_pipeline(path)


def load(source: Source, defaults: Defaults) -> tuple[Engine, dict[str, str]]:
    require("images", ["diffusers"])
    with source.importing():
        from worker.media.images.loading import load_engine
    engine = load_engine(source, defaults)
    # With these a gateway refuses a size at once, however long the queue is.
    limits = {"size_multiple": engine.planner.multiple, "max_output_pixels": source.settings.max_output_pixels}
    return engine, {name: str(value) for name, value in limits.items()}
