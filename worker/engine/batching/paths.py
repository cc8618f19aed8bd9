"""The ways to run a model on a device, fastest first. The last is plain torch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers import PreTrainedModel

from shared.errors import FatalError
from worker.engine.batching.attention import SdpaAttention, SplitAttention
from worker.engine.batching.batch import PagedModel
from worker.engine.bridge.lora import Adapters
from worker.engine.bridge.model import BridgedModel, install_attention, why_no_bridge
from worker.engine.bridge.vision import why_images_need_spec
from worker.engine.cpu.attention import CpuAttention
from worker.engine.cpu.fused import FusedModel
from worker.engine.cpu.modules import pack_modules
from worker.engine.cpu.packing import Packer
from worker.engine.decoder.families import describe, has_spec
from worker.engine.decoder.source import ModuleWeights
from worker.engine.options import EngineOptions
from worker.engine.protocol import UnsupportedError
from worker.engine.sampling import drawing
from worker.engine.sampling.sampler import SamplingKernels
from worker.loading.placement import Placement, check_triton, why_no_kernels

Built = tuple[PagedModel, SamplingKernels]


@dataclass(frozen=True)
class Path:
    name: str
    build: Callable[[PreTrainedModel, Adapters], Built]
    # Why it does not apply to this model or these settings. Such a path is skipped, and not reported as a fallback.
    obstacle: str | None
    # A step of this many tokens costs little more than a step of one, so drafts may fill it up to here.
    spare_rows: int = 0
    # Building it frees the model's own weights as they are packed.
    consumes: bool = False
    # It runs a DecoderSpec, and not transformers' own class.
    runs_spec: bool = False
    # Raises UnsupportedError if this machine lacks what the path needs. Unlike an obstacle, that is a fallback.
    check_machine: Callable[[], None] = lambda: None


def paths_for(meta_model: PreTrainedModel, options: EngineOptions, placement: Placement) -> list[Path]:
    """The paths that apply, or the one that --path names. If that one cannot be taken, the error says why."""
    config = meta_model.config.get_text_config()
    paths = [
        *_cpu_paths(config, options, placement),
        *_triton_paths(config, options, placement),
        _eager_path(placement),
    ]
    if options.path != "auto":
        paths = [path for path in paths if path.name == options.path]
    if reason := why_no_bridge(meta_model) or (options.vision and why_images_need_spec(meta_model.config)):
        paths = [path for path in paths if path.runs_spec]
        if all(path.obstacle for path in paths):
            if paths and has_spec(config):
                path = paths[-1 if placement.device.type == "cuda" else 0]
                reason += f"; and the {path.name} path is ruled out, since {str(path.obstacle).partition(';')[0]}"
            raise UnsupportedError(reason)
    if options.path == "auto":
        return [path for path in paths if not path.obstacle]
    [path] = paths
    if path.obstacle:
        raise FatalError(f"--path is {path.name}, but {path.obstacle}.")
    path.check_machine()  # There is nothing to fall back to, so do not read the weights in vain.
    return [path]


def _cpu_paths(config: Any, options: EngineOptions, placement: Placement) -> list[Path]:
    def packer() -> Packer:
        assert placement.kernels
        return Packer(placement.kernels)

    def fused(model: PreTrainedModel, adapters: Adapters) -> Built:
        source, packing = ModuleWeights(model), packer()
        return FusedModel(describe(model.config, source), source, packing, adapters), packing.kernels

    def packed(model: PreTrainedModel, adapters: Adapters) -> Built:
        packing = packer()
        attention = CpuAttention(packing.kernels, install_attention(model))
        pack_modules(model, packing)
        return BridgedModel(model, attention, adapters), packing.kernels

    obstacle = why_no_kernels(placement, options)
    unfused = obstacle or _why_no_spec(config, placement, "packed")
    if not unfused and (config.hidden_size % 32 or getattr(config, "intermediate_size", 0) % 16):
        unfused = "this model's layers are not a multiple of 32 wide; try --path packed"
    rows = placement.kernels.lanes if placement.kernels else 0
    return [
        Path("fused", fused, unfused, rows, consumes=True, runs_spec=True),
        Path("packed", packed, obstacle, rows, consumes=True),
    ]


def _triton_paths(config: Any, options: EngineOptions, placement: Placement) -> list[Path]:
    def build(model: PreTrainedModel, adapters: Adapters, *, has_spec: bool) -> Built:
        from worker.engine.cuda.build import build_on_triton  # Slow to import, and a CPU worker needs none of it.

        return build_on_triton(model, adapters, placement, has_spec=has_spec)

    obstacle = None if _wants_triton(options, placement) else "that path is for a GPU"
    unfused = obstacle or _why_no_spec(config, placement, "triton-attention")
    check = partial(check_triton, placement.device)
    return [
        Path("triton", partial(build, has_spec=True), unfused, spare_rows=32, runs_spec=True, check_machine=check),
        Path("triton-attention", partial(build, has_spec=False), obstacle, spare_rows=32, check_machine=check),
    ]


def _wants_triton(options: EngineOptions, placement: Placement) -> bool:
    """On a CPU, only when --path asks for it: Triton's interpreter is far too slow for serving."""
    return placement.device.type == "cuda" or options.path != "auto"


def _eager_path(placement: Placement) -> Path:
    def eager(model: PreTrainedModel, adapters: Adapters) -> Built:
        attention = SplitAttention(install_attention(model), partial(SdpaAttention, dtype=placement.dtype))
        return BridgedModel(model, attention, adapters), drawing

    return Path("eager", eager, None)


def _why_no_spec(config: Any, placement: Placement, other_path: str) -> str | None:
    if not has_spec(config):
        return f"that path does not know this {config.model_type} model; try --path {other_path}"
    if placement.library_quantizes or placement.is_split:
        return f"that path takes only plain weights or Baton's own formats, on one device; try --path {other_path}"
    return None
