"""Jobs that draw. After a takeover, the picture that was under way is drawn again from its seed."""

from typing import TYPE_CHECKING, cast

from shared.chunks import Delta
from shared.media.images import DrawJob
from worker.tasks.media import MediaChoice, MediaTask

if TYPE_CHECKING:
    from worker.media.images.engine import DrawingEngine


class Draw(MediaTask[DrawJob]):
    @property
    def is_slow_to_admit(self) -> bool:
        return self.job.image is not None

    def admit(self, committed: list[Delta]) -> None:
        plan = cast("DrawingEngine", self.model.engine).planner.plan(self.job)
        self.prompt_tokens = plan.text_tokens + plan.image_tokens
        self.choices = [MediaChoice(plan.after, committed)]


TASKS = {DrawJob: Draw}
