"""What a job's chunks add up to."""

from shared.chunks import Chunk, Delta, merge
from shared.errors import Failure
from shared.jobs import Job


class Tally:
    """Counts a job's tokens from its chunks, so that each is counted once however many workers had a part."""

    def __init__(self, job: Job) -> None:
        self.prompt_tokens = self.completion_tokens = self.cached_tokens = self.reasoning_tokens = 0
        self.context_length = 0
        self._n = job.n

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def count(self, chunk: Chunk) -> None:
        if chunk.accepted:
            self.prompt_tokens, self.context_length = chunk.accepted.prompt_tokens, chunk.accepted.context_length
        for delta in chunk.choices:
            self.completion_tokens += len(delta.ids)
            self.reasoning_tokens += delta.reasoning_tokens
            if delta.index % self._n == 0:  # A prompt counts once, whatever its number of choices.
                self.cached_tokens += delta.cached_tokens


class Result:
    """A whole job, gathered from its chunks."""

    def __init__(self, job: Job) -> None:
        self.tally = Tally(job)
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
