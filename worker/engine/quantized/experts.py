"""A layer's experts as three tall matrices, each of which holds one expert's rows after another's."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from shared.errors import FatalError
from worker.engine.quantized.blocks import LazyMatrix, stacked
from worker.engine.quantized.layout import widen_into
from worker.engine.quantized.weight import PackedWeight

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
# Most checkpoints have a linear layer for each projection of each expert. Mixtral's are named in another way.
_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj|w1|w2|w3)\.weight")
_MIXTRAL = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


class Projection(NamedTuple):
    # [experts x outputs, inputs]
    matrix: LazyMatrix
    # [experts x outputs]
    bias: torch.Tensor | None = None


class StackedExperts(nn.Module):
    """Stands in for transformers' module of experts. Its children await their weights, and only hold them."""

    gate_proj: nn.Linear
    up_proj: nn.Linear
    down_proj: nn.Linear

    def __init__(self, experts: Any, projections: dict[str, Projection]) -> None:
        """`experts` gives up its weights. Only its gate function is kept."""
        super().__init__()
        self.num_experts, self._is_concatenated = len(experts.down_proj), experts.is_concatenated
        self._activate: Callable[[torch.Tensor], torch.Tensor] = experts._apply_gate
        for name, _ in list(experts.named_parameters(recurse=False)):
            delattr(experts, name)
        for name, (matrix, bias) in projections.items():
            linear = nn.Linear(matrix.shape[1], matrix.shape[0], bias=False, device="meta")
            if bias is not None:
                linear.bias = nn.Parameter(bias, requires_grad=False)
            self.add_module(name, linear)

    def forward(self, x: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> torch.Tensor:
        out = torch.zeros(x.shape, device=x.device)
        for expert in top_k_index.unique().tolist():
            rows, ranks = torch.where(top_k_index == expert)
            own = x[rows]
            halves = [self._project(linear, expert, own) for linear in (self.gate_proj, self.up_proj)]
            result = self._project(self.down_proj, expert, self._activate(_joined(halves, self._is_concatenated)))
            out.index_add_(0, rows, result.float() * top_k_weights[rows, ranks, None])
        return out.to(x.dtype)

    def _project(self, linear: nn.Linear, expert: int, x: torch.Tensor) -> torch.Tensor:
        outputs = linear.out_features // self.num_experts
        start, stop = expert * outputs, (expert + 1) * outputs
        if isinstance(weight := linear.weight, PackedWeight):
            out = weight.multiply_rows(x, start, stop)
        else:
            out = x.to(weight.dtype) @ weight[start:stop].T
        return out if linear.bias is None else (out + linear.bias[start:stop]).to(out.dtype)


def experts_in(model: nn.Module) -> dict[str, Any]:
    """The modules that follow transformers' interface for experts, and that StackedExperts can replace."""
    return {name: module for name, module in model.named_modules() if _can_stack(module)}


def projections_of(experts: Any) -> dict[str, Projection]:
    """The weights of one of transformers' modules. They are not copied."""
    matrices = [stacked(list(map(LazyMatrix.of_floats, one))) for one in _views(experts)]
    biases = [one.flatten() for one in _views(experts, "_bias")] if experts.has_bias else [None] * len(matrices)
    return dict(zip(PROJECTIONS, map(Projection, matrices, biases), strict=True))


def give_projections(experts: Any, projections: dict[str, Projection]) -> None:
    """The other way: writes these weights, unpacked, into the parameters of one of transformers' modules."""
    for number, kind in enumerate(PROJECTIONS):
        matrix, bias = projections[kind]
        for expert, weight in enumerate(_views(experts)[number]):
            widen_into(weight, matrix, expert * len(weight))
        if bias is not None and experts.has_bias:
            _views(experts, "_bias")[number].copy_(bias.view(len(experts.down_proj), -1))


def take_projections(tensors: dict[str, Any], name: str, experts: Any) -> dict[str, Projection]:
    """Removes from a checkpoint's `tensors` the tall matrices, and biases, that it has for the module of this name."""
    projections, (count, *sizes) = {}, experts.down_proj.shape
    width, inner = reversed(sizes) if experts.is_transposed else sizes
    for kind in PROJECTIONS:
        shape = (count * width, inner) if kind == "down_proj" else (count * inner, width)
        matrix, bias = (tensors.pop(f"{name}.{kind}.{part}", None) for part in ("weight", "bias"))
        if matrix is None or (bias is None and experts.has_bias):
            raise FatalError(f"The checkpoint lacks some of the model's weights, such as those of {name}.{kind}.")
        if matrix.shape != shape or (bias is not None and bias.shape != shape[:1]):
            raise FatalError(f"The checkpoint's {name}.{kind} does not have the shape that its config.json gives.")
        projections[kind] = Projection(matrix, bias)
    return projections


def with_experts_stacked(tensors: dict[str, Any], meta_model: nn.Module) -> dict[str, Any]:
    """Puts tall matrices in place of a checkpoint's separate experts, which transformers would join in memory."""
    tensors, modules = dict(tensors), experts_in(meta_model)
    for module, experts in modules.items():  # Qwen3-VL's are saved transposed, and transformers would copy those too.
        for name, weight in experts.named_parameters(prefix=module):
            if name in tensors and weight.ndim == 3 and weight.shape != tensors[name].shape == weight.mT.shape:
                tensors[name] = tensors[name].mT
    found: dict[str, dict[int, str]] = defaultdict(dict)
    for parts in filter(None, map(_ONE_EXPERT.fullmatch, tensors)):
        renamed = parts[1].replace(".block_sparse_moe.", ".mlp.").replace(".language_model.", ".")
        if (module := parts[1] if parts[1] in modules else renamed) in modules:
            found[f"{module}.{_MIXTRAL.get(parts[3], parts[3])}"][int(parts[2])] = parts[0]
    for projection, names in found.items():
        if missing := set(range(len(names))) - names.keys():
            raise FatalError(f"The checkpoint lacks expert {min(missing)} of {projection}.")
        weights = [tensors.pop(name) for _, name in sorted(names.items())]
        if len({one.shape for one in weights}) > 1 or len(weights[0].shape) != 2:
            raise FatalError(f"The checkpoint's {projection} does not have the shape that its config.json gives.")
        matrices = [one if isinstance(one, LazyMatrix) else LazyMatrix.of_floats(one) for one in weights]
        tensors[f"{projection}.weight"] = stacked(matrices)
    return tensors


def _views(experts: Any, suffix: str = "") -> list[torch.Tensor]:
    """Each projection in one of transformers' modules: [expert, output, input], or for `_bias` [expert, output]."""
    both, down = (getattr(experts, name + suffix).detach() for name in ("gate_up_proj", "down_proj"))
    if experts.is_transposed and not suffix:
        both, down = both.mT, down.mT
    return [*(both.chunk(2, dim=1) if experts.is_concatenated else (both[:, ::2], both[:, 1::2])), down]


def _joined(halves: list[torch.Tensor], is_concatenated: bool) -> torch.Tensor:
    """The gate's outputs and the up projection's, in dimension 1: one run after the other, or else alternating."""
    return torch.stack(halves, dim=1 if is_concatenated else 2).flatten(1, 2)


def _can_stack(module: Any) -> bool:
    weights = [getattr(module, name, None) for name in ("gate_up_proj", "down_proj")]
    return (
        getattr(module, "has_gate", False)
        and not getattr(module, "has_post_expert_norm", False)
        and all(type(weight) is nn.Parameter and weight.ndim == 3 for weight in weights)
        and all(size % 2 == 0 for weight in weights if weight is not None for size in weight.shape[1:])
    )
