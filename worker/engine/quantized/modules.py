"""Finds the modules of a transformers model whose weights are to be packed, and puts packed weights in them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from worker.engine.protocol import UnsupportedError
from worker.engine.quantized.blocks import FLOAT_NAMES, LazyMatrix
from worker.engine.quantized.experts import (
    PROJECTIONS,
    Projection,
    StackedExperts,
    experts_in,
    give_projections,
    projections_of,
    take_projections,
)
from worker.engine.quantized.layout import Packed, widen_into
from worker.engine.quantized.rounding import format_for, rounded
from worker.engine.quantized.weight import PackedWeight, Products
from worker.loading.config import is_multimodal

# Small layers whose results are a choice, a score or a rate of decay, which rounding would change.
_DECIDING = re.compile(r"(^|\.)(gate|router|classifier|score|shared_expert_gate|in_proj_a|in_proj_b)(\.|$)")
_LARGE = 2**18


class Slot(NamedTuple):
    # More than one if they are tied.
    modules: list[nn.Module]
    matrix: LazyMatrix

    def hold(self, weight: PackedWeight) -> None:
        for module in self.modules:
            del module.weight  # No longer a parameter, so nothing that moves or casts the model will widen it.
            module.weight = weight


class StandIns:
    """transformers loads only tensors. So each LazyMatrix is given to it as a tensor that takes no memory, and is found
    again by that tensor's address, under whatever name transformers has put it."""

    def __init__(
        self, tensors: dict[str, Any], meta_model: nn.Module, dtype: torch.dtype, *, packs_floats: bool
    ) -> None:
        self.tensors, self._dtype = dict(tensors), dtype
        self._matrices: dict[int, LazyMatrix] = {}
        self._packs_floats = packs_floats
        # The parameters that `slots` has made, which are in memory of their own.
        self.widened: set[torch.Tensor] = set()
        # A checkpoint gives a layer's experts as `<module>.gate_proj.weight` and so on, if it has stacked them.
        self._experts: dict[str, dict[str, Projection]] = {}
        for name, experts in experts_in(meta_model).items():
            if any(f"{name}.{kind}.weight" in tensors for kind in PROJECTIONS):
                self._experts[name] = take_projections(self.tensors, name, experts)
                for own_name, weight in experts.named_parameters(prefix=name, recurse=False):
                    self.tensors[own_name] = torch.zeros(1, dtype=dtype).expand(weight.shape)
        if any(name.endswith(".experts.down_proj.weight") for name in self.tensors):
            raise UnsupportedError("transformers keeps its experts in a form that cannot be packed")
        packable = {f"{name}.weight" for name, module in meta_model.named_modules() if _takes_packed(module)}
        for name, value in list(self.tensors.items()):
            if packs_floats and name in packable and _is_large(value):
                value = LazyMatrix.of_floats(value)  # Loading would otherwise convert it to `dtype`.
            if isinstance(value, LazyMatrix):
                self.tensors[name] = torch.full((1,), torch.nan, dtype=dtype).expand(value.shape)
                self._matrices[self.tensors[name].data_ptr()] = value

    def slots(self, model: nn.Module, device: torch.device) -> list[Slot]:
        """The matrices that are not to be packed get no slot. They become plain parameters on `device` at once."""
        owners: dict[LazyMatrix, list[nn.Module]] = defaultdict(list)
        for name, weight in model.named_parameters(remove_duplicate=False):
            matrix, module = self._matrices.get(weight.data_ptr()), model.get_submodule(name.rpartition(".")[0])
            if matrix and weight.shape == matrix.shape:
                owners[matrix].append(module)
            elif weight.numel() and weight[(0,) * weight.ndim].isnan():
                raise UnsupportedError(f"transformers rearranges its {name}, which cannot be done to packed weights")
        slots = []
        for matrix, modules in owners.items():
            if all(map(_takes_packed, modules)) and self._packs(matrix):
                slots.append(Slot(list(dict.fromkeys(modules)), matrix))
                continue
            whole = self._whole(matrix, device)
            for module in modules:
                for name, weight in list(module.named_parameters(recurse=False)):
                    if self._matrices.get(weight.data_ptr()) is matrix:
                        setattr(module, name, whole)
        for name, own in list(self._experts.items()):
            if not any(self._packs(one.matrix) for one in own.values()):
                experts = model.get_submodule(name)
                for own_name, weight in list(experts.named_parameters(recurse=False)):
                    setattr(experts, own_name, self._empty(weight.shape, device))
                give_projections(experts, self._experts.pop(name))
        for slot in self.slots_of_experts(model):
            if self._packs(slot.matrix):
                slots.append(slot)
            else:
                slot.modules[0].weight = self._whole(slot.matrix, device)
        return slots

    def slots_of_experts(self, model: nn.Module) -> list[Slot]:
        return [slot for name, own in self._experts.items() for slot in stack_experts(model, name, own)]

    def _packs(self, matrix: LazyMatrix) -> bool:
        return self._packs_floats or not isinstance(matrix.format, torch.dtype)

    def _whole(self, matrix: LazyMatrix, device: torch.device) -> nn.Parameter:
        widen_into(whole := self._empty(matrix.shape, device), matrix)
        return whole

    def _empty(self, shape: tuple[int, ...], device: torch.device) -> nn.Parameter:
        weight = nn.Parameter(torch.empty(shape, dtype=self._dtype, device=device), requires_grad=False)
        self.widened.add(weight)
        return weight


