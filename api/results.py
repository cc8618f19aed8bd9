"""What a job's chunks add up to."""

from shared.chunks import Chunk, Delta, Tally, merge
from shared.errors import Failure
from shared.jobs import Job


class Result:
    """A whole job, gathered from its chunks."""

    def __init__(self, job: Job) -> None:
        self.tally = Tally(job.choices_per_prompt)
        self.error: Failure | None = None
        self.is_done = False
        self.deltas: list[Delta] = []

    def extend(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            self.tally.count(chunk)
            self.deltas += chunk.choices
            self.error, self.is_done = chunk.error, chunk.done

    @property
    def choices(self) -> list[Delta]:
        return merge(self.deltas)
