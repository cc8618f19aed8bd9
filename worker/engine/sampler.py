"""Turns a step's logits into tokens and scores, for the whole batch at once."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from worker.engine.drawing import NO_TOKEN, Draw
from worker.engine.protocol import Output, Sampling, Score
from worker.engine.sequence import Span

DrawFunction = Callable[[torch.Tensor, Sequence[Draw]], torch.Tensor]

# JSON has no infinity; OpenAI reports an impossible token with this.
_LOWEST_LOGPROB = -9999.0


class Pick(NamedTuple):
    """The token after one position: drawn, or the prompt's own where that is being scored."""

    token: int
    score: Score | None


def sample(logits: torch.Tensor, spans: list[Span], draw: DrawFunction) -> list[Pick]:
    """One pick for each wanted position of each span. Scores are the model's own, before bias and penalties."""
    rows = [(span, position) for span in spans for position in span.wanted]
    scored = [row for row, (span, _) in enumerate(rows) if span.sequence.request.logprobs is not None]
    logprobs = logits[scored].log_softmax(dim=-1).clamp(min=_LOWEST_LOGPROB) if scored else None

    draws, known = [], {}
    for row, (span, position) in enumerate(rows):
        request = span.sequence.request
        token_number = position + 1 - len(request.prompt)
        if token_number < 0:
            known[row] = request.prompt[position + 1]
            draws.append(Draw())
        else:
            _adjust(logits[row], request.sampling, span, position)
            if request.constraint:
                _forbid(logits[row], request.constraint.allowed(span.guesses[: position + 1 - span.end]))
            draws.append(Draw.of(request.sampling, request.seed, token_number))
    drawn: list[int] = draw(logits, draws).tolist()
    if NO_TOKEN in drawn:
        raise FloatingPointError("the model's logits are not finite")
    tokens = [known.get(row, token) for row, token in enumerate(drawn)]

    scores: dict[int, Score] = {}
    if logprobs is not None:
        counts = [rows[row][0].sequence.request.logprobs or 0 for row in scored]
        scores = dict(zip(scored, _score(logprobs, [tokens[row] for row in scored], counts), strict=True))
    return [Pick(token, scores.get(row)) for row, token in enumerate(tokens)]


def advance(span: Span, picks: list[Pick]) -> Output:
    """Give a sequence what was picked for its span."""
    sequence = span.sequence
    output = Output(sequence.request.id, [], cached_tokens=sequence.num_cached or 0)
    sequence.num_computed = span.end
    if sequence.is_scoring_prompt:
        num_in_prompt = min(len(picks), len(sequence.tokens) - 1 - span.wanted.start)
        sequence.prompt_scores += [pick.score for pick in picks[:num_in_prompt] if pick.score]
        picks = picks[num_in_prompt:]
        if picks:
            sequence.is_scoring_prompt = False
            output.prompt_scores = sequence.prompt_scores

    # The pick after a guess counts only if that guess is what was drawn, so guessing never changes the output.
    accepted = 0
    while accepted < len(span.guesses) and picks[accepted].token == span.guesses[accepted]:
        accepted += 1
    if span.guesses:
        sequence.lookup.learn(len(span.guesses), accepted)
    output.tokens = [pick.token for pick in picks[: accepted + 1]]
    output.scores = [pick.score for pick in picks[: accepted + 1] if pick.score]
    sequence.tokens += output.tokens
    sequence.num_computed += accepted
    return output


def _adjust(logits: torch.Tensor, sampling: Sampling, span: Span, position: int) -> None:
    """Apply penalties and bias to one row. Repetition counts the prompt too; frequency and presence do not."""
    repetition = sampling.repetition_penalty
    frequency, presence = sampling.frequency_penalty, sampling.presence_penalty
    changes = dict(sampling.logit_bias)
    if repetition != 1 or frequency or presence:
        history = (span.sequence.tokens + span.guesses)[: position + 1]
        if repetition != 1:
            seen = _on(logits, list(set(history)))
            values = logits[seen]
            logits[seen] = torch.where(values > 0, values / repetition, values * repetition)
        if frequency or presence:
            for token, count in Counter(history[len(span.sequence.request.prompt) :]).items():
                changes[token] = changes.get(token, 0.0) - frequency * count - presence
    if changes:
        logits[_on(logits, list(changes))] += _on(logits, list(changes.values()))


def _forbid(logits: torch.Tensor, allowed: bytes) -> None:
    is_forbidden = torch.from_numpy(np.frombuffer(allowed, np.uint8, len(logits)) == 0)
    logits.masked_fill_(is_forbidden.to(logits.device, non_blocking=True), -torch.inf)


def _score(logprobs: torch.Tensor, tokens: list[int], counts: list[int]) -> list[Score]:
    own = logprobs.gather(1, _on(logprobs, tokens)[:, None]).flatten().tolist()
    top = logprobs.topk(min(max(counts), logprobs.shape[1]), dim=-1)
    return [
        Score(logprob, list(zip(ids[:count], values[:count], strict=True)))
        for logprob, ids, values, count in zip(own, top.indices.tolist(), top.values.tolist(), counts, strict=True)
    ]


def _on(other: torch.Tensor, values: list[int] | list[float]) -> torch.Tensor:
    return torch.tensor(values).to(other.device, non_blocking=True)
