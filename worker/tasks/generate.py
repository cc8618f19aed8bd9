"""Jobs that generate text. One resumes at its next token."""

from typing import NoReturn

from shared.chunks import Delta
from shared.errors import Code, RequestError
from shared.jobs import GenerateJob
from worker.engine.protocol import EngineInfo, Request
from worker.model import Model
from worker.tasks.base import Task
from worker.text.choice import Choice, sampling_of
from worker.text.formats import HERMES, Format
from worker.text.grammar import may_be_slow, needs_grammar
from worker.text.parsing import DeclaredParser, Parser
from worker.text.profile import Chat, TextProfile
from worker.text.prompts import check_embedded, read_prompts

# Gateway and Redis each hold a whole reply, and this many log-probabilities take over 100 MB.
MAX_LOGPROBS = 4_000_000
# Enough of a prompt's end to hold any marker.
_ENDING_TOKENS = 96


class Generate(Task[GenerateJob]):
    @classmethod
    def proofs(cls, model: Model) -> list[Request]:
        if not model.text.images:
            return [Request("proof", [0])]
        template = model.text.chat_template
        ids, images = model.text.images.sample(template and (lambda messages: template(Chat(messages))))
        return [Request("proof", [0]), Request("proof", ids, images=images)]

    @property
    def cost(self) -> int:
        return self.job.num_choices

    @property
    def is_quick_to_admit(self) -> bool:
        return not (self.job.images or self.job.tools or self.job.constraint or self.model.text.vocabulary.is_remote)

    @property
    def is_slow_to_admit(self) -> bool:
        return may_be_slow(self.job)

    def admit(self, committed: list[Delta]) -> None:
        context = self.model.engine.info.context_length
        choices = _make_choices(self.job, self.model.text, self.model.engine.info, self.accepted_size)
        for delta in committed:
            choice = choices[delta.index]
            if not delta.finish_reason and len(choice.prompt) + len(delta.ids) >= context:
                message = f"The reply has outgrown the {context}-token context of the worker that took it."
                raise RequestError(Code.CONTEXT_LENGTH_EXCEEDED, message)
            choice.replay(delta)
        self.choices, self.prompt_tokens = choices, sum(len(choice.prompt) for choice in choices[:: self.job.n])

    def has_filled_context(self, delta: Delta) -> bool:
        asked = self.model.text.max_tokens_of(self.job)
        return delta.finish_reason == "length" and (asked is None or len(self.choices[delta.index].ids) < asked)


TASKS = {GenerateJob: Generate}


def _make_choices(
    job: GenerateJob, profile: TextProfile, engine: EngineInfo, accepted_size: int | None
) -> list[Choice]:
    """Each with the parser and the grammar that the job and its model call for."""
    prompts = read_prompts(
        job, profile, engine.context_length, needs_room=job.max_tokens != 0, accepted_size=accepted_size
    )
    for prompt in prompts:
        images = profile.images if prompt.images else None
        read = [token for token in prompt.ids if token != images.token_id] if images else prompt.ids
        check_embedded(read, profile, engine, "messages" if job.messages else "prompt")
    own, is_thinking = _format_of(job, profile, prompts[0].ids)
    is_constrained = job.is_bound if profile.declared_parser else needs_grammar(job)
    _check_honoured(job, engine, is_constrained)
    _check_sampling(job, profile, engine)
    grammar = None
    if is_constrained:
        assert profile.grammars
        grammar = profile.grammars.for_job(job, own, is_thinking=is_thinking)

    declared = profile.declared_parser if job.messages and not is_constrained else None
    prompt_text = profile.vocabulary.decode(prompts[0].ids) if declared else ""

    def new_parser() -> Parser | DeclaredParser | None:
        if declared:
            return DeclaredParser(job, declared, prompt_text)
        return Parser(job, own, is_thinking=is_thinking) if job.tools or own.thought or own.answer_start else None

    choices = [
        Choice(index, job, prompts[index // job.n], profile, engine.context_length, new_parser, grammar)
        for index in range(job.num_choices)
    ]
    choices[0].prepare()  # Here, so that a job with one choice costs the engine's thread nothing.
    num_scored = sum(choice.limit + len(choice.prompt) * job.echo for choice in choices)
    if job.logprobs is not None and (asked_for := num_scored * (job.logprobs + 1)) > MAX_LOGPROBS:
        message = f"The reply could hold {asked_for} log-probabilities, over the limit of {MAX_LOGPROBS}."
        raise RequestError(Code.INVALID_REQUEST, f"{message} Lower logprobs, n or max_tokens.", "logprobs")
    return choices


def _format_of(job: GenerateJob, profile: TextProfile, prompt: list[int]) -> tuple[Format, bool]:
    """The format of the reply, and whether the prompt leaves it inside a block of reasoning."""
    own = profile.reply_format
    if not job.messages:
        return HERMES, False
    if job.is_continued:
        return own.within_answer(), False
    return own.after(profile.vocabulary.decode(prompt[-_ENDING_TOKENS:]))


def _check_honoured(job: GenerateJob, engine: EngineInfo, is_constrained: bool) -> None:
    def refuse(field: str, reason: str) -> NoReturn:
        raise RequestError(Code.INVALID_REQUEST, f"{field}: {reason}.", field)

    is_scored = job.logprobs is not None
    for feature, is_asked, field, what in (
        ("logprobs", is_scored, "logprobs", "gives no log-probabilities"),
        ("score_prompt", is_scored and job.echo, "echo", "gives no log-probabilities of the prompt"),
        ("constraint", is_constrained, job.constraint.field if job.constraint else "tools", "enforces no schema"),
    ):
        if is_asked and feature in engine.lacks:
            refuse(field, f"{job.name} runs on the {engine.kind} engine ({engine.name}), which {what}")
    if is_constrained and job.ignore_eos:
        refuse("ignore_eos", "A constrained reply ends where its grammar does")


def _check_sampling(job: GenerateJob, profile: TextProfile, engine: EngineInfo) -> None:
    """Checked before the job is accepted, so that a stream too is refused with a real 400."""
    sampling = sampling_of(job, profile)
    sizes = vars(sampling) | {
        "min_p": 0 if sampling.is_greedy else sampling.min_p,
        "repetition_window": sampling.repetition_window if sampling.is_penalized else -1,
        "logit_bias": max(map(abs, sampling.logit_bias.values()), default=0),
    }
    for limit in engine.sampling_limits:
        if sizes[limit.name] > limit.most:
            message = (
                f"{limit.name}: {job.name} runs on the {engine.kind} engine ({engine.name}), which {limit.reason}."
            )
            if not getattr(job.sampling, limit.name):
                message += f" The model's default is {getattr(sampling, limit.name)}, so the request has to set it."
            raise RequestError(Code.INVALID_REQUEST, message, limit.name)
