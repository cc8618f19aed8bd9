"""How long a context, and how many KV pages, a worker can afford."""

import logging
from collections import Counter
from contextlib import suppress
from itertools import count, islice
from typing import Any

import torch

from shared.errors import FatalError, NoRoomError
from worker.engine.batching.batch import Batch, CacheSize, PagedModel, StepSize
from worker.engine.batching.scheduler import MAX_SCORED_TOKENS
from worker.engine.batching.sequence import Sequence, Span
from worker.engine.options import EngineOptions
from worker.engine.protocol import Request
from worker.loading.placement import free_memory

logger = logging.getLogger(__name__)

_SHORTEST_USEFUL_CONTEXT = 256
_USUAL_CONTEXT = 2048
_LEAST_HEADROOM = 512 * 2**20


def context_limit(config: Any, max_model_len: int | None) -> int:
    limit: int | None = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this, RoPE's frequencies follow the batch's longest sequence, so one request would change another.
        limit = rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
    elif rope.get("rope_type") in ("yarn", "linear") and limit and max_model_len:
        # Publishers have users add this scaling to the config, and leave max_position_embeddings as it was.
        limit = max(limit, int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", limit)))
    if limit and max_model_len and max_model_len > limit:
        raise FatalError(f"--max-model-len is {max_model_len}, but Baton can run this model to {limit} tokens.")
    if length := max_model_len or limit:
        return length
    logger.warning("The model's config gives no context length, so it is %d; see --max-model-len.", _USUAL_CONTEXT)
    return _USUAL_CONTEXT


def step_budget(options: EngineOptions, device: torch.device) -> int:
    # A CPU is at full speed well before 256 tokens; more would only hold up the streams that share the step.
    return options.max_step_tokens or (4096 if device.type == "cuda" else 256)


def size_pool(
    model: PagedModel,
    graphs: list[StepSize],
    options: EngineOptions,
    dtype: torch.dtype,
    context_length: int,
    mapped_bytes: int = 0,
) -> tuple[int, int]:
    """The number of pages, and the context length, cut down if one sequence would not fit."""
    page_size, device, shares = model.page_size, model.shapes[0].device, Counter[torch.device]()
    for shape in model.shapes:
        shares[shape.device] += shape.values_per_token * dtype.itemsize
    token_bytes = shares.total()
    if options.kv_cache_tokens:
        num_pages = -(-options.kv_cache_tokens // page_size)
    elif device.type == "cuda":
        _run_largest_steps(model, graphs, options, context_length)
        num_pages = min(spare_gpu_memory(gpu, options) // (share * page_size) for gpu, share in shares.items())
    else:
        free = free_memory(device) - mapped_bytes  # The system counts mapped weights as free.
        affordable = int(free * options.cpu_memory_utilization) // (token_bytes * page_size)
        num_pages = min(affordable, options.max_batch * -(-context_length // page_size))
    capacity = max(num_pages, 0) * page_size
    if capacity < context_length:
        sizes = f"{capacity} tokens ({capacity * token_bytes / 2**20:.0f} MiB)"
        if options.max_model_len or (capacity < _SHORTEST_USEFUL_CONTEXT and not options.kv_cache_tokens):
            raise NoRoomError(f"The KV cache has room for {sizes}, less than one context of {context_length}.")
        logger.warning("The KV cache has room for %s, so that is the context, not %d.", sizes, context_length)
    return num_pages, min(capacity, context_length)


def _run_largest_steps(model: PagedModel, graphs: list[StepSize], options: EngineOptions, context_length: int) -> None:
    """Run a trial of the largest step. torch's allocator keeps that memory, so the KV cache will not take it."""
    budget = step_budget(options, torch.device("cuda"))
    lengths = [min(context_length, budget - start) for start in range(0, budget, context_length)]
    pages, spans = count(), []
    for length in lengths:
        sequence = Sequence(Request(None, [0] * length))
        sequence.pages.extend(islice(pages, -(-length // model.page_size)))
        spans.append(Span(sequence, 0, length))
    spans[0].wanted = range(lengths[0])[-(options.max_batch + MAX_SCORED_TOKENS) :]
    model.allocate(CacheSize(next(pages)))
    if graphs:
        with suppress(Exception):  # The loader reports it, when it records them all.
            model.record(graphs[:1], context_length)
    logits = model.forward(Batch.of(spans, model.page_size))
    # Room for the sampler: the rows to score, their log-probabilities, token counts, and the sort in torch's draw.
    rows = options.max_batch
    logits.new_empty(2 * (rows + MAX_SCORED_TOKENS) + (2 if model.is_asynchronous else 18) * rows, logits.shape[1])


def spare_memory(free: int, total: int, ours: int, utilization: float) -> int:
    """What the KV cache may take of a GPU: what is left of our share, and never the last of what is free. Libraries
    and graphs allocate past torch, and other programs on the GPU grow."""
    headroom = max(min(1 - utilization, 0.1) * total, _LEAST_HEADROOM)
    return int(min(total * utilization - ours, free - headroom))


def spare_gpu_memory(device: torch.device, options: EngineOptions) -> int:
    torch.cuda.synchronize(device)
    ours = torch.cuda.memory_reserved(device)
    return spare_memory(*torch.cuda.mem_get_info(device), ours, options.gpu_memory_utilization)
