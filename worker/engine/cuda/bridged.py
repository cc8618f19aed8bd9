"""Runs a model that has no DecoderSpec as transformers' own class, with the Triton attention."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from worker.engine.bridge.lora import Adapters
from worker.engine.bridge.model import BridgedModel
from worker.engine.cuda.attention import TritonAttention
from worker.engine.cuda.graphs import MAX_TOKENS
from worker.engine.cuda.kernels.launch import gpu_of
from worker.engine.cuda.model import Forward, Step
from worker.engine.quantized.experts import StackedExperts


class TritonBridge(Forward):
    def __init__(self, model: Any, attention: TritonAttention, adapters: Adapters) -> None:
        self.attention, self.vocab_size = attention, model.config.vocab_size
        self._model, self._adapters, self._bridge = model, adapters, BridgedModel(model, attention, adapters)
        experts = [module for module in model.modules() if _has_plain_experts(module)]
        # torch's grouped product syncs with the host, which a graph forbids, except in bfloat16 on these GPUs.
        is_grouped = gpu_of(attention.device).capability // 10 in (9, 10) and attention.dtype == torch.bfloat16
        self._copies_experts = bool(experts) and not is_grouped
        self.max_graph_tokens = MAX_TOKENS
        if self._copies_experts:
            # A graph then gathers each token's expert weights, which is worthwhile only for a few tokens.
            self.max_graph_tokens = max(len(experts[0].down_proj) // (2 * model.config.num_experts_per_tok), 1)
        if any(isinstance(module, StackedExperts) for module in model.modules()):
            self.max_graph_tokens = 0  # They ask the host which experts a step uses.

    @property
    def progress(self) -> int:
        return self._bridge.progress

    def run(self, step: Step, logits: torch.Tensor, *, is_graph: bool) -> None:
        self._adapters.use_numbers(step.adapters)
        with self._experts_that_never_wait() if is_graph and self._copies_experts else nullcontext():
            tokens, attend = self._bridge.embed(step.ids.long(), step.embeddings), self.attention.over(step.plan)
            logits.copy_(self._bridge.run(tokens, step.positions.long(), step.wanted, attend))

    @contextmanager
    def _experts_that_never_wait(self) -> Iterator[None]:
        """Pin the experts' routine. transformers may choose one that waits for the GPU, or switch after the warm-up."""
        chosen = self._model.get_experts_implementation()
        self._model.set_experts_implementation("batched_mm")
        try:
            yield
        finally:
            self._model.set_experts_implementation(chosen)


def _has_plain_experts(module: Any) -> bool:
    """As transformers' experts interface lays them out. Its FP8 experts have a kernel of their own."""
    weights = getattr(module, "down_proj", None)
    return hasattr(module, "has_gate") and isinstance(weights, torch.Tensor) and weights.dtype.itemsize > 1
