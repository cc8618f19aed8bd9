"""The ways to run a model on a device, fastest first. The last is always plain torch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from worker.engine import drawing
from worker.engine.attention import AttentionShape, SdpaAttention, SplitAttention
from worker.engine.batch import PagedModel
from worker.engine.bridge import BridgedModel
from worker.engine.native.attention import NativeAttention
from worker.engine.native.fused import FusedModel, can_fuse
from worker.engine.native.library import Kernels
from worker.engine.native.modules import pack_modules
from worker.engine.native.packing import Packer
from worker.engine.options import EngineOptions
from worker.engine.placement import Placement
from worker.engine.sampler import DrawFunction

Shapes = list[AttentionShape]


@dataclass(frozen=True)
class Path:
    name: str
    # May take the model apart: the next path gets a fresh one.
    build: Callable[[PreTrainedModel, Shapes], PagedModel]
    draw: DrawFunction = drawing.draw
    # The size of step that costs little more than one token, and so the room for speculation.
    spare_rows: int = 0


def paths_for(config: Any, options: EngineOptions, placement: Placement, context_length: int) -> list[Path]:
    # Only a model that is no more than its plain weights, on one device, can be taken apart or recorded.
    is_plain = not (options.adapters or placement.library_quantizes or placement.is_split)
    fast = []
    if placement.kernels:
        fast = _cpu_paths(placement.kernels, int8=placement.kernels_quantize, fuse=is_plain and can_fuse(config))
    elif placement.device.type == "cuda" and placement.dtype != torch.float32:
        fast = _cuda_paths(options, placement.dtype, context_length, record=is_plain and options.compile)

    def eager(model: PreTrainedModel, shapes: Shapes) -> PagedModel:
        return BridgedModel(model, SplitAttention(shapes, partial(SdpaAttention, dtype=placement.dtype)))

    return fast if placement.kernels_quantize else [*fast, Path("eager", eager)]


def _cpu_paths(kernels: Kernels, *, int8: bool, fuse: bool) -> list[Path]:
    def fused(model: PreTrainedModel, shapes: Shapes) -> PagedModel:
        return FusedModel(model, NativeAttention(kernels, shapes), Packer(kernels, int8=int8))

    def packed(model: PreTrainedModel, shapes: Shapes) -> PagedModel:
        attention = NativeAttention(kernels, shapes)
        pack_modules(model, Packer(kernels, int8=int8))
        return BridgedModel(model, attention)

    builders = [fused, packed] if fuse else [packed]
    return [Path(build.__name__, build, kernels.draw, spare_rows=kernels.lanes) for build in builders]


def _cuda_paths(options: EngineOptions, dtype: torch.dtype, context_length: int, *, record: bool) -> list[Path]:
    from worker.engine.cuda import GraphedModel, VarlenAttention, cuda_capture  # Slow to import, and a CPU needs none.

    def graphs(model: PreTrainedModel, shapes: Shapes) -> PagedModel:
        attention, largest = VarlenAttention(shapes, dtype), max(options.max_batch, 32)
        return GraphedModel(model, attention, cuda_capture, max_tokens=largest, context_length=context_length)

    def flash(model: PreTrainedModel, shapes: Shapes) -> PagedModel:
        return BridgedModel(model, SplitAttention(shapes, partial(VarlenAttention, dtype=dtype)))

    return [Path(build.__name__, build, spare_rows=32) for build in ([graphs, flash] if record else [flash])]
