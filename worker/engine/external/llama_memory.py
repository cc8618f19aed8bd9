"""Which GPUs llama-server gets, and how many slots fit in memory."""

import logging
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shared.errors import FatalError, NoRoomError
from worker.engine.options import EngineOptions
from worker.loading.placement import free_memory, size_of

logger = logging.getLogger(__name__)

# Spare tokens in each slot: llama.cpp stops short of the context's end, and holds back an incomplete character.
MARGIN = 8
# llama.cpp takes its whole KV cache at start, one context for each slot, so the defaults are modest.
_USUAL_CONTEXT = 8192
_USUAL_CACHE_TOKENS = 32768
# It refuses to start with more.
_MAX_SLOTS = 256
# It rounds each slot's context up to a multiple of this.
_CONTEXT_ALIGNMENT = 256
# On each GPU: 1 GiB that it keeps free, even by moving layers to the CPU, and as much again for its compute buffers.
_GPU_RESERVE = 2 << 30


@dataclass(frozen=True)
class Gpu:
    # llama.cpp's name for it, such as CUDA0.
    name: str
    total_bytes: int
    free_bytes: int


def find_gpus(program: Path, options: EngineOptions) -> list[Gpu]:
    if options.device == "cpu":
        return []
    listing = subprocess.run([program, "--list-devices"], capture_output=True, text=True, errors="replace", check=False)
    rows = re.findall(
        r"^ +([A-Za-z]+\d+): .*\((\d+) MiB, (\d+) MiB free", listing.stdout + listing.stderr, re.MULTILINE
    )
    found = [Gpu(name, int(total) << 20, int(free) << 20) for name, total, free in rows]
    first = int(options.device.partition(":")[2] or 0)
    if first + options.num_gpus > len(found) and (options.device != "auto" or options.num_gpus > 1):
        raise FatalError(f"{program} sees {len(found)} GPUs, too few for --device and --num-gpus.")
    if not found and torch.cuda.is_available():
        logger.warning("%s was built without GPU support, so the GPU stays unused. Put a CUDA build on PATH.", program)
    return found[first : first + options.num_gpus]


def size_cache(
    facts: dict[str, Any], file_bytes: int, options: EngineOptions, gpus: list[Gpu], spare_slots: int = 0
) -> tuple[int, int]:
    """The context of each slot, and the number of slots beside the spare ones."""
    own, asked = facts["context_length"], options.max_model_len
    if asked and asked > own:
        raise FatalError(f"--max-model-len is {asked}, but this model takes {own} tokens.")
    context = asked or min(own, _USUAL_CONTEXT)
    spare = _spare_on_gpus(gpus, file_bytes, options) if gpus else _spare_on_cpu(file_bytes, options)
    if options.kv_cache_tokens:
        slots = options.kv_cache_tokens // context
    elif not gpus:
        slots = min(_USUAL_CACHE_TOKENS, spare // _token_bytes(facts)) // context
    elif spare > 0:
        aligned = -(-(context + MARGIN) // _CONTEXT_ALIGNMENT) * _CONTEXT_ALIGNMENT
        slots = spare // (aligned * _token_bytes(facts))
    else:  # The weights alone do not fit, so llama.cpp leaves some layers in main memory, with their cache.
        slots = _USUAL_CACHE_TOKENS // context
    return context + MARGIN, min(max(slots - spare_slots, 1), options.max_batch, _MAX_SLOTS - spare_slots)


def _spare_on_gpus(gpus: list[Gpu], file_bytes: int, options: EngineOptions) -> int:
    usable = (min(gpu.free_bytes, int(gpu.total_bytes * options.gpu_memory_utilization)) for gpu in gpus)
    return sum(max(size - _GPU_RESERVE, 0) for size in usable) - file_bytes


def _spare_on_cpu(file_bytes: int, options: EngineOptions) -> int:
    if (free := free_memory(torch.device("cpu"))) < file_bytes:
        raise NoRoomError(f"The model's weights take {size_of(file_bytes)}, but cpu has room for {size_of(free)}.")
    return int((free - file_bytes) * options.cpu_memory_utilization)


def _token_bytes(facts: dict[str, Any]) -> int:
    def most(name: str, default: int) -> int:
        value = facts.get(f"attention.{name}", default)  # Some models give one for each layer.
        return int(max(value) if isinstance(value, list) else value) or default

    heads = most("head_count", 1)
    head_size = most("key_length", facts["embedding_length"] // heads)
    return int(facts["block_count"] * most("head_count_kv", heads) * head_size * 2 * 2)
