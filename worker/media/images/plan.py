"""Turns a job into a call of a pipeline: fills in the model's defaults, and refuses what it cannot do."""

import inspect
import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from PIL import Image

from shared.chunks import Delta
from shared.errors import FatalError, RequestError
from shared.media.images import DrawJob, Picture, Preview, Size, Step, records_of
from shared.models.spec import Defaults
from shared.settings import WorkerSettings
from worker.media.images.inputs import read_image, read_mask, refusal

Mode = Literal["generate", "edit", "inpaint"]

_CHARACTERS_PER_TOKEN = 4
_USUAL_SIDE = 1024
_LEAST_USUAL_STRENGTH = 0.8  # SDXL's own default is meant for its refiner, and hardly changes a picture.
_PROOF_SIDE = 64
_PROOF_STEPS = 4  # Some schedulers take no fewer.
# Flux heeds a negative prompt only with a second kind of guidance, which is off unless it is asked for.
_TRUE_CFG_SCALE = 4.0
_LACKS: dict[Mode, tuple[str, str]] = {
    "generate": ("image", "This model only edits; send it an image at /v1/images/edits"),
    "edit": ("image", "This model cannot edit a whole image"),
    "inpaint": ("mask", "This model cannot redraw a part of an image"),
}


@dataclass(frozen=True)
class Plan:
    job: DrawJob
    pipeline: Any
    arguments: dict[str, Any]
    size: Size
    seed: int
    # What has been delivered: whole pictures, and the steps and previews of the next.
    pictures_sent: int = 0
    steps_sent: int = 0
    previews_sent: int = 0

    @property
    def text_tokens(self) -> int:
        return math.ceil((len(self.job.prompt) + len(self.job.negative_prompt or "")) / _CHARACTERS_PER_TOKEN)

    @property
    def image_tokens(self) -> int:
        return self.size.tokens if self.job.image else 0

    def after(self, delivered: list[Delta]) -> "Plan":
        pictures = steps = previews = 0
        for record, _ in records_of(delivered):
            match record:
                case Picture():
                    pictures, steps, previews = record.index + 1, 0, 0
                case Step():
                    steps = record.step
                case Preview():
                    previews = record.number + 1
        return replace(self, pictures_sent=pictures, steps_sent=steps, previews_sent=previews)


def parameters_of(pipeline: Any) -> dict[str, Any]:
    """What it may be called with, and their defaults."""
    return {name: parameter.default for name, parameter in inspect.signature(pipeline.__call__).parameters.items()}


