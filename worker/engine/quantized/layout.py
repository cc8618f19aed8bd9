"""How a matrix lies in memory for the kernels.

It is a row of panels. A panel holds a few rows side by side, so that one vector load serves them all. Within a panel,
each group follows the last, as these parts. Those that a format lacks take no room.

    scales              [panel]
    offsets             [panel]
    multipliers         [pair of blocks][panel][2]
    offset multipliers  [pair of blocks][panel][2]
    codes               [slice][word][panel], with one 32-bit word for each bit of a code

A slice is 8 steps of 4 codes, and each of a word's bytes belongs to one of the four. Codes are split into a plane of
low bits and perhaps one of high bits. In a plane W bits wide, step s lies in word s % W, from bit s // W * W.

Plain floats lie as [depth][panel], or for bfloat16 as [depth / 2][panel][2].
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch.nn.functional import pad

from worker.engine.quantized.blocks import SLICE, Blocks, Format, LazyMatrix, as_floats

# Stored with the packed weights. Raise it when the layout, or the rounding of --quantize, changes.
VERSION = 1
# Few enough to stay in the processor's cache between one torch operation and the next.
_WEIGHTS_AT_A_TIME = 2**19
_EACH_BYTE = 0x01010101


@dataclass(frozen=True, eq=False)
class Packed:
    format: Format | torch.dtype
    shape: tuple[int, int]
    panel: int
    # uint8 [panels, bytes]
    data: torch.Tensor
    order: torch.Tensor | None = None

    def __post_init__(self) -> None:
        if (found := tuple(self.data.shape)) != (needed := packed_shape(self.format, self.shape, self.panel)):
            raise ValueError(f"a packed matrix of {self.shape} needs {needed} bytes, not {found}")

    def rows(self, start: int, stop: int) -> "Packed":
        """Shares the memory. `start` must be the first row of a panel."""
        if start % self.panel:
            raise ValueError(f"row {start} is not at the start of a panel of {self.panel}")
        stop = min(stop, self.shape[0])
        data = self.data[start // self.panel : -(-stop // self.panel)]
        return replace(self, shape=(stop - start, self.shape[1]), data=data)

    def floats(self) -> torch.Tensor:
        """In float32, with the columns in the inputs' order."""
        return as_floats(_unpack(self), self.format, self.shape[1], self.order)[: self.shape[0]]

    def pieces(self) -> Iterator["Packed"]:
        return (self.rows(rows.start, rows.stop) for rows in _pieces(self.shape, self.panel))


