"""Packed weights on a GPU."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from worker.engine.cuda.kernels.products import look_up, multiply
from worker.engine.cuda.kernels.widening import PANEL
from worker.engine.quantized.layout import Packed, pack
from worker.engine.quantized.rounding import format_for, rounded
from worker.engine.quantized.weight import PackedWeight


class TritonMatrix:
    def __init__(self, packed: Packed) -> None:
        self.packed = packed

    def linear(self, x: torch.Tensor) -> torch.Tensor:
        out = x.new_empty(*x.shape[:-1], self.packed.shape[0])
        if out.numel():
            self.fill(out.view(-1, out.shape[-1]), x.reshape(-1, x.shape[-1]))
        return out

    def fill(self, out: torch.Tensor, x: torch.Tensor, bias: torch.Tensor | None = None) -> None:
        order = self.packed.order
        multiply(self.packed, x.contiguous() if order is None else x.index_select(1, order), out, bias)

    def embed(self, ids: torch.Tensor) -> torch.Tensor:
        out = ids.new_empty(*ids.shape, self.packed.shape[1], dtype=torch.float32)
        if out.numel():
            look_up(self.packed, ids.contiguous().view(-1), out.view(-1, out.shape[-1]))
        return out


class TritonProducts:
    panel = PANEL

    def kernel_for(self, packed: Packed) -> TritonMatrix:
        return TritonMatrix(packed)

    def try_out(self, device: torch.device, dtype: torch.dtype) -> None:
        """Raises if Triton cannot compile or launch here, as without gcc, before any weights are packed for it."""
        packed = pack(rounded(torch.ones(PANEL, 64), format_for("int8", 64)), PANEL, device)
        TritonMatrix(packed).linear(torch.ones(1, 64, dtype=dtype, device=device))


def merged(weights: list[torch.Tensor]) -> list[torch.Tensor | TritonMatrix]:
    """The same rows, with neighbours that are packed alike joined, so that one launch multiplies them all."""
    return [_joined(run) for run in _runs(weights)]


def _runs(weights: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    run = weights[:1]
    for weight in weights[1:]:
        if not _can_follow(run[-1], weight):
            yield run
            run = []
        run.append(weight)
    yield run


def _can_follow(first: torch.Tensor, second: torch.Tensor) -> bool:
    if not (isinstance(first, PackedWeight) and isinstance(second, PackedWeight)):
        return False
    one, other = first.packed.order, second.packed.order
    same_order = one is other if one is None or other is None else torch.equal(one, other)
    return same_order and first.packed.format == second.packed.format and first.packed.shape[0] % PANEL == 0


def _joined(run: list[torch.Tensor]) -> torch.Tensor | TritonMatrix:
    """The weights become views of the result, so the model still runs and there is no second copy."""
    weights = [weight for weight in run if isinstance(weight, PackedWeight)]
    if len(weights) < 2:
        return TritonMatrix(weights[0].packed) if weights else run[0]
    shape = (sum(weight.shape[0] for weight in weights), weights[0].shape[1])
    whole, start = replace(weights[0].packed, shape=shape, data=torch.cat([one.packed.data for one in weights])), 0
    for weight in weights:
        weight.packed = whole.rows(start, start + weight.shape[0])
        weight.kernel = TritonMatrix(weight.packed)
        start += weight.shape[0]
    return TritonMatrix(whole)
