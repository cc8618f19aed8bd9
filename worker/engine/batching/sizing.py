"""How long a context, and how large a cache, a worker can afford."""

import logging
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from itertools import count, islice
from typing import Any

import torch

from shared.errors import FatalError, NoRoomError
from worker.engine.batching.batch import Batch, CacheSize, PagedModel, StepSize
from worker.engine.batching.scheduler import MAX_SCORED_TOKENS
from worker.engine.batching.sequence import Sequence, Span
from worker.engine.batching.shape import longest_window
from worker.engine.batching.windows import most_window_pages
from worker.engine.options import EngineOptions
from worker.engine.protocol import Request
from worker.loading.placement import free_memory

logger = logging.getLogger(__name__)

_SHORTEST_USEFUL_CONTEXT = 256
_USUAL_CONTEXT = 2048
_LEAST_HEADROOM = 512 * 2**20
# A step runs on to the end of an image whose tokens see ahead. Gemma 4's largest has 1,120 tokens.
_LONGEST_IMAGE = 1280
# For each sequence of a full batch: its own state, and snapshots at the ends of its prompt and its reply.
_STATES_PER_SEQUENCE = 3
# For drafts, and for the snapshots of a worker with a small batch.
_SPARE_STATES = 24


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


def size_cache(
    model: PagedModel,
    graphs: list[StepSize],
    options: EngineOptions,
    dtype: torch.dtype,
    context_length: int,
    mapped_bytes: int = 0,
) -> tuple[CacheSize, int]:
    """The cache's size, and the context length, cut down if one sequence would not fit."""
    device = model.shapes[0].device
    if options.kv_cache_tokens and not model.state_bytes:
        memory = {}
    elif device.type == "cuda":
        _run_largest_steps(model, graphs, options, context_length)
        memory = {gpu: spare_gpu_memory(gpu, options) for gpu in {shape.device for shape in model.shapes}}
    else:
        free = free_memory(device) - mapped_bytes  # The system counts mapped weights as free.
        # Pages that the operator has counted out are not taken from the share.
        given = cache_bytes(model, CacheSize((options.kv_cache_tokens or 0) // model.page_size), dtype)
        memory = {device: min(int(free * options.cpu_memory_utilization) + given, free)}
    size = divide_memory(model, options, dtype, context_length, memory)
    capacity = size.pages * model.page_size
    if capacity < context_length:
        sizes = f"{capacity} tokens ({cache_bytes(model, size._replace(states=0), dtype) / 2**20:.0f} MiB)"
        if options.max_model_len or (capacity < _SHORTEST_USEFUL_CONTEXT and not options.kv_cache_tokens):
            least = context_length if options.max_model_len else min(context_length, _SHORTEST_USEFUL_CONTEXT)
            share = "--gpu-memory-utilization" if device.type == "cuda" else "--cpu-memory-utilization"
            flag = "--kv-cache-tokens" if options.kv_cache_tokens else share
            raise NoRoomError(f"The KV cache has room for {sizes}, less than one context of {least}; see {flag}.")
        logger.warning("The KV cache has room for %s, so that is the context, not %d.", sizes, context_length)
    if size.states:
        message = "Recurrent state may take %.0f MiB more, in %d slots; a smaller --max-batch takes fewer."
        logger.info(message, size.states * model.state_bytes / 2**20, size.states)
    if 0 < size.states < options.max_batch:
        logger.warning(
            "The cache has room for the recurrent state of %d sequences, so no more run at once.", size.states
        )
    return size, min(capacity, context_length)


def cache_bytes(model: PagedModel, size: CacheSize, dtype: torch.dtype, device: torch.device | None = None) -> int:
    """What a cache takes: in all, or on one device. A model with recurrent state is never split."""
    shapes = [shape for shape in model.shapes if device in (None, shape.device)]
    values = sum(size.pages_for(shape.window) * shape.values_per_token for shape in shapes)
    return values * model.page_size * dtype.itemsize + size.states * model.state_bytes


def divide_memory(
    model: PagedModel, options: EngineOptions, dtype: torch.dtype, context_length: int, memory: dict[torch.device, int]
) -> CacheSize:
    """Divide each device's bytes among states, window pages and pages, in that order."""

    def fits(size: CacheSize, share: float = 1) -> bool:
        return all(cache_bytes(model, size, dtype, device) <= share * free for device, free in memory.items())

    context_pages = -(-context_length // model.page_size)
    given_pages = -(-(options.kv_cache_tokens or 0) // model.page_size)
    most_pages = given_pages or options.max_batch * context_pages
    least_windows, most_windows = _window_pages(model, options, context_pages, most_pages)
    if not given_pages and model.shapes[0].device.type == "cuda" and not all(one.window for one in model.shapes):
        most_pages = 2**31 // model.page_size  # Nothing else would use the rest of a GPU's share.

    # A context that the operator asked for comes before all else. One that is only the model's limit may be cut.
    needed = CacheSize(given_pages or (context_pages if options.max_model_len else 0), least_windows)
    states = 0
    if model.state_bytes:
        most_states = _STATES_PER_SEQUENCE * options.max_batch + _SPARE_STATES
        states = _most(1, most_states, lambda n: fits(CacheSize(0, 0, n), 1 / 2) and fits(needed._replace(states=n)))
    if given_pages:
        return CacheSize(given_pages, most_windows, states)

    # Window pages serve many short sequences, and the others serve long ones, so neither kind may take it all.
    share = 1 if all(shape.window for shape in model.shapes) else 1 / 2
    windows = _most(
        least_windows,
        most_windows,
        lambda n: fits(CacheSize(0, n), share) and fits(CacheSize(max(needed.pages, n), n, states)),
    )
    pages = _most(0, most_pages, lambda n: fits(CacheSize(n, windows, states)))
    if pages <= windows:
        return CacheSize(_most(0, most_pages, lambda n: fits(CacheSize(n, 0, states))), 0, states)
    return CacheSize(pages, windows, states)


def _window_pages(model: PagedModel, options: EngineOptions, context_pages: int, pages: int) -> tuple[int, int]:
    """The fewest window pages on which one sequence runs, and the most that are of use beside `pages` of the others.
    Both are 0 if a sequence would hold as many of them as of the others."""
    window, step = longest_window(model.shapes), step_budget(options, model.shapes[0].device)
    if options.vision:
        step += _LONGEST_IMAGE
    least = most_window_pages(window, step, model.page_size)
    if not window or least >= min(context_pages, pages):
        return 0, 0
    # Beyond a full batch, they keep the ends of prompts and replies for the prefix cache.
    batch = least + (options.max_batch + 8) * most_window_pages(window, 1, model.page_size)
    return least, min(max(batch, pages // 8), pages)


def _most(least: int, most: int, fits: Callable[[int], bool]) -> int:
    """The largest number up to `most` that fits, or else `least`."""
    return least + bisect_left(range(least + 1, most + 1), True, key=lambda number: not fits(number))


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
    model.allocate(CacheSize(next(pages), states=1))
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
