"""Shows what a picture that is still being drawn is likely to become."""

from typing import Any

import torch
from PIL import Image

from shared.media.images import Size
from worker.media.images.classes import is_flow_matching


def preview(
    pipeline: Any, size: Size, prediction: torch.Tensor, timestep: torch.Tensor, latents: torch.Tensor
) -> Image.Image | None:
    """From what the scheduler is given for one step. None for a pipeline whose latents we cannot read."""
    vae = getattr(pipeline, "vae", None)
    # A safety checker sees only the finished picture, so a preview would get round it.
    if vae is None or type(vae).__name__ != "AutoencoderKL" or getattr(pipeline, "safety_checker", None):
        return None
    if (clean := _denoised(pipeline.scheduler, prediction.float(), float(timestep), latents.float())) is None:
        return None
    if clean.ndim == 3 and hasattr(pipeline, "_unpack_latents"):
        clean = pipeline._unpack_latents(clean, size.height, size.width, pipeline.vae_scale_factor)
    if clean.ndim != 4:
        return None
    clean = clean / vae.config.scaling_factor + (vae.config.shift_factor or 0)
    pixels = vae.decode(clean.to(vae.dtype)).sample
    # SDXL's VAE overflows in float16.
    return pipeline.image_processor.postprocess(pixels)[0] if pixels.isfinite().all() else None


def _denoised(scheduler: Any, prediction: torch.Tensor, timestep: float, latents: torch.Tensor) -> torch.Tensor | None:
    """The model's estimate of the finished latents. The latents themselves are mostly noise until the last steps."""
    if is_flow_matching(scheduler):
        return latents - prediction * float(timestep / scheduler.config.num_train_timesteps)
    if not hasattr(scheduler, "alphas_cumprod") or prediction.shape != latents.shape:
        return None
    alpha = float(scheduler.alphas_cumprod[round(timestep)])
    signal, noise = float(alpha**0.5), float((1 - alpha) ** 0.5)
    if scheduler.init_noise_sigma > 1:  # Euler's and its kin add noise without scaling the picture down.
        latents = latents * signal
    match scheduler.config.get("prediction_type"):
        case "epsilon" if signal:
            return (latents - noise * prediction) / signal
        case "v_prediction":
            return signal * latents - noise * prediction
    return None
