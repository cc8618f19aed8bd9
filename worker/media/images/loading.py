"""Loads a pipeline, and the others that can be made of the same weights."""

import warnings
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from diffusers.pipelines import auto_pipeline
from diffusers.utils import logging

from shared.errors import FatalError
from shared.models.spec import Defaults
from worker.backends.source import Source
from worker.engine.fallbacks import Fallbacks
from worker.engine.files import read_json
from worker.engine.protocol import EngineInfo
from worker.loading.checkpoint import weight_files_of
from worker.loading.hub import PIPELINE_INDEX
from worker.loading.placement import place
from worker.media.images.classes import check_index, pipeline_class, scheduler_for
from worker.media.images.engine import DrawingEngine
from worker.media.images.plan import Mode, Planner, parameters_of

_AUTO: dict[Mode, Any] = {
    "generate": auto_pipeline.AutoPipelineForText2Image,
    "edit": auto_pipeline.AutoPipelineForImage2Image,
    "inpaint": auto_pipeline.AutoPipelineForInpainting,
}
# Latents, a mask, and the latents of the masked picture.
_INPAINTING_CHANNELS = 9


def load_engine(source: Source, defaults: Defaults) -> DrawingEngine:
    settings, options = source.settings, source.options
    for name in ("lora", "quantize", "cpu_offloading"):
        if getattr(settings, name):
            raise FatalError(f"--{name.replace('_', '-')} does not apply to a model that draws.")
    if options.num_gpus > 1:
        raise FatalError("A model that draws runs on one GPU; start a worker for each.")
    if not settings.trust_remote_code:
        check_index(source.path)
    logging.disable_progress_bar()
    if settings.log_level != "debug":  # Its warnings quote prompts.
        logging.set_verbosity_error()
        warnings.filterwarnings("ignore", module=r"diffusers\.")
    fallbacks = Fallbacks(options.path)
    placement = place(None, options, fallbacks, wants_kernels=False)
    torch.set_num_threads(options.threads or 1)
    source.report("loading weights")
    pipeline = pipeline_class(defaults.pipeline).from_pretrained(
        source.path,
        dtype=placement.dtype,
        variant=_variant(source.path),
        local_files_only=True,
        trust_remote_code=settings.trust_remote_code,
        **dict.fromkeys(_absent_encoders(source.path)),
    )
    name = type(pipeline).__name__
    if not ({"prompt", "generator", "num_inference_steps"} <= parameters_of(pipeline).keys() and pipeline.scheduler):
        raise FatalError(f"{name} does not draw from a prompt.")
    if defaults.scheduler:
        pipeline.scheduler = scheduler_for(defaults.scheduler, pipeline.scheduler)
    if defaults.clip_skip:
        _mend_clip_skip(getattr(pipeline, "text_encoder", None))
    planner = Planner(_by_mode(pipeline.to(placement.device)), defaults, settings)
    info = EngineInfo("diffusers", name, *placement.labels, 0, 0, task="draw", capacity=1, fallback=str(fallbacks))
    return DrawingEngine(info, planner)


def _variant(folder: Path) -> str | None:
    """diffusers takes the variant of each part that has it, so it is asked for only if some part has nothing else."""
    files = weight_files_of(folder)
    have_plain = {file.parent for file in files if ".fp16" not in file.name}
    return "fp16" if any(file.parent not in have_plain for file in files) else None


def _absent_encoders(folder: Path) -> list[str]:
    """SD3 is often saved without its T5, and then loads only if it is told so."""
    index = read_json(folder / PIPELINE_INDEX)
    return [part for part in index if part.startswith(("text_encoder", "tokenizer")) and index[part] == [None, None]]


def _mend_clip_skip(encoder: Any) -> None:
    """Stable Diffusion's pipelines look for this layer where transformers 4 had it."""
    if hasattr(encoder, "final_layer_norm") and not hasattr(encoder, "text_model"):
        encoder.text_model = SimpleNamespace(final_layer_norm=encoder.final_layer_norm)


def _by_mode(pipeline: Any) -> dict[Mode, Any]:
    takes = parameters_of(pipeline)
    own: Mode = "inpaint" if "mask_image" in takes else "edit" if "image" in takes else "generate"
    pipelines = {own: pipeline}
    unet = getattr(pipeline, "unet", None)
    if unet is None or unet.config.in_channels != _INPAINTING_CHANNELS:
        for mode, auto in _AUTO.items():
            with suppress(ValueError):  # Its family has no pipeline for this.
                pipelines[mode] = pipelines.get(mode) or auto.from_pipe(pipeline)
    if pipeline.config.get("requires_aesthetics_score"):  # SDXL's refiner works only on a picture.
        pipelines.pop("generate", None)
    for one in pipelines.values():
        one.set_progress_bar_config(disable=True)
    return pipelines
