"""GPTQ, AWQ, compressed-tensors and MXFP4 checkpoints, read into Baton's own format. No weight is rounded again."""

import logging
import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from shared.errors import FatalError
from worker.engine.files import Checkpoint, read_json, read_tensors
from worker.engine.options import EngineOptions
from worker.engine.protocol import UnsupportedError
from worker.loading.prequantized.layers import layers_in, read_layer
from worker.loading.prequantized.mxfp4 import has_mxfp4_experts, read_mxfp4
from worker.loading.prequantized.schemes import Scheme, read_scheme

logger = logging.getLogger(__name__)

# These keep their linear layers transposed, in transformers' Conv1D.
_TRANSPOSED = ("gpt2", "gpt-sw3", "openai-gpt")
# These name each expert's layers in a way that quantized/experts.py knows.
_MIXTURES = ("mixtral", "qwen2_moe", "qwen3_moe", "qwen3_vl_moe", "qwen3_5_moe", "qwen3_5_moe_text")
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)\.(\w+)")


def in_our_format(checkpoint: Checkpoint, options: EngineOptions) -> Checkpoint:
    """Any checkpoint that cannot be read that way is given back as it is, for transformers to load."""
    if checkpoint.tensors:
        return checkpoint
    config = read_json(checkpoint.folder / "config.json")
    try:
        scheme = read_scheme(checkpoint.folder, config)
        if not scheme and not has_mxfp4_experts(config, checkpoint):
            return checkpoint
        if options.num_gpus > 1 or (options.cpu_offloading and options.device != "cpu" and torch.cuda.is_available()):
            raise UnsupportedError("it is split across devices")
        if not scheme:
            return replace(checkpoint, tensors=partial(read_mxfp4, checkpoint), format="mxfp4")
        _check_layers(scheme, config.get("model_type"), read_tensors(checkpoint.shards))
    except UnsupportedError as reason:
        logger.warning("Baton's kernels cannot run this quantised checkpoint (%s), so transformers loads it.", reason)
        return checkpoint
    return replace(checkpoint, tensors=partial(_tensors, checkpoint, scheme), format=scheme.method)


def _check_layers(scheme: Scheme, model_type: object, tensors: dict[str, Any]) -> None:
    if not (layers := layers_in(tensors, scheme)):
        raise FatalError(f"The checkpoint's config says {scheme.method}, but none of its weights are in that format.")
    if model_type in _TRANSPOSED:
        raise UnsupportedError("its linear layers are transposed")
    if of_experts := [layer for layer in layers if ".experts." in layer]:
        if model_type not in _MIXTURES or not all(_EXPERT.fullmatch(f"{layer}.weight") for layer in of_experts):
            raise UnsupportedError("its experts are quantised")
        _check_experts(tensors)
    # AWQ gives some activations scales of their own, which the model's class knows nothing of.
    if any(name.endswith(".scales") and tensor.ndim == 1 for name, tensor in tensors.items()):
        raise UnsupportedError("its activations are scaled")


def _check_experts(tensors: dict[str, Any]) -> None:
    """A layer's experts become one matrix for each projection, which has one format and one order of inputs."""
    shapes: dict[tuple[str, str], dict[str, set[object]]] = defaultdict(lambda: defaultdict(set))
    for found in filter(None, map(_EXPERT.fullmatch, tensors)):
        (module, number, projection, part), tensor = found.groups(), tensors[found[0]]
        if part.endswith("g_idx") and tensor.ndim == 1 and (tensor.diff() < 0).any():
            raise UnsupportedError("each of its experts takes its inputs in an order of its own")
        shapes[module, projection][number].add((part, tensor.shape))
    if any(len(set(map(frozenset, experts.values()))) > 1 for experts in shapes.values()):
        raise UnsupportedError("the experts of one layer are quantised in different ways")


def _tensors(checkpoint: Checkpoint, scheme: Scheme) -> dict[str, Any]:
    """The tensors' names show which layers are quantised, so the config's lists of those left out are not needed."""
    tensors = read_tensors(checkpoint.shards)
    for layer in layers_in(tensors, scheme):
        tensors[f"{layer}.weight"] = read_layer(tensors, layer, scheme)
    return tensors
