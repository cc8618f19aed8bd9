"""Transcription. It resumes after the last passage that was committed."""

import math
from typing import Protocol, cast

from shared.chunks import Delta
from shared.media.transcription import TOKENS_PER_SECOND, TranscribeJob
from worker.tasks.media import MediaChoice, MediaTask

# A larger file has so many packets that counting them would hold up short clips.
_QUICK_BYTES = 2**20


class _Admitted(Protocol):
    @property
    def seconds(self) -> float: ...

    def after(self, delivered: list[Delta]) -> object:
        """What is left for the engine."""


class _Transcriber(Protocol):
    def admit(self, job: TranscribeJob) -> _Admitted:
        """Raises RequestError for a file or a language that it cannot take."""


class Transcribe(MediaTask[TranscribeJob]):
    @property
    def is_slow_to_admit(self) -> bool:
        return self.job.file.size > _QUICK_BYTES

    def admit(self, committed: list[Delta]) -> None:
        admitted = cast(_Transcriber, self.model.engine).admit(self.job)
        self.prompt_tokens = max(math.ceil(admitted.seconds * TOKENS_PER_SECOND), 1)
        self.choices = [MediaChoice(admitted.after, committed)]


TASKS = {TranscribeJob: Transcribe}
