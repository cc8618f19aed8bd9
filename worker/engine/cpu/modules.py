"""Puts prepacked weights inside a stock transformers model, for the architectures that fused.py does not know."""

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from worker.engine.cpu.packing import PackedMatrix, Packer
from worker.engine.quantized.experts import StackedExperts, experts_in, projections_of
from worker.engine.quantized.modules import stack_experts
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


def pack_modules(model: PreTrainedModel, packer: Packer) -> None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = type(embedding) is nn.Embedding and head is not None and embedding.weight is head.weight
    for name, experts in experts_in(model).items():
        dtype = experts.down_proj.dtype
        for slot in stack_experts(model, name, projections_of(experts)):
            weight = slot.matrix.read(slice(0, slot.matrix.shape[0]))
            assert isinstance(weight, torch.Tensor)
            slot.hold(PackedWeight(packer.pack(weight).packed, packer, dtype))
    tall = {one for module in model.modules() if isinstance(module, StackedExperts) for one in module.children()}
    for name in [name for name, one in model.named_modules() if type(one) in (nn.Linear, Conv1D) and one not in tall]:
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
