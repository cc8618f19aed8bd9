"""The stock engine: any model that transformers can generate with, on its own forward pass and its own cache.

Sequences are run round-robin, a token each, so replies stream side by side but are never batched.
"""

from collections.abc import Generator, Hashable
from inspect import signature
from itertools import islice
from typing import Any

import torch
from transformers import GenerationConfig

from worker.engine.batching.sequence import Sequence, Span
from worker.engine.bridge.lora import Adapters
from worker.engine.bridge.model import LayerCount
from worker.engine.protocol import Engine, EngineInfo, Output, Request
from worker.engine.sampling import drawing
from worker.engine.sampling.sampler import Sampler, advance
from worker.loading.weights import input_device

# Gives the logits for the next token, and is then sent that token.
Steps = Generator[torch.Tensor, int, None]


class StockEngine(Engine):
    def __init__(self, info: EngineInfo, model: Any, adapters: Adapters, decoder_start: list[int]) -> None:
        """`decoder_start` is what the reply of a model with an encoder begins with."""
        self.info = info
        self._model, self._adapters, self._decoder_start = model, adapters, decoder_start
        # Ours is the only sampler, and a static cache would be shared between sequences.
        model.generation_config = GenerationConfig(decoder_start_token_id=next(iter(decoder_start), None))
        self._layers = LayerCount(model)
        self._sampler = Sampler(drawing)
        self._sequences: dict[Hashable, Sequence] = {}
        self._steps: dict[Hashable, Steps] = {}

    @property
    def progress(self) -> int:
        return self._layers.count

    def add(self, request: Request) -> None:
        self._sequences[request.id] = Sequence(request)

    def abort(self, request_id: Hashable) -> None:
        if sequence := self._sequences.pop(request_id, None):
            self._sampler.forget(sequence)
        self._steps.pop(request_id, None)

    @torch.inference_mode()
    def step(self) -> list[Output]:
        # One new prompt at a time, so that a burst does not hold up the replies that are running.
        count = min(len(self._steps) + 1, self.info.capacity or len(self._sequences))
        return [self._advance(sequence) for sequence in list(islice(self._sequences.values(), count))]

    @torch.inference_mode()
    def can_interleave(self, tokens: list[int]) -> bool:
        """Whether two sequences can run at once. A few classes keep a sequence's state in the model itself."""

        def second_logits(other: list[int]) -> torch.Tensor:
            steps = self._start(Request(None, tokens))
            next(steps)
            if other:
                next(self._start(Request(None, other)))
            return steps.send(tokens[0])

        return torch.allclose(second_logits([]), second_logits(tokens[:0:-1]), atol=1e-2, rtol=1e-2)

    def _advance(self, sequence: Sequence) -> Output:
        request = sequence.request
        self._adapters.use(request.adapter)
        if steps := self._steps.get(request.id):
            logits = steps.send(sequence.tokens[-1])
        else:
            steps = self._steps[request.id] = self._start(request)
            logits = next(steps)
        span = Span(sequence, sequence.num_computed, len(sequence.tokens))
        wanted = logits[-len(span.wanted) :].to(torch.float32, copy=True)
        return advance(span, self._sampler.launch(wanted, [span]).collect())

    def _start(self, request: Request) -> Steps:
        """transformers prepares cache, positions and encoder as for `generate`, and then calls our loop."""
        model, device = self._model, input_device(self._model)
        tokens = request.prompt if self._decoder_start else request.prompt + request.output
        inputs: dict[str, Any] = {"input_ids": torch.tensor([tokens])}
        if self._decoder_start:
            inputs["decoder_input_ids"] = torch.tensor([self._decoder_start + request.output])
        for name, tensor in (request.images.inputs if request.images else {}).items():
            if tensor.shape[:2] == (1, len(request.prompt)):  # Per-token input: repeat its last value for the reply.
                tensor = tensor[:, torch.arange(len(tokens)).clamp(max=len(request.prompt) - 1)]
            inputs[name] = tensor.to(model.dtype) if tensor.is_floating_point() else tensor
        inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
        if request.score_prompt and "logits_to_keep" in signature(model.forward).parameters:
            inputs["logits_to_keep"] = 0
        steps: Steps = model.generate(**inputs, max_new_tokens=1, use_cache=True, custom_generate=_decode)
        return steps


def _decode(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **state: Any,
) -> Steps:
    outputs = model._prefill(input_ids, generation_config, state)
    while True:
        state = model._update_model_kwargs_for_generation(outputs, state, model.config.is_encoder_decoder)
        token = yield outputs.logits[0]
        input_ids = torch.cat([input_ids, input_ids.new_tensor([[token]])], dim=1)
        inputs = model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **state)
        outputs = model(**inputs, return_dict=True)
