"""A job on a worker: its choices, and the engine requests that continue them from wherever they are."""

import dataclasses

import msgspec

from shared.chunks import Delta
from shared.errors import Code, RequestError
from shared.jobs import Job
from worker.engine.protocol import EngineInfo, Request
from worker.text.choice import Choice
from worker.text.profile import TextProfile
from worker.text.prompts import read_prompts

# Gateway and Redis each hold a whole reply, and this many log-probabilities take over 100 MB.
MAX_LOGPROBS = 4_000_000


class Generation:
    def __init__(self, job: Job, committed: list[Delta], profile: TextProfile, engine: EngineInfo) -> None:
        """Raises RequestError if the job cannot run. `committed` is what earlier workers made of each choice."""
        job.check_token_ids(engine.vocab_size)
        prompts = read_prompts(job, profile, engine.context_length)
        self.prompt_tokens = sum(map(len, prompts))
        self.choices = [
            Choice(index, job, prompts[index // job.n], profile, engine.context_length)
            for index in range(job.num_choices)
        ]
        num_scored = sum(choice.limit + len(choice.prompt) * job.echo for choice in self.choices)
        if job.logprobs is not None and (asked_for := num_scored * (job.logprobs + 1)) > MAX_LOGPROBS:
            message = f"The reply could hold {asked_for} log-probabilities, over the limit of {MAX_LOGPROBS}."
            raise RequestError(Code.INVALID_REQUEST, f"{message} Lower logprobs, n or max_tokens.", "logprobs")
        for delta in committed:
            choice = self.choices[delta.index]
            if not delta.finish_reason and len(choice.prompt) + len(delta.ids) >= engine.context_length:
                message = (
                    f"The reply has outgrown the {engine.context_length}-token context of the worker that took it."
                )
                raise RequestError(Code.CONTEXT_LENGTH_EXCEEDED, message)
            choice.replay(delta)
        self._job = job
        asked = {name: value for name, value in msgspec.structs.asdict(job.sampling).items() if value is not None}
        self._sampling = dataclasses.replace(profile.default_sampling, **asked)

    @property
    def num_unfinished(self) -> int:
        return sum(not choice.finish_reason for choice in self.choices)

    def requests(self) -> list[Request]:
        job = self._job
        return [
            Request(
                id=choice,
                prompt=choice.prompt,
                output=list(choice.ids),
                sampling=self._sampling,
                seed=(job.seed, choice.index),
                logprobs=job.logprobs,
                score_prompt=job.echo and job.logprobs is not None and not choice.ids,
            )
            for choice in self.choices
            if not choice.finish_reason
        ]