def stack_experts(model: nn.Module, name: str, projections: dict[str, Projection]) -> list[Slot]:
    """Replaces the module of experts that has this name. The new one runs once its slots are filled."""
    model.set_submodule(name, experts := StackedExperts(model.get_submodule(name), projections))
    return [Slot([experts.get_submodule(kind)], projection.matrix) for kind, projection in projections.items()]


def slots_to_round(model: Any, quantize: str, of_experts: Sequence[Slot] = ()) -> list[Slot]:
    """For --quantize: the language model's linear layers, experts, embeddings and output layer. `of_experts` are the
    slots of any experts that have been stacked already."""
    within = model.get_decoder() if is_multimodal(model.config) else model
    for name, module in list(within.named_modules()):
        if type(module) is Conv1D:
            within.set_submodule(name, _as_linear(module))
    of_experts = list(of_experts)
    for name, experts in experts_in(within).items():
        of_experts += stack_experts(within, name, projections_of(experts))
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    ends += [one for name, one in within.named_modules() if name.endswith("embed_tokens_per_layer")]
    vocabularies = {id(module.weight) for module in ends if _takes_packed(module)}
    linears = (one for name, one in within.named_modules() if isinstance(one, nn.Linear) and not _DECIDING.search(name))
    chosen = vocabularies | {id(module.weight) for module in linears}
    chosen -= {id(slot.modules[0].weight) for slot in of_experts}
    # Rounding costs the most in these, for their size.
    values = (one for name, one in within.named_modules() if name.endswith(".v_proj") and _takes_packed(one))
    sensitive = vocabularies | {id(module.weight) for module in values}
    owners: dict[int, list[Any]] = defaultdict(list)
    for module in model.modules():
        if _takes_packed(module) and id(module.weight) in chosen:
            owners[id(module.weight)].append(module)
    slots = []
    for identity, modules in owners.items():
        weight = modules[0].weight.detach()
        form = format_for(quantize, weight.shape[1], is_sensitive=identity in sensitive)
        slots.append(Slot(modules, rounded(weight, form)))
    return slots + [Slot(own, rounded(matrix, format_for(quantize, matrix.shape[1]))) for own, matrix in of_experts]


def fill(slots: list[Slot], packed: list[Packed], products: Products, dtype: torch.dtype) -> None:
    """Raises UnsupportedError if the kernels give other results than torch, for any of the formats."""
    checked = set()
    for slot, own in zip(slots, packed, strict=True):
        if (kind := (own.format, own.order is None)) not in checked:
            _verify(slot.matrix, own, products, dtype)
            checked.add(kind)
        slot.hold(PackedWeight(own, products, dtype))


def _verify(matrix: LazyMatrix, packed: Packed, products: Products, dtype: torch.dtype) -> None:
    """The check of the whole model cannot see a fault here, since both of its sides use these kernels."""
    first, device = packed.rows(0, 2 * packed.panel), packed.data.device
    kernel, weights = products.kernel_for(first), matrix.floats(slice(0, first.shape[0]))
    x = torch.randn(5, matrix.shape[1], generator=torch.Generator().manual_seed(0)).to(dtype)
    rows = kernel.embed(torch.arange(len(weights), device=device))
    for found, expected in ((kernel.linear(x.to(device)), x.float() @ weights.T), (rows, weights)):
        if not (found.float().cpu() - expected).norm() <= 0.04 * expected.norm():
            name = FLOAT_NAMES[packed.format] if isinstance(packed.format, torch.dtype) else packed.format.name
            raise UnsupportedError(f"its {name} weights are not finite, or the kernels misread them")


def _takes_packed(module: Any) -> bool:
    return isinstance(module, nn.Linear | nn.Embedding)


def _is_large(value: Any) -> bool:
    is_plain = isinstance(value, torch.Tensor) and value.dtype in FLOAT_NAMES
    return is_plain and value.ndim == 2 and value.shape[1] % 2 == 0 and value.numel() >= _LARGE


def _as_linear(layer: Conv1D) -> nn.Linear:
    linear = nn.Linear(layer.nx, layer.nf, device="meta")
    linear.weight, linear.bias = nn.Parameter(layer.weight.T, requires_grad=False), layer.bias
    return linear
