"""Text to speech. After a takeover it goes on at the next sentence."""

import math

from shared.chunks import Delta
from shared.media.speech import CHARACTERS_PER_TOKEN, Position, SpeakJob, Voices
from worker.tasks.media import MediaChoice, MediaTask


class Speak(MediaTask[SpeakJob]):
    @property
    def is_quick_to_admit(self) -> bool:
        return True

    def admit(self, committed: list[Delta]) -> None:
        job = self.job
        speaker_id = Voices.of(self.model.card).speaker_id(job.voice)
        self.prompt_tokens = math.ceil(len(job.text) / CHARACTERS_PER_TOKEN)
        self.choices = [MediaChoice(lambda delivered: (job, speaker_id, Position.after(delivered)), committed)]


TASKS = {SpeakJob: Speak}
