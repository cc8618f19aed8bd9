"""The pooling engine, for embeddings and reranking. A step runs texts of like length together, whoever sent them."""

import dataclasses
from collections.abc import Hashable
from inspect import signature
from itertools import islice
from typing import Any

import torch

from worker.engine.bridge.lora import Adapters
from worker.engine.bridge.model import LayerCount
from worker.engine.pooling.heads import EmbeddingHead, ScoreHead
from worker.engine.protocol import Engine, EngineInfo, Output, Request
from worker.loading.weights import input_device

_LOOK_AHEAD = 512
_MOST_PADDING = 0.15


class PoolingEngine(Engine):
    def __init__(
        self, info: EngineInfo, model: Any, head: EmbeddingHead | ScoreHead, adapters: Adapters, budget: int
    ) -> None:
        self._model, self._head, self._adapters, self._budget = model, head, adapters, budget
        self._device = input_device(model)
        self._padding = getattr(model.config, "pad_token_id", None) or 0
        self._takes_types = "token_type_ids" in signature(model.forward).parameters
        self._layers = LayerCount(model)
        self._waiting: dict[Hashable, Request] = {}
        self.info = dataclasses.replace(info, dimensions=self.run([Request(None, [0])]).shape[1])

    @property
    def progress(self) -> int:
        return self._layers.count

    def add(self, request: Request) -> None:
        self._waiting[request.id] = request

    def abort(self, request_id: Hashable) -> None:
        self._waiting.pop(request_id, None)

    def step(self) -> list[Output]:
        batch, outputs = self._next_batch(), []
        for request, whole in zip(batch, self.run(batch), strict=True):
            vector = self._head.finish(whole, request)
            outputs.append(Output(request.id, [], vector=vector.numpy().astype("<f4").tobytes()))
            del self._waiting[request.id]
        return outputs

    @torch.inference_mode()
    def run(self, batch: list[Request]) -> torch.Tensor:
        longest = max(len(request.prompt) for request in batch)

        def padded(rows: list[list[int]], filler: int = 0) -> torch.Tensor:
            return torch.tensor([row + [filler] * (longest - len(row)) for row in rows], device=self._device)

        mask = padded([[1] * len(request.prompt) for request in batch])
        inputs = {"input_ids": padded([request.prompt for request in batch], self._padding), "attention_mask": mask}
        if self._takes_types and getattr(self._model.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = padded([request.token_types for request in batch])
        self._adapters.use(batch[0].adapter)
        vectors = self._head(self._model(**inputs), mask)
        if not vectors.isfinite().all():
            raise FloatingPointError("the model's output is not finite")
        return vectors

    def _next_batch(self) -> list[Request]:
        """The oldest text, with those nearest to it in length."""
        oldest, *others = islice(self._waiting.values(), _LOOK_AHEAD)
        batch, longest, total = [oldest], len(oldest.prompt), len(oldest.prompt)
        for request in sorted(others, key=lambda other: abs(len(other.prompt) - len(oldest.prompt))):
            if request.adapter == oldest.adapter:
                longest, total = max(longest, len(request.prompt)), total + len(request.prompt)
                size = longest * (len(batch) + 1)
                # In a small batch padding is free: the step's cost is then that of reading the weights.
                if size > self._budget or size - total > max(_MOST_PADDING * size, self._budget / 32):
                    break
                batch.append(request)
        return batch
