"""Builds an engine for a checkpoint, on the fastest path that gives transformers' own answers."""

import ctypes
import gc
import logging
import pathlib
from collections.abc import Callable
from contextlib import suppress

import torch

from shared.errors import FatalError, brief
from worker.engine.batching import BatchingEngine
from worker.engine.options import EngineOptions
from worker.engine.pages import PagePool
from worker.engine.paths import choose_device, choose_numerics, paths_for
from worker.engine.protocol import EngineInfo, UnsupportedError
from worker.engine.scheduler import Scheduler
from worker.engine.selfcheck import SelfCheck
from worker.engine.sizing import context_limit, size_pool, step_budget
from worker.engine.stock import install_attention
from worker.engine.weights import read_model

logger = logging.getLogger(__name__)


@torch.inference_mode()
def load_engine(
    folder: pathlib.Path, options: EngineOptions, sample: list[int], report: Callable[[str], None]
) -> BatchingEngine:
    """Call this on the thread that will run the engine. `sample` is a few ids of ordinary text, for the self-check."""
    torch.set_num_threads(options.threads or torch.get_num_threads())
    device = choose_device(options)
    report("preparing kernels")
    dtype, kernels = choose_numerics(options, device)
    report("reading weights")
    model = read_model(folder, device, dtype)
    config = model.config.get_text_config()
    context_length = context_limit(config, options.max_model_len)

    report("packing and checking weights")
    check = SelfCheck(model, sample, context_length)
    paths = paths_for(model, options, kernels, context_length)
    for path in paths:
        try:
            shapes = install_attention(model)
        except UnsupportedError as error:
            raise FatalError(f"Baton cannot run this {config.model_type} model, because {error}.") from None
        try:
            paged = path.build(model, shapes)
            check.verify(paged, is_quantized=bool(options.quantize))
            break
        except Exception as error:
            if path is paths[-1]:
                raise FatalError(f"Baton cannot run this {config.model_type} model: {brief(error)}.") from error
            logger.warning("Falling back from the %s path: %s.", path.name, brief(error))
        paged = model = None  # type: ignore[assignment]
        _release_memory()
        model = read_model(folder, device, dtype)
    del model, check
    _release_memory()

    token_bytes = sum(shape.values_per_token for shape in shapes) * dtype.itemsize
    num_pages, context_length = size_pool(paged, options, device, token_bytes, context_length)
    paged.allocate(num_pages)
    scheduler = Scheduler(
        PagePool(num_pages),
        page_size=paged.page_size,
        budget=step_budget(options, device),
        context_length=context_length,
        spare_rows=path.spare_rows if options.speculate else 0,
    )
    numerics = str(dtype).removeprefix("torch.") + (f"/{options.quantize}" if options.quantize else "")
    info = EngineInfo(path.name, str(device), numerics, context_length, config.vocab_size, num_pages)
    return BatchingEngine(info, paged, scheduler, path.draw)


def _release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    with suppress(AttributeError):  # Only glibc has this, and only glibc needs it.
        ctypes.CDLL(None).malloc_trim(0)