def packed_shape(form: Format | torch.dtype, shape: tuple[int, int], panel: int) -> tuple[int, int]:
    rows, depth = shape
    if isinstance(form, Format):
        row_bytes = form.padded(depth) // form.group * sum(part_bytes(form))
    else:
        row_bytes = depth * form.itemsize
    return -(-rows // panel), panel * row_bytes


def part_bytes(form: Format) -> list[int]:
    """What one row takes in each of a group's five parts."""
    scale, blocks = form.scale_type.itemsize, form.group // form.block if form.block else 0
    return [scale, scale * form.has_offsets, blocks, blocks * form.has_offsets, form.group * form.bits // 8]


def planes(bits: int) -> list[tuple[int, int]]:
    """The width of each plane, and the lowest of a code's bits that it holds."""
    low = 8 if bits == 8 else 4 if bits >= 4 else 2
    return [(low, 0), (bits - low, low)] if bits > low else [(low, 0)]


def pack(matrix: LazyMatrix, panel: int, device: torch.device | None = None) -> Packed:
    data = torch.empty(packed_shape(matrix.format, matrix.shape, panel), dtype=torch.uint8, device=device)
    done = 0
    for panels in pack_in_pieces(matrix, panel):
        data[done : done + len(panels)] = panels
        done += len(panels)
    return Packed(matrix.format, matrix.shape, panel, data, None if matrix.order is None else matrix.order.to(device))


def pack_in_pieces(matrix: LazyMatrix, panel: int) -> Iterator[torch.Tensor]:
    return (pack_rows(matrix, rows, panel) for rows in _pieces(matrix.shape, panel))


def pack_rows(matrix: LazyMatrix, rows: slice, panel: int) -> torch.Tensor:
    values, form = matrix.read(rows), matrix.format
    if isinstance(form, Format):
        assert isinstance(values, Blocks)
        data = _pack_blocks(values, form, panel)
    else:
        assert isinstance(values, torch.Tensor)
        data = _side_by_side(values.to(form), _float_word(form), panel).view(torch.uint8).flatten(1)
    return Packed(form, (rows.stop - rows.start, matrix.shape[1]), panel, data).data  # Which checks its size.


def widen_into(out: torch.Tensor, matrix: LazyMatrix, first: int = 0) -> None:
    """Fills `out` with the rows from `first` on, which take no other memory on the way."""
    for rows in _pieces((len(out), matrix.shape[1]), 1):
        out[rows] = matrix.floats(slice(first + rows.start, first + rows.stop))


def _pieces(shape: tuple[int, int], panel: int) -> list[slice]:
    rows, depth = shape
    count = max(_WEIGHTS_AT_A_TIME // depth // panel, 1) * panel
    return [slice(start, min(start + count, rows)) for start in range(0, rows, count)]


def _float_word(form: torch.dtype) -> torch.dtype:
    return torch.int16 if form == torch.float16 else torch.int32


def _side_by_side(values: torch.Tensor, word: torch.dtype, panel: int) -> torch.Tensor:
    """[rows, words] as [panels, words, panel]."""
    words = values.clone(memory_format=torch.contiguous_format).flatten().view(word).view(len(values), -1)
    if spare := -len(words) % panel:
        words = pad(words, (0, 0, 0, spare))
    return words.view(-1, panel, words.shape[1]).mT.clone(memory_format=torch.contiguous_format)


def _one_by_one(data: torch.Tensor, word: torch.dtype, panel: int) -> torch.Tensor:
    """The other way: bytes of [panels, ...] as [rows, words]."""
    words = data.contiguous().view(word).view(len(data), -1, panel)
    return words.mT.clone(memory_format=torch.contiguous_format).view(len(data) * panel, -1)


def _pack_blocks(blocks: Blocks, form: Format, panel: int) -> torch.Tensor:
    steps = _side_by_side(blocks.codes, torch.int32, panel)
    panels, groups = len(steps), blocks.scales.shape[1]
    words = []
    for width, lowest in planes(form.bits):
        bits = steps if width == form.bits else steps >> lowest & (2**width - 1) * _EACH_BYTE
        layers = bits.view(panels, -1, 8 // width, width * panel).unbind(2)
        words.append(reduce(torch.bitwise_or, (layer << place * width for place, layer in enumerate(layers))))
    floats = (one.to(form.scale_type) for one in (blocks.scales, blocks.offsets) if one is not None)
    multipliers = (one for one in (blocks.multipliers, blocks.offset_multipliers) if one is not None)
    parts = [_side_by_side(one, form.scale_type, panel) for one in floats]
    parts += [_side_by_side(one, torch.int16, panel) for one in multipliers]
    parts.append(torch.cat(words, dim=2))
    return torch.cat([part.view(panels, groups, -1).view(torch.uint8) for part in parts], dim=2).flatten(1)


def _unpack(packed: Packed) -> Blocks | torch.Tensor:
    form, panel, data = packed.format, packed.panel, packed.data
    if not isinstance(form, Format):
        return _one_by_one(data, _float_word(form), panel).view(form)
    sizes = [size * panel for size in part_bytes(form)]
    scales, offsets, multipliers, offset_multipliers, codes = data.view(len(data), -1, sum(sizes)).split(sizes, dim=2)
    words = _one_by_one(codes, torch.int32, panel).view(len(data) * panel, -1, form.bits)
    steps = words.new_zeros(*words.shape[:2], SLICE // 4)
    for width, lowest in planes(form.bits):
        plane = torch.cat([words[..., lowest : lowest + width] >> shift for shift in range(0, 8, width)], dim=2)
        steps |= plane if width == 8 else (plane & (2**width - 1) * _EACH_BYTE) << lowest

    def pairs(part: torch.Tensor) -> torch.Tensor | None:
        return _one_by_one(part, torch.int16, panel).view(torch.int8) if part.numel() else None

    return Blocks(
        steps.view(torch.uint8).flatten(1),
        _one_by_one(scales, form.scale_type, panel),
        _one_by_one(offsets, form.scale_type, panel) if form.has_offsets else None,
        pairs(multipliers),
        pairs(offset_multipliers),
    )
