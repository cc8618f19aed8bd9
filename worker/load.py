"""From a hub id or a folder to a model that is ready to run."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

from shared.settings import WorkerSettings, cache_dir
from worker.engine.hardware import available_cores
from worker.engine.options import EngineOptions
from worker.model import Model, Report

_SAMPLE = "The quick brown fox jumps over the lazy dog, and then it runs back to the quiet forest."


def load_model(source: str, settings: WorkerSettings, report: Report) -> Model:
    # The tokeniser's own threads would only compete with the engine's.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # These imports take seconds, in which the worker should already be visible as loading.
    from worker import checkpoint

    folder = checkpoint.locate(source, report)
    with ThreadPoolExecutor(1) as background:
        fingerprint = background.submit(checkpoint.fingerprint, folder, settings.quantize or "")
        report("importing torch")
        from transformers.utils import logging as transformers_logging

        from worker.engine.loader import load_engine
        from worker.text.loader import load_profile

        transformers_logging.disable_progress_bar()
        if settings.log_level != "debug":
            transformers_logging.set_verbosity_error()
        text = load_profile(folder)
        sample = text.vocabulary.encode(_SAMPLE, add_special_tokens=True)
        return Model(load_engine(folder, _engine_options(settings), sample, report), text, fingerprint.result())


def _engine_options(settings: WorkerSettings) -> EngineOptions:
    values = settings.model_dump(include={field.name for field in fields(EngineOptions)})
    values["threads"] = settings.threads or available_cores()
    return EngineOptions(**values, cache_dir=cache_dir())
