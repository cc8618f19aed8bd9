"""What a back end is given."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path

from shared.errors import FatalError
from shared.settings import WorkerSettings, cache_dir
from worker.engine.files import Checkpoint
from worker.engine.options import EngineOptions
from worker.engine.protocol import Report
from worker.loading.checkpoint import locate
from worker.loading.hardware import available_cores
from worker.loading.imports import importing_transformers
from worker.text.profile import TextProfile

# Settings that only our own engines can follow.
_OURS_ONLY = ("lora", "quantize", "max_gpu_memory", "engine", "path", "task")


@dataclass(frozen=True)
class Source:
    # As the user named it.
    given: str
    # A checkpoint's folder, or a GGUF file.
    path: Path
    settings: WorkerSettings
    adapters: dict[str, Path]
    # In place of the model's own.
    chat_template: str | None
    report: Report

    @property
    def options(self) -> EngineOptions:
        values = self.settings.model_dump(include={field.name for field in fields(EngineOptions)})
        values["threads"] = self.settings.threads or available_cores()
        values["num_gpus"] = self.settings.num_gpus or len(self.settings.gpus) or 1
        return EngineOptions(**values, adapters=self.adapters, cache_dir=cache_dir())

    @contextmanager
    def importing(self) -> Iterator[None]:
        self.report("importing torch")
        with importing_transformers(is_verbose=self.settings.log_level == "debug"):
            yield

    @contextmanager
    def open_checkpoint(self) -> Iterator[tuple[Checkpoint, TextProfile]]:
        """The folder in transformers' own layout, and its tokeniser and template."""
        with self.importing():
            from worker.layouts import as_native
            from worker.text.checkpoint import load_profile

        with tempfile.TemporaryDirectory() as scratch:
            checkpoint = as_native(self.path, Path(scratch), partial(locate, report=self.report))
            yield checkpoint, load_profile(checkpoint.folder, self.settings, self.chat_template)

    def refuse_our_settings(self, what: str, engines: tuple[str, ...] = ()) -> None:
        """For a model that another program runs. `engines` are that program's names for --engine."""
        for name in _OURS_ONLY:
            if getattr(self.settings, name) not in (None, [], "auto", "generate", *engines):
                raise FatalError(f"--{name.replace('_', '-')} does not apply to {what}, which another program runs.")
