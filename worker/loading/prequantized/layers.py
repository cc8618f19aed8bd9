"""Reads one quantised layer. In all three layouts, weight = scale * (code - zero), and codes and zero points are packed
into 32-bit words from the lowest bit up.

                        codes                          zero points                    scales
    GPTQ                [words of inputs, outputs]     [groups, words of outputs]     [groups, outputs]
    AWQ                 [inputs, words of outputs]     [groups, words of outputs]     [groups, outputs]
    compressed-tensors  [outputs, words of inputs]     [words of outputs, groups]     [outputs, groups]
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from shared.errors import FatalError
from worker.engine.quantized.blocks import FLOAT_NAMES, SLICE, Blocks, Format, LazyMatrix
from worker.loading.prequantized.schemes import WHOLE_ROW, Scheme, Width

# Where each of eight outputs lies in one of AWQ's words.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
# On a CPU the activations get a scale for each group, so a larger one would cost accuracy.
_LARGEST_GROUP = 128
# The kernels have 2 and 3 bits only with a multiplier for this many weights.
_NARROW_BLOCK = 16


class _MismatchError(Exception):
    """What is wrong with a layer, as a clause."""


class _Layer(NamedTuple):
    width: Width
    depth: int
    # uint8 [rows, depth]
    codes: Callable[[slice], torch.Tensor]
    # Both [outputs, groups]
    scales: torch.Tensor
    zeros: torch.Tensor
    # Each input's group, if the checkpoint lists them.
    groups: torch.Tensor | None = None


class _Parts:
    """Takes a layer's tensors out of the checkpoint's."""

    def __init__(self, tensors: dict[str, Any], layer: str) -> None:
        self._tensors, self._layer = tensors, layer

    def __contains__(self, part: str) -> bool:
        return f"{self._layer}.{part}" in self._tensors

    def take(self, part: str, dimensions: int, *types: torch.dtype) -> torch.Tensor:
        if part not in self:
            raise _MismatchError(f"has no {part}")
        tensor: torch.Tensor = self._tensors.pop(f"{self._layer}.{part}")
        if tensor.ndim != dimensions or tensor.dtype not in types or not tensor.numel():
            raise _MismatchError(f"has a {part} of the wrong shape or type")
        return tensor

    def indices(self, part: str) -> torch.Tensor | None:
        return self.take(part, 1, torch.int32, torch.int64) if part in self else None


def layers_in(tensors: dict[str, Any], scheme: Scheme) -> list[str]:
    suffix = ".weight_packed" if scheme.method == "compressed-tensors" else ".qweight"
    return [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]


def read_layer(tensors: dict[str, Any], layer: str, scheme: Scheme) -> LazyMatrix:
    """Removes the layer's parts from `tensors`, all but its bias."""
    reader = {"gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed_tensors}[scheme.method]
    try:
        return _as_matrix(reader(_Parts(tensors, layer), scheme))
    except _MismatchError as problem:
        raise FatalError(f"This {scheme.method} checkpoint is damaged or mislabelled: its {layer} {problem}.") from None


def _gptq(parts: _Parts, scheme: Scheme) -> _Layer:
    words, zeros = parts.take("qweight", 2, torch.int32), parts.take("qzeros", 2, torch.int32)
    scales, groups = parts.take("scales", 2, *FLOAT_NAMES).T, parts.indices("g_idx")
    outputs = len(scales)

    def depth_at(bits: int) -> int:
        return len(words) * 32 // bits if groups is None else len(groups)

    def fits(width: Width) -> bool:
        depth, count = depth_at(width.bits), _num_groups(depth_at(width.bits), width)
        shapes = ((_words(depth, width), outputs), (count, _words(outputs, width)), (outputs, count))
        return (words.shape, zeros.shape, scales.shape) == shapes

    width = _width_that(fits, scheme)
    bits, depth = width.bits, depth_at(width.bits)
    if scheme.has_lowered_zeros and bits == 3:
        zeros = (_unpacked(zeros, bits, outputs) + 1) & 7
    else:
        # The ones were taken from whole words, so a zero point of 0 has borrowed from its neighbour.
        ones = sum(1 << place for place in range(0, 32, bits)) if scheme.has_lowered_zeros else 0
        zeros = _unpacked((zeros.long() + ones).int(), bits, outputs)
    if scheme.is_symmetric and any(bool((zeros == 2 ** (bits - 1) + error).all()) for error in (-1, 1)):
        raise _MismatchError(f"has the zero points of {'gptq_v2' if scheme.has_lowered_zeros else 'the first format'}")
    return _Layer(width, depth, lambda rows: _unpacked(words[:, rows].T, bits, depth), scales, zeros.T, groups)


def _awq(parts: _Parts, scheme: Scheme) -> _Layer:
    words, zeros = parts.take("qweight", 2, torch.int32), parts.take("qzeros", 2, torch.int32)
    scales, (depth, row_words) = parts.take("scales", 2, *FLOAT_NAMES).T, words.shape

    def fits(width: Width) -> bool:
        count = _num_groups(depth, width)
        return (zeros.shape, scales.shape) == ((count, row_words), (8 * row_words, count))

    def by_output(some: torch.Tensor) -> torch.Tensor:
        return _unpacked(some.T.reshape(-1, 1), 4, 8).view(-1, len(some), 8).mT[:, _AWQ_PLACES].flatten(0, 1)

    def codes(rows: slice) -> torch.Tensor:
        return by_output(words[:, rows.start // 8 : -(-rows.stop // 8)])[rows.start % 8 :][: rows.stop - rows.start]

    return _Layer(_width_that(fits, scheme), depth, codes, scales, by_output(zeros))


def _compressed_tensors(parts: _Parts, scheme: Scheme) -> _Layer:
    words, scales = parts.take("weight_packed", 2, torch.int32), parts.take("weight_scale", 2, *FLOAT_NAMES)
    shape, groups = parts.take("weight_shape", 1, torch.int32, torch.int64).tolist(), parts.indices("weight_g_idx")
    outputs, depth = len(words), shape[-1]

    def fits(width: Width) -> bool:
        shapes = ([outputs, depth], _words(depth, width), (outputs, _num_groups(depth, width)))
        return (shape, words.shape[1], scales.shape) == shapes

    width = _width_that(fits, scheme)
    # Codes and zero points are signed, and are packed with this added.
    middle = 2 ** (width.bits - 1)
    if "weight_zero_point" not in parts and not scheme.is_symmetric and len(scheme.widths) == 1:
        raise _MismatchError("has no weight_zero_point")
    if "weight_zero_point" in parts:
        zeros = parts.take("weight_zero_point", 2, torch.int32, torch.int8)
        is_packed = zeros.dtype == torch.int32  # Early releases did not pack them.
        if zeros.shape != (_words(outputs, width) if is_packed else outputs, scales.shape[1]):
            raise _MismatchError("has a weight_zero_point of the wrong shape or type")
        zeros = _unpacked(zeros.T, width.bits, outputs).T if is_packed else zeros.short() + middle
    else:
        zeros = torch.tensor(middle).expand(scales.shape)
    groups = None if groups is None or bool((groups == -1).all()) else groups  # The library's mark for no act-order.
    return _Layer(width, depth, lambda rows: _unpacked(words[rows], width.bits, depth), scales, zeros, groups)


def _as_matrix(layer: _Layer) -> LazyMatrix:
    (bits, group), depth, scales, zeros = layer.width, layer.depth, layer.scales, layer.zeros
    if not scales.isfinite().all():
        raise _MismatchError("has scales that are not finite")
    group = depth if group == WHOLE_ROW else min(group, depth)
    order = _order(layer.groups, depth, group)
    own_group = next((size for size in range(_LARGEST_GROUP, 0, -SLICE) if group % size == 0), SLICE)
    lowest, highest = map(int, zeros.aminmax())
    has_offsets = lowest != highest or lowest < 0
    # scale * zero is exact in float32. Without offsets, scales that fit float16 take half the room.
    is_narrow = not has_offsets and bool((scales.half().to(scales.dtype) == scales).all())
    block, scale_type = _NARROW_BLOCK if bits < 4 else 0, torch.float16 if is_narrow else torch.float32
    form = Format(bits, own_group, block, 0 if has_offsets else lowest, has_offsets, scale_type)
    repeated = torch.arange(0, depth, own_group) // group

    def read(rows: slice) -> Blocks:
        codes, own_scales = layer.codes(rows), scales[rows][:, repeated].to(scale_type).contiguous()
        codes = pad(codes if order is None else codes[:, order], (0, -depth % own_group)).contiguous()
        offsets = -own_scales * zeros[rows][:, repeated] if has_offsets else None
        ones = torch.ones(len(codes), codes.shape[1] // block, dtype=torch.int8) if block else None
        return Blocks(codes, own_scales, offsets, ones, ones if has_offsets else None)

    return LazyMatrix(form, (len(scales), depth), read, order)


def _order(groups: torch.Tensor | None, depth: int, group: int) -> torch.Tensor | None:
    """With act-order a group's inputs are scattered. Sorting them by group makes each group one run again."""
    in_order = torch.arange(depth) // group
    if groups is None or torch.equal(groups.long(), in_order):
        return None
    ordered, order = groups.long().sort(stable=True)
    if not torch.equal(ordered, in_order):
        raise _MismatchError(f"has a g_idx that does not make groups of {group}")
    return order.int()


def _width_that(fits: Callable[[Width], bool], scheme: Scheme) -> Width:
    if width := next(filter(fits, scheme.widths), None):
        return width
    bits, group = scheme.widths[0]
    groups = "whole rows" if group == WHOLE_ROW else f"groups of {group}"
    raise _MismatchError(f"does not have the shapes of {bits} bits in {groups}")


def _num_groups(depth: int, width: Width) -> int:
    return 1 if width.group == WHOLE_ROW else -(-depth // width.group)


def _words(count: int, width: Width) -> int:
    return -(-count * width.bits // 32)


def _unpacked(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """The first `count` values in each row of words, as uint8."""
    data = words.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8).view(len(words), -1)
    if bits == 3:  # Three bytes hold eight whole values.
        low, middle, high = pad(data, (0, -data.shape[1] % 3)).view(len(data), -1, 3).int().unbind(2)
        data = low | middle << 8 | high << 16
    values = [data >> place & 2**bits - 1 for place in range(0, 24 if bits == 3 else 8, bits)]
    return torch.stack(values, dim=2).flatten(1)[:, :count].to(torch.uint8)
