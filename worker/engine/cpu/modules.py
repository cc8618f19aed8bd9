"""Puts prepacked weights inside a stock transformers model, for the architectures that fused.py does not know."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from worker.engine.cpu.packing import PackedMatrix, Packer
from worker.engine.quantized.layout import pack
from worker.engine.quantized.rounding import format_for, rounded
from worker.engine.quantized.weight import PackedWeight


class PackedLinear(nn.Module):
    def __init__(self, matrix: PackedMatrix, out_dtype: torch.dtype) -> None:
        super().__init__()
        self.matrix, self._out_dtype = matrix, out_dtype

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.matrix.linear(x).to(self._out_dtype).contiguous()


class TiedEmbedding(nn.Module):
    """Reads embeddings out of the packed output layer, so that tied weights stay one copy."""

    def __init__(self, head: PackedLinear, dtype: torch.dtype) -> None:
        super().__init__()
        self.matrix, self._dtype = head.matrix, dtype

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.matrix.embed(ids).to(self._dtype)


class PackedExperts(nn.Module):
    """Stands in for a layer's experts, as transformers' experts interface lays them out."""

    def __init__(self, experts: Any, packer: Packer, quantize: str | None) -> None:
        super().__init__()
        self._activate = experts._apply_gate
        self.ups, self.downs = (self._take(experts, one, packer, quantize) for one in ("gate_up_proj", "down_proj"))

    @staticmethod
    def can_replace(module: Any) -> bool:
        weights = [getattr(module, name, None) for name in ("gate_up_proj", "down_proj")]
        return (
            getattr(module, "has_gate", False)
            and not module.has_post_expert_norm
            and all(type(weight) is nn.Parameter and weight.ndim == 3 for weight in weights)
            and all(size % 2 == 0 for weight in weights if weight is not None for size in weight.shape[1:])
        )

    def forward(self, x: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> torch.Tensor:
        out = torch.zeros(x.shape)
        for expert in top_k_index.unique().tolist():
            rows, ranks = torch.where(top_k_index == expert)
            result = self.downs[expert](self._activate(self.ups[expert](x[rows])))
            out.index_add_(0, rows, result * top_k_weights[rows, ranks, None])
        return out.to(x.dtype)

    @staticmethod
    def _take(experts: Any, name: str, packer: Packer, quantize: str | None) -> list[PackedLinear]:
        weights = getattr(experts, name).mT if experts.is_transposed else getattr(experts, name)
        biases = getattr(experts, f"{name}_bias") if experts.has_bias else [None] * len(weights)
        delattr(experts, name)
        if quantize:
            form = format_for(quantize, weights.shape[2])
            weights = [PackedWeight(pack(rounded(one, form), packer.panel), packer, one.dtype) for one in weights]
        return [PackedLinear(packer.pack(*pair), torch.float32) for pair in zip(weights, biases, strict=True)]


def pack_modules(model: PreTrainedModel, packer: Packer, quantize: str | None = None) -> None:
    """`quantize` is for the experts. The other layers were quantised as they were read."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = type(embedding) is nn.Embedding and head is not None and embedding.weight is head.weight
    for name in [name for name, module in model.named_modules() if PackedExperts.can_replace(module)]:
        model.set_submodule(name, PackedExperts(model.get_submodule(name), packer, quantize))
    for name in [name for name, module in model.named_modules() if type(module) in (nn.Linear, Conv1D)]:
        module = model.get_submodule(name)
        assert isinstance(module, nn.Linear | Conv1D)
        weight = module.weight.T if isinstance(module, Conv1D) else module.weight
        if weight.shape[1] % 2 == 0 and weight.dtype in (torch.bfloat16, torch.float32):
            # Logits stay in float32: GPT-2's lie near -100, where bfloat16 has steps of a half.
            out_dtype = torch.float32 if module is model.get_output_embeddings() else weight.dtype
            model.set_submodule(name, PackedLinear(packer.pack(weight, module.bias), out_dtype))
    if is_tied and isinstance(head := model.get_output_embeddings(), PackedLinear):
        model.set_input_embeddings(TiedEmbedding(head, model.dtype))
    # What is left may still point into the checkpoint's file, and would keep all of it mapped.
    for tensor in (*model.parameters(), *model.buffers()):
        if type(tensor) in (nn.Parameter, torch.Tensor):
            tensor.data = tensor.data.clone()
