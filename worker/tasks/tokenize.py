"""Jobs that tokenise or detokenise. The answer is one chunk, so a job that is taken over starts again."""

from shared.chunks import Delta
from shared.errors import Code, RequestError
from shared.jobs import TokenizeJob
from worker.model import Model
from worker.tasks.base import Task
from worker.text.prompts import read_prompts

# A count is most wanted for a prompt that may be too long, so the limit here is far beyond any context.
MAX_SIZE = 4_000_000


class Tokenize(Task[TokenizeJob]):
    @classmethod
    def is_served_by(cls, model: Model, kind: str) -> bool:
        return model.profile is not None

    @property
    def is_quick_to_admit(self) -> bool:
        return not (self.job.images or self.job.tools or self.model.text.vocabulary.is_remote)

    def admit(self, committed: list[Delta]) -> list[Delta]:
        job, text = self.job, self.model.text
        given = job.prompts[0] if job.prompts else None
        if (size := len(repr(job.messages)) if given is None else len(given)) > MAX_SIZE:
            raise RequestError(Code.REQUEST_TOO_LARGE, f"The text's length is {size}, over the limit of {MAX_SIZE}.")
        if isinstance(given, list):
            return [Delta(0, text=text.vocabulary.decode(given), finish_reason="stop")]
        if given is None:
            ids = read_prompts(job, text, MAX_SIZE, needs_room=False)[0].ids
        else:
            ids = text.vocabulary.encode(given, add_special_tokens=job.adds_special_tokens)
        return [Delta(0, ids, finish_reason="stop")]


TASKS = {TokenizeJob: Tokenize}
