"""Lays weights out as csrc/matmul.h reads them."""

from dataclasses import dataclass

import torch
from torch.nn.functional import pad

from worker.engine.cpu.library import CMatrix, Kernels, address, reserve

_BLOCK_BYTES = 2**30
_ROWS_AT_A_TIME = 2048


@dataclass(frozen=True)
class PackedMatrix:
    struct: CMatrix
    # The struct holds only their addresses.
    tensors: tuple[torch.Tensor | None, ...]


class Packer:
    """Packs matrices one after another in memory, in the order that a step will read them."""

    def __init__(self, kernels: Kernels, *, int8: bool) -> None:
        self.kernels = kernels
        self._int8 = int8
        self._free = torch.empty(0, dtype=torch.uint8)

    def pack(
        self, *weights: torch.Tensor, bias: torch.Tensor | None = None, order: torch.Tensor | None = None
    ) -> PackedMatrix:
        """One matrix of all the rows of `weights`, taken in `order`. Each is [outputs, depth], with an even depth."""
        outputs, depth = sum(map(len, weights)), weights[0].shape[1]
        padded = self.kernels.padded(outputs)
        stored = torch.int8 if self._int8 else self.kernels.dtype
        packed = self._take(padded * depth * stored.itemsize).view(stored).view(padded, depth)
        rows, scales = slice(None) if order is None else order, None
        if self._int8:
            scales = self._quantize_into(packed, (torch.cat(weights) if weights[1:] else weights[0])[rows])
        else:
            self.kernels.pack([weight.contiguous() for weight in weights], rows, packed)
        bias = None if bias is None else pad(bias[rows].float(), (0, padded - outputs))
        vectors = {"scales": scales, "bias": bias}.items()
        addresses = (None if one is None else address(name, one, torch.float32, padded) for name, one in vectors)
        return PackedMatrix(CMatrix(packed.data_ptr(), *addresses, outputs, padded, depth), (packed, scales, bias))

    def _quantize_into(self, packed: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        lanes, per_lane, scales = self.kernels.lanes, 4 // self.kernels.dtype.itemsize, torch.ones(len(packed))
        # In slices, so that loading never needs room for a second copy of a large matrix.
        for start in range(0, len(packed), _ROWS_AT_A_TIME):
            rows = weight[start : start + _ROWS_AT_A_TIME]
            rows = pad(rows, (0, 0, 0, -len(rows) % (2 * lanes)))
            rows, scales[start : start + len(rows)] = _quantize(rows)
            # [panel, vector, lane, step, value] -> [panel, step, vector, value, lane]
            source = rows.reshape(-1, 2, lanes, rows.shape[1] // per_lane, per_lane).permute(0, 3, 1, 4, 2)
            packed[start : start + len(rows)].view(source.shape).copy_(source)
        return scales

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
