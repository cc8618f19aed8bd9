"""The ways to run a model on a device, fastest first. The last is always plain torch."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from shared.errors import FatalError
from worker.engine import drawing
from worker.engine.attention import AttentionShape, SdpaAttention
from worker.engine.batch import PagedModel
from worker.engine.native.attention import NativeAttention
from worker.engine.native.fused import FusedModel, can_fuse
from worker.engine.native.library import Kernels
from worker.engine.native.modules import pack_modules
from worker.engine.native.packing import Packer
from worker.engine.options import EngineOptions
from worker.engine.protocol import UnsupportedError
from worker.engine.sampler import DrawFunction
from worker.engine.stock import StockModel

logger = logging.getLogger(__name__)

Shapes = list[AttentionShape]


@dataclass(frozen=True)
class Path:
    name: str
    # May take the model apart: the next path gets a fresh one.
    build: Callable[[PreTrainedModel, Shapes], PagedModel]
    draw: DrawFunction = drawing.draw
    # The size of step that costs little more than one token, and so the room for speculation.
    spare_rows: int = 0


def choose_device(options: EngineOptions) -> torch.device:
    if options.device == "cpu" or (options.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(options.device.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise FatalError(f"--device is {options.device}, but torch sees {torch.cuda.device_count()} GPUs.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def choose_numerics(options: EngineOptions, device: torch.device) -> tuple[torch.dtype, Kernels | None]:
    """The type to run in, and the compiled kernels for it if they can be had."""
    asked: torch.dtype | None = None if options.dtype == "auto" else getattr(torch, options.dtype)
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return asked or (torch.bfloat16 if has_bfloat16 else torch.float16), None
    if options.compile:
        try:
            # The kernels widen bfloat16 as they read it, so it wins even where the processor cannot multiply it.
            kernels = Kernels(asked or torch.bfloat16, options)
            return kernels.dtype, kernels
        except UnsupportedError as error:
            logger.warning("Running eagerly, which is several times slower, because %s.", error)
    has_bfloat16 = torch.cpu._is_avx512_bf16_supported()
    return asked or (torch.bfloat16 if has_bfloat16 else torch.float32), None


def paths_for(
    model: PreTrainedModel, options: EngineOptions, kernels: Kernels | None, context_length: int
) -> list[Path]:
    fast = _cpu_paths(model, options, kernels) if kernels else []
    if options.quantize:
        if not fast:
            raise FatalError("--quantize needs the compiled CPU kernels, which are not in use here.")
        return fast
    if model.device.type == "cuda" and model.dtype != torch.float32:
        fast = _cuda_paths(options, context_length)
    return [*fast, Path("eager", _eager)]


def _eager(model: PreTrainedModel, shapes: Shapes) -> PagedModel:
    return StockModel(model, SdpaAttention(shapes, model.device, model.dtype))


def _cpu_paths(model: PreTrainedModel, options: EngineOptions, kernels: Kernels) -> list[Path]:
    def fused(model: PreTrainedModel, shapes: Shapes) -> PagedModel:
        return FusedModel(model, NativeAttention(kernels, shapes), Packer(kernels, int8=bool(options.quantize)))

    def packed(model: PreTrainedModel, shapes: Shapes) -> PagedModel:
        attention = NativeAttention(kernels, shapes)
        pack_modules(model, Packer(kernels, int8=bool(options.quantize)))
        return StockModel(model, attention)

    builders = [fused, packed] if can_fuse(model.config) else [packed]
    return [Path(build.__name__, build, kernels.draw, spare_rows=kernels.lanes) for build in builders]


def _cuda_paths(options: EngineOptions, context_length: int) -> list[Path]:
    from worker.engine.cuda import GraphedModel, VarlenAttention, cuda_capture  # Slow to import, and a CPU needs none.

    def graphs(model: PreTrainedModel, shapes: Shapes) -> PagedModel:
        attention = VarlenAttention(shapes, model.device, model.dtype)
        largest = max(options.max_batch, 32)
        return GraphedModel(model, attention, cuda_capture, max_tokens=largest, context_length=context_length)

    def flash(model: PreTrainedModel, shapes: Shapes) -> PagedModel:
        return StockModel(model, VarlenAttention(shapes, model.device, model.dtype))

    return [Path(build.__name__, build, spare_rows=32) for build in ([graphs, flash] if options.compile else [flash])]
