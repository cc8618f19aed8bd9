"""Hands matrices to the CPU kernels, in the layout of quantized/layout.py."""

import torch
from torch.nn.functional import pad

from worker.engine.cpu.library import CMatrix, Kernels, address, reserve
from worker.engine.quantized.blocks import FLOAT_NAMES, Format
from worker.engine.quantized.layout import Packed, packed_shape
from worker.engine.quantized.weight import PackedWeight

_BLOCK_BYTES = 2**30


class PackedMatrix:
    def __init__(self, kernels: Kernels, packed: Packed, bias: torch.Tensor | None = None) -> None:
        form, (rows, depth), panel = packed.format, packed.shape, kernels.panel
        self.struct = struct = CMatrix(rows=rows, outputs=rows + -rows % panel, depth=depth, group=1)
        struct.weights = address("weights", packed.data, torch.uint8, *packed_shape(form, packed.shape, panel))
        struct.format = kernels.find_format(form.name if isinstance(form, Format) else FLOAT_NAMES[form])
        if isinstance(form, Format):
            struct.group, struct.zero, struct.has_offsets = form.group, form.zero, form.has_offsets
            struct.scale_bytes = form.scale_type.itemsize
        if packed.order is not None:
            struct.order = address("order", packed.order, torch.int32, depth)
            if not isinstance(form, Format) or not torch.equal(packed.order.sort().values, torch.arange(depth).int()):
                raise ValueError("the CPU kernels need an order that names each input of a quantised matrix once")
        if bias is not None:
            bias = pad(bias.float(), (0, struct.outputs - rows))
            struct.bias = address("bias", bias, torch.float32, struct.outputs)
        self.packed, self._bias, self._kernels = packed, bias, kernels  # The struct holds only their addresses.

    def linear(self, x: torch.Tensor) -> torch.Tensor:
        return self._kernels.linear(self.struct, x.to(self._kernels.operand).contiguous())

    def embed(self, ids: torch.Tensor) -> torch.Tensor:
        return self._kernels.embed(self.struct, ids.long().contiguous())


class Packer:
    """Packs plain matrices one after another in memory, in the order that a step will read them."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels, self.panel = kernels, kernels.panel
        self._free = torch.empty(0, dtype=torch.uint8)

    def kernel_for(self, packed: Packed) -> PackedMatrix:
        return PackedMatrix(self.kernels, packed)

    def pack(self, weight: torch.Tensor, bias: torch.Tensor | None = None, rows: range | None = None) -> PackedMatrix:
        """`weight` is [outputs, depth], with an even depth. One that is packed already is used where it lies."""
        start, stop = (0, len(weight)) if rows is None else (rows.start, rows.stop)
        if isinstance(weight, PackedWeight):
            packed = weight.packed.rows(start, stop)
        else:
            weight = weight[start:stop].contiguous()
            shape = (len(weight), weight.shape[1])
            panels, width = packed_shape(weight.dtype, shape, self.panel)
            packed = Packed(weight.dtype, shape, self.panel, self._take(panels * width).view(panels, width))
            self.kernels.pack(weight, packed.data)
        return PackedMatrix(self.kernels, packed, bias if bias is None or rows is None else bias[start:stop])

    def _take(self, num_bytes: int) -> torch.Tensor:
        if len(self._free) < num_bytes:
            self._free = reserve(max(num_bytes, _BLOCK_BYTES))
        taken, self._free = self._free[:num_bytes], self._free[num_bytes:]
        return taken
