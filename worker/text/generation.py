"""A job on a worker: its choices, and the engine requests that continue them from wherever they are."""

from collections.abc import Sequence

from shared.chunks import Delta
from shared.errors import Code, RequestError
from shared.jobs import Job
from worker.engine.protocol import EngineInfo, Request
from worker.text.choice import Choice
from worker.text.pooled import PooledText, read_texts
from worker.text.profile import TextProfile
from worker.text.prompts import read_prompts

# Gateway and Redis each hold a whole reply, and this many log-probabilities take over 100 MB.
MAX_LOGPROBS = 4_000_000


class Generation:
    def __init__(self, job: Job, committed: list[Delta], profile: TextProfile, engine: EngineInfo) -> None:
        """Raises RequestError if the job cannot run. `committed` is what earlier workers made of each choice."""
        job.check(task=engine.task, has_vision=profile.images is not None, vocab_size=engine.vocab_size)
        read = _read_choices if job.task == "generate" else read_texts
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


def _read_choices(job: Job, profile: TextProfile, engine: EngineInfo) -> list[Choice]:
    _check_honoured(job, engine)
    prompts = read_prompts(job, profile, engine.context_length)
    choices = [
        Choice(index, job, prompts[index // job.n], profile, engine.context_length) for index in range(job.num_choices)
    ]
    num_scored = sum(choice.limit + len(choice.prompt) * job.echo for choice in choices)
    if job.logprobs is not None and (asked_for := num_scored * (job.logprobs + 1)) > MAX_LOGPROBS:
        message = f"The reply could hold {asked_for} log-probabilities, over the limit of {MAX_LOGPROBS}."
        raise RequestError(Code.INVALID_REQUEST, f"{message} Lower logprobs, n or max_tokens.", "logprobs")
    return choices


def _check_honoured(job: Job, engine: EngineInfo) -> None:
    is_scored = job.logprobs is not None
    for feature, is_asked, field, what in (
        ("logprobs", is_scored, "logprobs", "log-probabilities"),
        ("score_prompt", is_scored and job.echo, "echo", "log-probabilities of the prompt"),
    ):
        if is_asked and feature in engine.lacks:
            message = f"{field}: {job.name} runs on the {engine.kind} engine ({engine.name}), which gives no {what}."
            raise RequestError(Code.INVALID_REQUEST, message, field)
