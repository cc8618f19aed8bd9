"""Builds the batching engine, on the fastest path that gives transformers' own answers."""

import copy
import logging
from dataclasses import replace
from itertools import chain
from typing import Any

from shared.errors import FatalError, brief
from worker.engine.batching.batch import CacheSize, PagedModel, StepSize
from worker.engine.batching.cache import Cache
from worker.engine.batching.engine import BatchingEngine
from worker.engine.batching.pacing import Pacer
from worker.engine.batching.paths import Path, paths_for
from worker.engine.batching.scheduler import Scheduler
from worker.engine.batching.selfcheck import SelfCheck, verify_sampling
from worker.engine.batching.shape import longest_window
from worker.engine.batching.sizing import size_cache, step_budget
from worker.engine.bridge.lora import Adapters
from worker.engine.bridge.model import install_attention
from worker.engine.bridge.vision import VisionTower, check_separable, take_language_model
from worker.engine.fallbacks import Fallbacks
from worker.engine.options import EngineOptions
from worker.engine.protocol import EngineInfo, UnsupportedError
from worker.engine.sampling.sampler import Sampler, SamplingKernels
from worker.loading.config import is_multimodal
from worker.loading.placement import Placement, free_memory, release_memory
from worker.loading.weights import Weights

logger = logging.getLogger(__name__)


def load_batching(
    weights: Weights,
    placement: Placement,
    options: EngineOptions,
    context_length: int,
    sample: list[int],
    fallbacks: Fallbacks,
) -> BatchingEngine:
    """Raises UnsupportedError for a model that it cannot run correctly."""
    config = weights.meta_model.config
    if is_multimodal(config):
        check_separable(config, needs_images=options.vision)
    paths = paths_for(weights.meta_model, options, placement)
    loaded = _Loaded(weights, placement, options, context_length, sample)
    if not paths[0].runs_spec:
        _try_attention(loaded.model)
    path, paged, kernels = _first_that_works(paths, loaded, fallbacks)
    loaded.model = None
    release_memory()

    budget, max_spans = step_budget(options, placement.device), max(options.max_batch, path.spare_rows)
    graphs = paged.graph_sizes(budget, max_spans) if options.compile else []
    options = replace(options, vision=loaded.vision is not None)
    size, context_length = size_cache(paged, graphs, options, placement.dtype, context_length, weights.mapped_bytes)
    if graphs:
        weights.report("recording and checking CUDA graphs")
        _record(paged, graphs, size, context_length, loaded.check, fallbacks)
    else:
        paged.allocate(size)
    scheduler = Scheduler(
        Cache(size, paged.page_size, longest_window(paged.shapes)),
        budget=budget,
        context_length=context_length,
        spare_rows=path.spare_rows if options.speculate else 0,
        tile_budget=16 if placement.device.type == "cuda" else 1,
        pacer=_pacer(paged, placement, options, loaded),
    )
    vocab_size = config.get_text_config().vocab_size
    info = EngineInfo("batching", path.name, *placement.labels, context_length, vocab_size, size.pages)
    return BatchingEngine(info, paged, scheduler, Sampler(kernels), loaded.vision)


def _pacer(paged: PagedModel, placement: Placement, options: EngineOptions, loaded: "_Loaded") -> Pacer | None:
    # On a GPU, `forward` returns before the work is done, so the host's clock does not show what a step costs.
    if options.max_step_tokens or paged.is_asynchronous or placement.device.type != "cpu":
        return None
    return Pacer(
        step_budget(options, placement.device),
        row_tile=placement.kernels.max_rows if placement.kernels else 1,
        is_mixture=loaded.check.is_mixture,
        prepare_tile=loaded.vision.prepare if loaded.vision else None,
    )


class _Loaded:
    """A checkpoint in memory, on which the paths are tried one after another."""

    def __init__(
        self, weights: Weights, placement: Placement, options: EngineOptions, context_length: int, sample: list[int]
    ) -> None:
        self._weights, self._placement, self._options = weights, placement, options
        self.vision: VisionTower | None = None
        self.model: Any = self._read()
        weights.report("packing and checking weights")
        is_quantized = bool(placement.quantization)
        self.check = SelfCheck(
            self.model, self._adapters, sample, context_length, is_quantized=is_quantized, vision=self.vision
        )

    def build(self, path: Path, *, is_last: bool) -> tuple[PagedModel, SamplingKernels]:
        path.check_machine()
        if self.model is None:
            self.model = self._read()
        model, vocab_size = self.model, self.model.config.vocab_size
        if path.consumes:
            # This path destroys the model as it packs it. If memory allows, keep a copy for the next path to try.
            has_room = free_memory(self._placement.device) > 1.25 * model.get_memory_footprint()
            self.model = _sharing_weights(model, self._adapters) if has_room and not is_last else None
        paged, kernels = path.build(model, self._adapters)
        paged.allocate(self.check.cache_size())
        self.check.verify(paged)
        verify_sampling(kernels, vocab_size, paged.shapes[0].device)
        return paged, kernels

    def _read(self) -> Any:
        model, self.vision = self._weights.read(self._placement), None
        self._adapters = Adapters(model, self._options.adapters)
        if is_multimodal(model.config):
            model, rest = take_language_model(model), model
            self.vision = VisionTower(rest, self._adapters) if self._options.vision else None
        return model


def _try_attention(model: Any) -> None:
    """What fails here would fail on each path in turn, after the weights had been read again for it."""
    try:
        install_attention(model)
    except Exception as error:
        logger.debug("The model does not take our attention.", exc_info=True)
        raise UnsupportedError(brief(error)) from None


def _first_that_works(
    paths: list[Path], loaded: _Loaded, fallbacks: Fallbacks
) -> tuple[Path, PagedModel, SamplingKernels]:
    for path in paths:
        try:
            return path, *loaded.build(path, is_last=path is paths[-1])
        except FatalError:
            raise
        except Exception as error:
            logger.debug("The %s path failed.", path.name, exc_info=True)
            cause = brief(error)
        if path is not paths[-1]:
            fallbacks.add(f"the {path.name} path", cause)
        release_memory()
    raise UnsupportedError(cause)


def _record(
    paged: PagedModel,
    graphs: list[StepSize],
    size: CacheSize,
    context_length: int,
    check: SelfCheck,
    fallbacks: Fallbacks,
) -> None:
    """Record the CUDA graphs and check them. They hold the KV cache's addresses, so that is allocated first."""
    least = check.cache_size(graphs[0].tokens)
    if size.window_pages:  # The check uses one page table for all layers.
        least = least._replace(window_pages=least.pages)
    paged.allocate(CacheSize(*map(max, size, least)))
    try:
        paged.record(graphs, max(context_length, check.length))
        check.verify_graphs(paged, graphs)
    except Exception as error:
        logger.debug("The CUDA graphs failed.", exc_info=True)
        paged.forget_graphs()
        fallbacks.add("CUDA graphs", brief(error))


def _sharing_weights(model: Any, adapters: Adapters) -> Any:
    """A copy of the model's modules around the same tensors."""
    shared = chain(model.parameters(), model.buffers(), [adapters])
    return copy.deepcopy(model, {id(one): one for one in shared})
