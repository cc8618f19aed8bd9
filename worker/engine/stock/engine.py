"""Sequences are run round-robin, a token each, so replies stream side by side but are never batched.

Their caches share a budget. The oldest go first, and those that do not fit wait, or are preempted and later recomputed.
"""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from transformers import GenerationConfig

from worker.engine.batching.sequence import Sequence, Span
from worker.engine.bridge.lora import Adapters
from worker.engine.bridge.model import LayerCount
from worker.engine.protocol import Engine, EngineInfo, Output, Request, Score
from worker.engine.sampling import drawing
from worker.engine.sampling.sampler import Sampler, advance
from worker.engine.stock.decoding import Decoding


class Budget(NamedTuple):
    """In bytes, or by default in tokens."""

    total: float = math.inf
    per_token: float = 1
    per_sequence: float = 0

    def cost(self, num_tokens: int) -> float:
        return self.per_sequence + self.per_token * num_tokens


class _ReadPrompt(NamedTuple):
    """The state just after a prompt, from which each of its choices is forked."""

    prompt: list[int]
    decoding: Decoding
    scores: list[Score]


class StockEngine(Engine):
    def __init__(self, info: EngineInfo, model: Any, adapters: Adapters, decoder_start: list[int]) -> None:
        """`decoder_start` is what the reply of a model with an encoder begins with."""
        self.info = info
        self.budget = Budget()
        self.forks_prompts = False
        self._model, self._adapters, self._decoder_start = model, adapters, decoder_start
        # Ours is the only sampler, and a static cache would be shared between sequences.
        model.generation_config = GenerationConfig(decoder_start_token_id=next(iter(decoder_start), None))
        self._layers = LayerCount(model)
        self._sampler = Sampler(drawing)
        self._sequences: dict[Hashable, Sequence] = {}
        self._decodings: dict[Hashable, Decoding] = {}
        # By the identity of the prompt's list, which only one job's choices share.
        self._prompts: dict[int, _ReadPrompt] = {}
        self._is_starved = False

    @property
    def progress(self) -> int:
        return self._layers.count

    @property
    def is_starved(self) -> bool:
        return self._is_starved

    def add(self, request: Request) -> None:
        self._sequences[request.id] = Sequence(request)

    def abort(self, request_id: Hashable) -> None:
        if sequence := self._sequences.pop(request_id, None):
            self._sampler.forget(sequence)
        self._decodings.pop(request_id, None)
        self._is_starved &= len(self._sequences) > len(self._decodings)

    @torch.inference_mode()
    def step(self) -> list[Output]:
        return [self._advance(sequence) for sequence in self._schedule()]

    @torch.inference_mode()
    def can_interleave(self, tokens: list[int]) -> bool:
        """Whether two sequences can run at once. A few classes keep a sequence's state in the model itself."""
        expected, decoding = _logits_after(self._read(tokens), tokens[0]), self._read(tokens)
        self._read(tokens[:0:-1])
        return torch.allclose(expected, _logits_after(decoding, tokens[0]), atol=1e-2, rtol=1e-2)

    @torch.inference_mode()
    def can_fork(self, tokens: list[int]) -> bool:
        """Whether a copy of a sequence's state goes on as the original does, and apart from it."""
        decoding = self._read(tokens)
        try:
            fork = decoding.fork()
            return torch.allclose(_logits_after(decoding, tokens[0]), _logits_after(fork, tokens[0]), atol=1e-4)
        except Exception:  # A model's own class of cache need not be one that can be copied.
            return False

    @torch.inference_mode()
    def measure(self, tokens: list[int]) -> tuple[float, float]:
        """The bytes that a sequence takes for each token, and apart from its tokens."""
        half = tokens[: len(tokens) // 2]
        short, long = self._read(half).num_bytes, self._read(tokens).num_bytes
        per_token = max(long - short, 0) / (len(tokens) - len(half))
        return per_token, max(long - per_token * len(tokens), 0)

    def _read(self, tokens: list[int]) -> Decoding:
        return Decoding(self._model, Request(None, tokens), self._decoder_start)

    def _schedule(self) -> list[Sequence]:
        """The oldest always runs, so that whatever fits the context is served."""
        in_use = {id(sequence.request.prompt) for sequence in self._sequences.values()}
        self._prompts = {key: read for key, read in self._prompts.items() if key in in_use}
        room = self.budget.total - sum(self.budget.cost(len(read.prompt)) for read in self._prompts.values())
        scheduled: list[Sequence] = []
        is_starved = False
        for request_id, sequence in self._sequences.items():
            room -= self.budget.cost(len(sequence.tokens))
            if self._will_be_kept(sequence):
                room -= self.budget.cost(len(sequence.tokens))
            if scheduled and room < 0:
                is_starved = True
                self._decodings.pop(request_id, None)
                continue
            scheduled.append(sequence)
            # One new prompt at a time, so that a burst does not hold up the replies that are running.
            if request_id not in self._decodings or len(scheduled) == self.info.capacity:
                break
        self._is_starved = is_starved
        return scheduled

    def _will_be_kept(self, sequence: Sequence) -> bool:
        request = sequence.request
        is_wanted = self.forks_prompts and request.shares_prompt and id(request.prompt) not in self._prompts
        is_affordable = 2 * self.budget.cost(len(request.prompt)) <= self.budget.total
        return is_wanted and is_affordable and len(sequence.tokens) == len(request.prompt)

    def _advance(self, sequence: Sequence) -> Output:
        request, will_be_kept = sequence.request, self._will_be_kept(sequence)
        self._adapters.use(request.adapter)
        if decoding := self._decodings.get(request.id):
            decoding.push(sequence.tokens[-1])
        else:
            decoding = self._decodings[request.id] = self._start(sequence)
        span = Span(sequence, sequence.num_computed, len(sequence.tokens))
        wanted = decoding.logits[-len(span.wanted) :].to(torch.float32, copy=True)
        decoding.forget_prompt_logits()
        output = advance(span, self._sampler.launch(wanted, [span]).collect())
        if will_be_kept:
            self._prompts[id(request.prompt)] = _ReadPrompt(request.prompt, decoding.fork(), sequence.prompt_scores)
        return output

    def _start(self, sequence: Sequence) -> Decoding:
        request = sequence.request
        output = sequence.tokens[len(request.prompt) :]
        if not output and (read := self._prompts.get(id(request.prompt))):
            sequence.prompt_scores = list(read.scores)
            return read.decoding.fork()
        so_far = dataclasses.replace(request, output=output, score_prompt=sequence.is_scoring_prompt)
        return Decoding(self._model, so_far, self._decoder_start)


def _logits_after(decoding: Decoding, token: int) -> torch.Tensor:
    decoding.push(token)
    return decoding.logits
