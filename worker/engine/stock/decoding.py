"""One sequence on transformers' own forward pass and cache."""

import copy
from collections.abc import Iterator
from inspect import signature
from typing import Any

import torch

from worker.engine.protocol import Request
from worker.loading.weights import input_device


class Decoding:
    def __init__(self, model: Any, request: Request, decoder_start: list[int]) -> None:
        """Reads the prompt. transformers prepares cache, positions and encoder as for `generate`, then calls us."""
        self._model = model
        inputs = _inputs(model, request, decoder_start)
        # Later steps only read these, so forks need no copies of them.
        self._constants = {"encoder_outputs", *(request.images.inputs if request.images else ())}
        self._ids, self._state, outputs = model.generate(
            **inputs, max_new_tokens=1, use_cache=True, custom_generate=_prefill
        )
        self._take(outputs)

    def push(self, token: int) -> None:
        self._ids = torch.cat([self._ids, self._ids.new_tensor([[token]])], dim=1)
        inputs = self._model.prepare_inputs_for_generation(self._ids, next_sequence_length=1, **self._state)
        self._take(self._model(**inputs, return_dict=True))

    def forget_prompt_logits(self) -> None:
        """Some models give a row for each token of the prompt, which can be larger than the cache."""
        if len(self.logits) > 1:
            self.logits: torch.Tensor = self.logits[-1:].clone()

    def fork(self) -> "Decoding":
        fork = copy.copy(self)
        changing = {name: value for name, value in self._state.items() if name not in self._constants}
        fork._state = self._state | copy.deepcopy(changing)
        return fork

    @property
    def num_bytes(self) -> int:
        """Of its cache, whatever shape the model gives that."""
        return sum(tensor.nbytes for tensor in _tensors_in(self._state, set()))

    def _take(self, outputs: Any) -> None:
        model = self._model
        self._state = model._update_model_kwargs_for_generation(outputs, self._state, model.config.is_encoder_decoder)
        # The last row is for the next token.
        self.logits = outputs.logits[0]


def _inputs(model: Any, request: Request, decoder_start: list[int]) -> dict[str, Any]:
    tokens = request.prompt if decoder_start else request.prompt + request.output
    inputs: dict[str, Any] = {"input_ids": torch.tensor([tokens])}
    if decoder_start:
        inputs["decoder_input_ids"] = torch.tensor([decoder_start + request.output])
    for name, tensor in (request.images.inputs if request.images else {}).items():
        if tensor.shape[:2] == (1, len(request.prompt)):  # Per-token input: repeat its last value for the reply.
            tensor = tensor[:, torch.arange(len(tokens)).clamp(max=len(request.prompt) - 1)]
        inputs[name] = tensor.to(model.dtype) if tensor.is_floating_point() else tensor
    inputs = {name: tensor.to(input_device(model)) for name, tensor in inputs.items()}
    if request.score_prompt and "logits_to_keep" in signature(model.forward).parameters:
        inputs["logits_to_keep"] = 0
    return inputs


def _prefill(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **state: Any,
) -> tuple[torch.Tensor, dict[str, Any], Any]:
    return input_ids, state, model._prefill(input_ids, generation_config, state)


def _tensors_in(value: Any, seen: set[int]) -> Iterator[torch.Tensor]:
    if id(value) in seen or isinstance(value, type | torch.nn.Module):
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        yield value
        return
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    for part in value if isinstance(value, list | tuple) else fields.values():
        yield from _tensors_in(part, seen)
