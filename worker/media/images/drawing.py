"""Draws what is left of a job, and reports each step, preview and picture that has not been delivered."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import wraps
from typing import Any

import torch
from PIL import Image

from shared.blobs import Blob
from shared.chunks import Delta
from shared.errors import Code, RequestError, brief
from shared.media.images import DrawJob, Picture, Preview, Size, Step, as_part
from worker.media.images.plan import Plan
from worker.media.images.previews import preview

Send = Callable[[Delta], None]


def draw(plan: Plan, send: Send) -> None:
    for index in range(plan.pictures_sent, plan.job.n):
        # With a seed of its own, a picture does not depend on those before it, and can be asked for again alone.
        seed = (plan.seed + index) % 2**64
        torch.manual_seed(seed)  # A few pipelines draw some of their noise without the generator.
        reporter = _Reporter(plan, index, send)
        try:
            with _watching_steps(plan.pipeline, reporter.after_step), _keeping_vae_type(plan.pipeline):
                # Noise that is drawn on the CPU is the same on every device.
                image = plan.pipeline(**plan.arguments, generator=torch.Generator().manual_seed(seed)).images[0]
        except ValueError as error:
            if reporter.steps_run:
                raise
            # This is how a pipeline refuses its arguments, such as a side too long for SD3 or too many steps for LCM.
            raise RequestError(Code.INVALID_REQUEST, f"This model cannot draw that: {brief(error)}.") from None
        size = Size(*image.size)
        send(
            Delta(
                0,
                parts=[as_part(Picture(index, size, seed, plan.image_tokens))],
                blobs=[_as_file(image, plan.job)],
                extra_tokens=0 if reporter.has_charged else size.tokens,
                units={"images": 1},
                finish_reason="stop" if index + 1 == plan.job.n else None,
            )
        )


class _Reporter:
    """Steps that are repeated after a takeover are not reported. Any output clears a job's strikes, so one that
    kills workers at its last step would otherwise go on for ever."""

    def __init__(self, plan: Plan, index: int, send: Send) -> None:
        self._plan, self._index, self._send, self.steps_run = plan, index, send, 0
        is_resumed = index == plan.pictures_sent
        self._steps_sent, self._previews = (plan.steps_sent, plan.previews_sent) if is_resumed else (0, 0)

    @property
    def has_charged(self) -> bool:
        """A picture's tokens go with its first preview, or a client could leave with the last one for nothing."""
        return self._previews > 0

    def after_step(self, prediction: torch.Tensor, timestep: torch.Tensor, latents: torch.Tensor) -> None:
        self.steps_run += 1
        plan, step = self._plan, self.steps_run
        if step <= self._steps_sent:
            return
        steps = getattr(plan.pipeline, "num_timesteps", None) or len(plan.pipeline.scheduler.timesteps)
        parts, blobs, tokens = [as_part(Step(self._index, step, steps))], [], 0
        is_due = step < steps and step * (plan.job.partial_images + 1) >= steps * (self._previews + 1)
        if is_due and (image := preview(plan.pipeline, plan.size, prediction, timestep, latents)):
            parts.append(as_part(Preview(self._index, self._previews, Size(*image.size))))
            blobs.append(_as_file(image, plan.job))
            tokens = 0 if self.has_charged else Size(*image.size).tokens
            self._previews += 1
        self._send(Delta(0, parts=parts, blobs=blobs, extra_tokens=tokens))


@contextmanager
def _watching_steps(pipeline: Any, after_step: Callable[..., None]) -> Iterator[None]:
    """Gives the pipeline a scheduler that no other picture has left state in. Pipelines differ in their callbacks,
    and none passes on the model's prediction, but each gives that to its scheduler."""
    original = pipeline.scheduler
    pipeline.scheduler = scheduler = deepcopy(original)
    step = scheduler.step

    @wraps(step)  # Pipelines read its signature, to see whether it takes a generator.
    def watched(model_output: Any, timestep: Any, sample: Any, *more: Any, **options: Any) -> Any:
        result = step(model_output, timestep, sample, *more, **options)
        after_step(model_output, timestep, sample)
        return result

    scheduler.step = watched
    try:
        yield
    finally:
        del scheduler.step
        pipeline.scheduler = original


@contextmanager
def _keeping_vae_type(pipeline: Any) -> Iterator[None]:
    """SDXL turns its VAE to float32 while it uses it. Stopped meanwhile, it leaves it so, and can draw no more."""
    vae = getattr(pipeline, "vae", None)
    dtype = getattr(vae, "dtype", None)
    try:
        yield
    finally:
        if vae is not None and vae.dtype != dtype:
            vae.to(dtype)


def _as_file(image: Image.Image, job: DrawJob) -> Blob:
    file = io.BytesIO()
    image.save(file, job.output_format, quality=job.output_quality)
    return Blob.of(file.getvalue())
