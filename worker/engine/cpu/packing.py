"""Hands matrices to the CPU kernels, in the layout of quantized/layout.py."""

import ctypes

import torch
from torch.nn.functional import pad

from worker.engine.cpu.library import Kernels, reserve
from worker.engine.cpu.structs import RANK_STEP, CLora, CMatrix, address
from worker.engine.protocol import UnsupportedError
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
        self.packed, self._kernels = packed, kernels
        self._kept: list[object] = [bias]  # The struct holds only addresses.

    def adapt(self, pairs: list[tuple[torch.Tensor, torch.Tensor] | None], rows: range | None) -> None:
        """For each adapter that changes it, [depth, rank] and [rank, output]. It is these `rows` of those outputs."""
        struct, panel, adapters = self.struct, self._kernels.panel, (CLora * len(pairs))()
        for lora, pair in zip(adapters, pairs, strict=True):
            if pair:
                down, up = pair[0].T, pair[1] if rows is None else pair[1][:, rows.start : rows.stop]
                spare = -len(up) % RANK_STEP
                lora.rank, down = len(up) + spare, pad(down, (0, 0, 0, spare)).contiguous()
                up = pad(up, (0, -struct.rows % panel, 0, spare)).unflatten(1, (-1, panel)).transpose(0, 1).contiguous()
                lora.down = address("an adapter", down, torch.float32, lora.rank, struct.depth)
                lora.up = address("an adapter", up, torch.float32, struct.outputs // panel, lora.rank, panel)
                self._kept += [down, up]
        struct.adapters, struct.max_rank = ctypes.addressof(adapters), max(lora.rank for lora in adapters)
        self._kept.append(adapters)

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
            packed = self._empty(weight.dtype, (len(weight), weight.shape[1]))
            self.kernels.pack(weight, packed.data)
        return PackedMatrix(self.kernels, packed, bias if bias is None or rows is None else bias[start:stop])

    def pack_experts(
        self, weight: torch.Tensor, bias: torch.Tensor | None, shape: tuple[int, int, int]
    ) -> PackedMatrix:
        """`shape` is [expert, outputs, depth]. The result's struct has one expert's sizes, and the panels of all."""
        count, rows, depth = shape
        outputs, is_packed = rows + -rows % self.panel, isinstance(weight, PackedWeight)
        if tuple(weight.shape) != (needed := (count * rows, depth) if is_packed else shape):
            raise ValueError(f"the CPU kernels need experts as {needed}, not {tuple(weight.shape)}")
        if isinstance(weight, PackedWeight):
            if outputs != rows:
                raise UnsupportedError(f"its packed experts are not a multiple of {self.panel} wide")
            packed = weight.packed
        else:
            packed = self._empty(weight.dtype, (count * outputs, depth))
            for expert, panels in zip(weight, packed.data.chunk(count), strict=True):
                self.kernels.pack(expert.contiguous(), panels)
        matrix = PackedMatrix(self.kernels, packed, None if bias is None else pad(bias, (0, outputs - rows)).flatten())
        matrix.struct.rows, matrix.struct.outputs = rows, outputs
        return matrix

    def _empty(self, dtype: torch.dtype, shape: tuple[int, int]) -> Packed:
        panels, width = packed_shape(dtype, shape, self.panel)
        return Packed(dtype, shape, self.panel, self._take(panels * width).view(panels, width))

    def _take(self, num_bytes: int) -> torch.Tensor:
        if len(self._free) < num_bytes:
            self._free = reserve(max(num_bytes, _BLOCK_BYTES))
        taken, self._free = self._free[:num_bytes], self._free[num_bytes:]
        return taken
