"""Builds the batching engine, on the fastest path that gives transformers' own answers."""

import logging

from shared.errors import brief
from worker.engine.batching import BatchingEngine
from worker.engine.bridge import check_class, install_attention
from worker.engine.lora import Adapters
from worker.engine.options import EngineOptions
from worker.engine.pages import PagePool
from worker.engine.paths import Path, paths_for
from worker.engine.placement import Placement, release_memory
from worker.engine.protocol import EngineInfo, UnsupportedError
from worker.engine.scheduler import Scheduler
from worker.engine.selfcheck import SelfCheck
from worker.engine.sizing import size_pool, step_budget
from worker.engine.vision import VisionTower, check_separable, take_language_model
from worker.engine.weights import Weights, is_multimodal

logger = logging.getLogger(__name__)


class _PathError(Exception):
    pass


def load_batching(
    weights: Weights, placement: Placement, options: EngineOptions, context_length: int, sample: list[int]
) -> BatchingEngine:
    """Raises UnsupportedError for a model that it cannot run rightly."""
    config = weights.outline.config
    if is_multimodal(config):
        check_separable(config, needs_images=options.vision)
    check_class(weights.outline)
    paths = paths_for(config.get_text_config(), options, placement, context_length)
    for path in paths:
        try:
            return _build(path, weights, placement, options, context_length, sample)
        except _PathError as error:
            cause = str(error)
        if path is not paths[-1]:
            logger.warning("Falling back from the %s path: %s.", path.name, cause)
        release_memory()
    raise UnsupportedError(cause)


def _build(
    path: Path, weights: Weights, placement: Placement, options: EngineOptions, context_length: int, sample: list[int]
) -> BatchingEngine:
    model, vision = weights.read(placement), None
    adapters = Adapters(model, options.adapters)
    if is_multimodal(model.config):
        model, rest = take_language_model(model), model
        vision = VisionTower(rest) if options.vision else None
        del rest
    weights.report("packing and checking weights")
    vocab_size, check = model.config.vocab_size, SelfCheck(model, sample, context_length)
    shapes = install_attention(model)
    try:
        paged = path.build(model, shapes)
        check.verify(paged, is_quantized=bool(placement.quantization))
    except Exception as error:
        raise _PathError(brief(error)) from None
    del model, check
    release_memory()

    num_pages, context_length = size_pool(paged, options, shapes, placement.dtype, context_length)
    paged.allocate(num_pages)
    scheduler = Scheduler(
        PagePool(num_pages),
        page_size=paged.page_size,
        budget=step_budget(options, placement.device),
        context_length=context_length,
        spare_rows=path.spare_rows if options.speculate else 0,
        tile_budget=16 if placement.device.type == "cuda" else 1,
    )
    info = EngineInfo("batching", path.name, *placement.labels, context_length, vocab_size, num_pages)
    return BatchingEngine(info, paged, scheduler, path.draw, adapters, vision)
