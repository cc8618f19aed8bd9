"""Turns a step's logits into tokens and scores, for the whole batch at once and with one wait for the device."""

from collections.abc import Sequence as Many
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from worker.engine.batching.sequence import Sequence, Span
from worker.engine.batching.transfer import Download, upload
from worker.engine.protocol import Output, Score
from worker.engine.sampling.drawing import GREEDY, NO_TOKEN, Draw
from worker.engine.sampling.penalties import NONE, Adjustment, TokenCounts

# JSON has no infinity; OpenAI reports an impossible token with this.
_LOWEST_LOGPROB = -9999.0


class SamplingKernels(Protocol):
    """drawing.py has these in torch, and says what they do. The CPU's and the GPU's kernels give the same tokens."""

    def adjust(
        self, logits: torch.Tensor, adjustments: Many[Adjustment], counts: torch.Tensor, masks: NDArray[np.int32]
    ) -> None: ...

    def draw(self, logits: torch.Tensor, draws: Many[Draw]) -> torch.Tensor: ...


class Pick(NamedTuple):
    """The token after one position: drawn, or the prompt's own where that is being scored."""

    token: int
    score: Score | None


class _Rules:
    """What each row of a step's logits asks for."""

    def __init__(self, spans: list[Span], counts: TokenCounts) -> None:
        self.draws: list[Draw] = []
        self.adjustments: list[Adjustment] = []
        self.masks: list[bytes] = []
        self.biases: dict[int, dict[int, float]] = {}
        # Rows that only score a token of the prompt, and that token.
        self.known: dict[int, int] = {}
        # Rows of a sequence that was aborted after its step had been launched.
        self.unwanted: list[int] = []
        # The rows to score, and how many alternatives each wants.
        self.scored: dict[int, int] = {}
        for span in spans:
            for position in span.wanted:
                self._add(span, position, counts)

    def _add(self, span: Span, position: int, counts: TokenCounts) -> None:
        sequence, request, row = span.sequence, span.sequence.request, len(self.draws)
        sampling, token_number = request.sampling, position + 1 - len(request.prompt)
        if sequence.is_aborted:
            self.unwanted.append(row)
            self.draws.append(GREEDY)
            return
        if request.logprobs is not None:
            self.scored[row] = request.logprobs
        if token_number < 0:
            self.known[row] = request.prompt[position + 1]
            self.draws.append(GREEDY)
            return
        self.draws.append(Draw.of(sampling, request.seed, token_number))
        if sampling.logit_bias:
            self.biases[row] = sampling.logit_bias
        repetition = sampling.repetition_penalty
        frequency, presence = sampling.frequency_penalty, sampling.presence_penalty
        is_penalized = sampling.is_penalized
        if is_penalized or request.constraint:
            draft, mask = span.draft[: position + 1 - span.end], NONE
            if request.constraint:
                mask = len(self.masks)
                self.masks.append(request.constraint.allowed_bits(draft))
            counted = counts.row_for(sequence, draft) if is_penalized else NONE
            self.adjustments.append(Adjustment(row, counted, mask, repetition, frequency, presence))


class Drawn:
    """A step's tokens, which the device may still be drawing."""

    def __init__(self, tokens: torch.Tensor, logprobs: torch.Tensor | None, rules: _Rules) -> None:
        self.tokens, self._rules = tokens, rules
        if logprobs is None:
            self._download = Download(tokens)
            return
        rows, known = upload(np.array([(row, rules.known.get(row, -1)) for row in rules.scored]), tokens.device).T
        own = logprobs.gather(1, known.where(known >= 0, tokens[rows].clamp(min=0))[:, None]).flatten()
        self._download = Download(tokens, own, *logprobs.topk(min(max(rules.scored.values()), logprobs.shape[1])))

    def collect(self) -> list[Pick]:
        """One pick for each wanted position of each span."""
        tokens, *scores = self._download.wait()
        for row in self._rules.unwanted:
            tokens[row] = 0
        if NO_TOKEN in tokens:
            raise FloatingPointError("the model's logits are not finite")
        for row, token in self._rules.known.items():
            tokens[row] = token
        found = {
            row: Score(own, list(zip(ids[:count], values[:count], strict=True)))
            for (row, count), own, values, ids in zip(self._rules.scored.items(), *scores, strict=True)
        }
        return [Pick(token, found.get(row)) for row, token in enumerate(tokens)]


class Sampler:
    def __init__(self, kernels: SamplingKernels) -> None:
        self._kernels, self._counts = kernels, TokenCounts()

    def launch(self, logits: torch.Tensor, spans: list[Span]) -> Drawn:
        """Overwrites the logits. Scores are the model's own, before bias and penalties."""
        try:
            rules = _Rules(spans, self._counts)
            counts = self._counts.update(logits)
        except Exception:
            self._counts = TokenCounts()  # The counts may be half updated, so the next step rebuilds them.
            raise
        logprobs = None
        if rules.scored:
            rows = upload(np.array(list(rules.scored)), logits.device)
            logprobs = logits[rows].log_softmax(dim=-1).clamp_(min=_LOWEST_LOGPROB)
        if rules.adjustments:
            words = -(-logits.shape[1] // 32)
            masks = np.array([np.frombuffer(mask, np.int32, words) for mask in rules.masks], np.int32)
            self._kernels.adjust(logits, rules.adjustments, counts, masks.reshape(-1, words))
        if rules.biases:
            _add_biases(logits, rules.biases)
        return Drawn(self._kernels.draw(logits, rules.draws), logprobs, rules)

    def forget(self, sequence: Sequence) -> None:
        self._counts.forget(sequence)


def _add_biases(logits: torch.Tensor, biases: dict[int, dict[int, float]]) -> None:
    rows = np.repeat(list(biases), [len(bias) for bias in biases.values()])
    tokens = np.array([token for bias in biases.values() for token in bias])
    if tokens.min() < 0 or tokens.max() >= logits.shape[1]:  # On a GPU, a bad index would end every request.
        raise IndexError("logit_bias names a token that is not in the vocabulary")
    values = np.array([value for bias in biases.values() for value in bias.values()], np.float32)
    logits[upload(rows, logits.device), upload(tokens, logits.device)] += upload(values, logits.device)


def advance(span: Span, picks: list[Pick]) -> Output:
    """Append a step's tokens and scores to the span's sequence, and return them as its output."""
    sequence = span.sequence
    output = Output(sequence.request.id, [], cached_tokens=sequence.num_cached or 0)
    sequence.num_computed, sequence.pending_row = span.end, None
    if sequence.is_scoring_prompt:
        num_in_prompt = min(len(picks), len(sequence.tokens) - 1 - span.wanted.start)
        sequence.prompt_scores += [pick.score for pick in picks[:num_in_prompt] if pick.score]
        picks = picks[num_in_prompt:]
        if picks:
            sequence.is_scoring_prompt = False
            output.prompt_scores = sequence.prompt_scores

    # A draft token is accepted only if the sampler drew that same token, so speculation never changes the output.
    accepted = 0
    while accepted < len(span.draft) and picks[accepted].token == span.draft[accepted]:
        accepted += 1
    if span.draft:
        sequence.lookup.learn(len(span.draft), accepted)
    for token, score in picks[: accepted + 1]:
        output.tokens.append(token)
        if score:
            output.scores.append(score)
    sequence.tokens += output.tokens
    sequence.num_computed += accepted
    return output
