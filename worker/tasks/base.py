"""A job on a worker: its choices, and the engine requests that continue them from wherever they are."""

from collections.abc import Sequence

from shared.chunks import Delta
from shared.errors import Code, RequestError
from shared.jobs import Job
from worker.engine.protocol import EngineInfo, Request
from worker.tasks.generate import read_choices
from worker.tasks.pool import PooledText, read_texts
from worker.text.choice import Choice
from worker.text.profile import TextProfile


class Generation:
    def __init__(self, job: Job, committed: list[Delta], profile: TextProfile, engine: EngineInfo) -> None:
        """Raises RequestError if the job cannot run. `committed` is what earlier workers made of each choice."""
        check_job(job, profile, engine)
        read = read_choices if job.task == "generate" else read_texts
        self.choices: Sequence[Choice | PooledText] = read(job, profile, engine)
        self.prompt_tokens = sum(len(choice.prompt) for choice in self.choices[:: job.n])
        for delta in committed:
            choice = self.choices[delta.index]
            if not delta.finish_reason and len(choice.prompt) + len(delta.ids) >= engine.context_length:
                message = (
                    f"The reply has outgrown the {engine.context_length}-token context of the worker that took it."
                )
                raise RequestError(Code.CONTEXT_LENGTH_EXCEEDED, message)
            choice.replay(delta)

    @property
    def num_unfinished(self) -> int:
        return sum(not choice.finish_reason for choice in self.choices)

    def requests(self) -> list[Request]:
        return [choice.request() for choice in self.choices if not choice.finish_reason]


def check_job(job: Job, profile: TextProfile, engine: EngineInfo) -> None:
    job.check(task=engine.task, has_vision=profile.images is not None, vocab_size=engine.vocab_size)