class Planner:
    def __init__(self, pipelines: dict[Mode, Any], defaults: Defaults, settings: WorkerSettings) -> None:
        self.pipelines, self._defaults, self._settings = pipelines, defaults, settings
        pipeline = next(iter(pipelines.values()))
        # Each side of a picture is a multiple of this.
        self.multiple = _side_multiple(pipeline)
        native = self._shrunk(_native_size(pipeline), settings.max_output_pixels)
        self._usual_size = Size.parse(defaults.size) if defaults.size else native
        try:
            self._usual_size.check(self.multiple, settings.max_output_pixels)
        except RequestError as error:
            raise FatalError(f"The model's default {error}") from None

    def plan(self, job: DrawJob) -> Plan:
        mode: Mode = "inpaint" if job.mask else "edit" if job.image else "generate"
        if mode not in self.pipelines:
            raise refusal(*_LACKS[mode])
        if job.size:
            job.size.check(self.multiple, self._settings.max_output_pixels)
        size, images = job.size or self._usual_size, {}
        if job.image:
            images["image"] = image = read_image(job.image.data, "image", self._settings.max_image_pixels)
            if job.mask:
                images["mask_image"] = read_mask(job.mask.data, image, self._settings.max_image_pixels)
            size = job.size or self._shrunk(Size(*image.size), size.pixels)
            size.check(self.multiple, self._settings.max_output_pixels)
        return self._plan(job, self.pipelines[mode], size, images)

    def proof(self) -> Plan:
        """A small picture, which takes every part of the model and its defaults."""
        mode, pipeline = next(iter(self.pipelines.items()))
        steps = min(self._defaults.steps or parameters_of(pipeline)["num_inference_steps"], _PROOF_STEPS)
        job = DrawJob(model="", dialect="", created=0, seed=0, prompt="A test", steps=steps)
        size = self._shrunk(Size(_PROOF_SIDE, _PROOF_SIDE), _PROOF_SIDE**2)
        blank = Image.new("RGB", size, "white")
        names = {"generate": [], "edit": ["image"], "inpaint": ["image", "mask_image"]}[mode]
        return self._plan(job, pipeline, size, dict.fromkeys(names, blank))

    def _plan(self, job: DrawJob, pipeline: Any, size: Size, images: dict[str, Image.Image]) -> Plan:
        defaults, takes = self._defaults, parameters_of(pipeline)
        steps = job.steps or defaults.steps or takes["num_inference_steps"]
        negative = defaults.negative_prompt if job.negative_prompt is None else job.negative_prompt
        # Qwen-Image has only the second kind of guidance.
        guidance = "true_cfg_scale" if takes.get("guidance_scale") is None else "guidance_scale"
        for field, name in (("negative_prompt",) * 2, ("strength",) * 2, ("guidance", guidance)):
            if getattr(job, field) and name not in takes:
                raise refusal(field, "This model does not take it")
        strength = job.strength or max(takes.get("strength") or 0, _LEAST_USUAL_STRENGTH)
        if job.strength and steps * job.strength < 1:
            raise refusal("strength", f"{job.strength:g} of {steps} steps is less than one step; raise either")
        wanted = {
            "prompt": job.prompt,
            "negative_prompt": negative or None,
            "true_cfg_scale": _TRUE_CFG_SCALE if negative else None,
            "num_inference_steps": steps,
            # With very few steps, the usual strength would leave none to run.
            "strength": 1.0 if steps * strength < 1 else strength,
            "clip_skip": defaults.clip_skip or None,
            **size._asdict(),
            # Otherwise Flux Kontext scales the picture that it draws, and the one that it edits, to a megapixel.
            "max_area": size.pixels,
            "_auto_resize": False if "max_area" in takes else None,
            **{name: image.resize(size, Image.Resampling.LANCZOS) for name, image in images.items()},
        }
        if (scale := defaults.guidance if job.guidance is None else job.guidance) is not None:
            wanted[guidance] = scale
        if guidance == "true_cfg_scale" and guidance in takes and not negative:
            wanted["negative_prompt"] = " "  # Without one, it runs with no guidance at all.
        arguments = {name: value for name, value in wanted.items() if name in takes and value is not None}
        seed = job.seed if job.is_seeded or defaults.seed is None or defaults.seed < 0 else defaults.seed
        return Plan(job, pipeline, arguments, size, seed)

    def _shrunk(self, size: Size, max_pixels: int) -> Size:
        """The nearest that the model can draw, of the same shape and no larger."""
        scale = min(math.sqrt(max_pixels / size.pixels), 1)
        return Size(*(max(round(side * scale) // self.multiple, 1) * self.multiple for side in size))


def _denoiser_config(pipeline: Any) -> Any:
    denoiser = getattr(pipeline, "unet", None) or getattr(pipeline, "transformer", None)
    return denoiser.config if denoiser else {}


def _side_multiple(pipeline: Any) -> int:
    """The VAE scales a picture down, and a transformer cuts what is left into patches."""
    patch, processor = _denoiser_config(pipeline).get("patch_size"), getattr(pipeline, "image_processor", None)
    by_patches = getattr(pipeline, "vae_scale_factor", 8) * (patch if isinstance(patch, int) else 1)
    return int(max(8, by_patches, getattr(processor, "config", {}).get("vae_scale_factor", 8)))


def _native_size(pipeline: Any) -> Size:
    latent = getattr(pipeline, "default_sample_size", None) or _denoiser_config(pipeline).get("sample_size")
    side = latent * getattr(pipeline, "vae_scale_factor", 8) if isinstance(latent, int) else _USUAL_SIDE
    return Size(side, side)
