"""Tells from its size alone that a prompt cannot fit, so that it need not travel to a worker to be refused."""

from collections.abc import Iterator
from typing import Any

from shared.errors import Code, Failure
from shared.jobs import TRUNCATION_ADVICE, GenerateJob, Job, PoolJob
from shared.queue.fleet import WorkerStatus
from shared.queue.job_queue import Card

# A template may take a few words out of a text, so the text must be this many times too long.
_TEMPLATE_MARGIN = 2
_HARMLESS_OPTIONS = {"enable_thinking", "reasoning_effort"}


def overflow(job: Job, card: Card) -> Failure | None:
    """The error that the card's worker is sure to give, in its words."""
    context, longest_token = int(card.get("context_length") or 0), int(card.get("longest_token") or 0)
    if context and isinstance(job, GenerateJob) and not job.truncation:
        return _of_prompts(job, context, longest_token, card.get("kept_whole", "").split())
    # A card with no `longest_token` is not sure to hold for every worker, and neither is its `truncates`.
    if context and longest_token and isinstance(job, PoolJob) and not job.may_be_cut(card.get("truncates") == "1"):
        return _of_texts(job, context, (context + 1) * longest_token)
    return None


def card_for_all(card: Card, workers: list[WorkerStatus], adapter: str | None = None, awaited: int = 0) -> Card:
    """As much of the card as holds for every one of these workers that may have the adapter, and for one with
    the `awaited` context, which may come back."""
    workers = [worker for worker in workers if worker.state != "failed"]
    if adapter:
        workers = [one for one in workers if one.state == "loading" or adapter in (one.adapters or "").split()]
    # A worker that is loading, or is yet to start, may have a longer context. An older one does not state its own.
    if not workers or any(one.state == "loading" or (len(workers) > 1 and not one.context_length) for one in workers):
        return {}
    lengths = [one.context_length or int(card["context_length"]) for one in workers]
    context = {"context_length": str(max(*lengths, awaited))}
    return card | context if all(one.fingerprint == card.get("measured_on") for one in workers) else context


def _of_prompts(job: GenerateJob, context: int, longest_token: int, kept_whole: list[str]) -> Failure | None:
    longest = context if job.max_tokens == 0 else context - 1

    def too_long(size: int, bound: str = "") -> Failure:
        message = (
            f"This model's maximum context length is {context} tokens, for the prompt and its reply together. "
            f"The prompt has {bound}{size} tokens."
        )
        field = "messages" if job.messages else "prompt"
        return Failure(Code.CONTEXT_LENGTH_EXCEEDED, message, field, (size, longest))

    is_read_as_given = longest_token and not job.images and (job.is_rendered or "prompt" in kept_whole)
    for prompt in job.prompts:
        if isinstance(prompt, list) and len(prompt) > longest:
            return too_long(len(prompt))
        if is_read_as_given and isinstance(prompt, str) and (at_least := len(prompt) // longest_token) > context:
            return too_long(at_least, "at least ")
    if longest_token and job.template_options.keys() <= _HARMLESS_OPTIONS:
        at_least = sum(map(len, _texts(job.messages, kept_whole))) // longest_token
        if at_least > context * _TEMPLATE_MARGIN:
            return too_long(at_least, "at least ")
    return None


def _texts(messages: list[dict[str, Any]], roles: list[str]) -> Iterator[str]:
    """What is sure to reach the prompt. Templates trim texts, cut reasoning out, and drop late system messages."""
    for number, message in enumerate(messages):
        if message["role"] in roles and not (message["role"] == "system" and number):
            content = message["content"]
            for text in [content] if isinstance(content, str) else (part.get("text", "") for part in content):
                if "</think>" not in text:
                    yield text.strip()


def _of_texts(job: PoolJob, context: int, longest: int) -> Failure | None:
    for index, text in enumerate(job.prompts):
        if max(len(text), len(job.query or "")) > longest:
            field, also = (f"input[{index}]", "") if job.query is None else (f"documents[{index}]", " with the query")
            message = f"{field} has over {longest} characters{also}, but this model takes {context} tokens. "
            return Failure(Code.CONTEXT_LENGTH_EXCEEDED, message + TRUNCATION_ADVICE, field)
    return None
