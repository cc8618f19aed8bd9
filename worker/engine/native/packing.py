"""Lays weights out as csrc/matmul.h reads them."""

from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from worker.engine.native.library import CMatrix, Kernels, reserve

_BLOCK_BYTES = 2**30
_ROWS_AT_A_TIME = 2048


@dataclass(frozen=True)
class PackedMatrix:
    struct: CMatrix
    outputs: int
    # The struct holds only their addresses.
    tensors: tuple[torch.Tensor | None, ...]


class Packer:
    """Packs matrices one after another in memory, in the order that a step will read them."""

    def __init__(self, kernels: Kernels, *, int8: bool) -> None:
        self.kernels = kernels
        self._int8 = int8
        self._free = torch.empty(0, dtype=torch.uint8)

    def pack(self, weight: torch.Tensor, bias: torch.Tensor | None = None) -> PackedMatrix:
        """`weight` is [outputs, depth], and its depth must be even."""
        outputs, depth = weight.shape
        panel = 2 * self.kernels.lanes
        padded = outputs + -outputs % panel
        stored = torch.int8 if self._int8 else self.kernels.dtype
        packed = self._take(padded * depth * stored.itemsize).view(stored).view(padded, depth)
        scales = torch.ones(padded) if self._int8 else None
        # In slices, so that loading never needs room for a second copy of a large matrix.
        for start in range(0, padded, _ROWS_AT_A_TIME):
            rows = weight[start : start + _ROWS_AT_A_TIME]
            if len(rows) % panel:
                rows = pad(rows, (0, 0, 0, -len(rows) % panel))
            if scales is not None:
                rows, scales[start : start + len(rows)] = _quantize(rows)
            self._interleave(rows, packed[start : start + len(rows)])
        bias = None if bias is None else pad(bias.float(), (0, padded - outputs))
        addresses = (None if tensor is None else tensor.data_ptr() for tensor in (packed, scales, bias))
        return PackedMatrix(CMatrix(*addresses, padded, depth), outputs, (packed, scales, bias))

    def _interleave(self, rows: torch.Tensor, out: torch.Tensor) -> None:
        lanes, per_lane = self.kernels.lanes, 4 // self.kernels.dtype.itemsize
        steps = rows.shape[1] // per_lane
        if self._int8:  # [panel, vector, lane, step, value] -> [panel, step, vector, value, lane]
            source = rows.reshape(-1, 2, lanes, steps, per_lane).permute(0, 3, 1, 4, 2)
        else:  # [panel, column, step] -> [panel, step, column], a whole lane at a time
            source = rows.contiguous().view(torch.int32).view(-1, 2 * lanes, steps).transpose(1, 2)
        out.view(source.dtype).view(source.shape).copy_(source)

    def _take(self, num_bytes: int) -> torch.Tensor:
        if len(self._free) < num_bytes:
            self._free = reserve(max(num_bytes, _BLOCK_BYTES))
        taken, self._free = self._free[:num_bytes], self._free[num_bytes:]
        return taken


def _quantize(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Symmetric int8 with one scale for each output. Activations stay as they are."""
    rows = rows.float()
    scales = rows.abs().amax(dim=1).clamp(min=1e-20) / 127
    return (rows / scales[:, None]).round().to(torch.int8), scales
