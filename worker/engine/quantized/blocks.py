"""The block-scaled format. It holds GGUF's, GPTQ's and AWQ's weights without rounding them again:

    weight = scale * multiplier * (code - zero) + offset * offset_multiplier

A group of weights along a row shares a scale and an offset. A block within the group shares the two multipliers.

MXFP4 is the exception. Its codes are 4-bit floats, and its scales are powers of two, kept as a byte of exponent.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

# The kernels multiply this many weights of a row at a time.
SLICE = 32
MAX_GROUP = 256
# (bits, block), as FORMATS in cpu/csrc/matmul.h has them.
_WIDTHS = {(4, 0), (5, 0), (8, 0), (2, 16), (3, 16), (4, 32), (5, 32), (6, 16), (6, 32)}
_FOUR_BIT_FLOATS = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
FLOAT_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}


@dataclass(frozen=True)
class Format:
    bits: int
    group: int = SLICE
    # 0 if there are no multipliers.
    block: int = 0
    # A format has a zero or offsets, never both.
    zero: int = 0
    has_offsets: bool = False
    # uint8 stands for MXFP4.
    scale_type: torch.dtype = torch.float16

    def __post_init__(self) -> None:
        whole_groups = 0 < self.group <= MAX_GROUP and self.group % max(SLICE, 2 * self.block) == 0
        is_known = (self.bits, self.block) in _WIDTHS and self.scale_type in (torch.float16, torch.float32)
        if self.is_mxfp4:
            is_known = (self.bits, self.group, self.block, self.zero, self.has_offsets) == (4, SLICE, 0, 0, False)
        if not whole_groups or not is_known or (self.zero and self.has_offsets):
            raise ValueError(f"the kernels have no {self}")

    @property
    def is_mxfp4(self) -> bool:
        return self.scale_type == torch.uint8

    @property
    def name(self) -> str:
        if self.is_mxfp4:
            return "mxfp4"
        return f"q{self.bits}/{self.block}" if self.block else f"q{self.bits}"

    def padded(self, depth: int) -> int:
        return depth + -depth % self.group


MXFP4 = Format(4, scale_type=torch.uint8)


def powers_of_two(exponents: torch.Tensor) -> torch.Tensor:
    """MXFP4's scales, in float32. An exponent of 255 is not finite."""
    return (exponents.int() << 23).clamp_(min=1 << 22).view(torch.float32)


class Blocks(NamedTuple):
    """Some rows of a matrix, one value to an element. Each row is padded to whole groups."""

    codes: torch.Tensor  # uint8 [rows, padded depth]
    scales: torch.Tensor  # scale_type [rows, groups]
    offsets: torch.Tensor | None = None  # As the scales.
    multipliers: torch.Tensor | None = None  # int8 [rows, blocks]
    offset_multipliers: torch.Tensor | None = None  # As the multipliers.

    def dequantize(self, form: Format) -> torch.Tensor:
        """In float32, [rows, padded depth]."""
        rows, groups = self.scales.shape
        if form.is_mxfp4:
            values = torch.tensor(_FOUR_BIT_FLOATS, device=self.codes.device)[self.codes.int()].view(rows, groups, -1)
            return values.mul_(powers_of_two(self.scales)[..., None]).view(rows, -1)

        def per_block(values: torch.Tensor, multipliers: torch.Tensor | None) -> torch.Tensor:
            values = values.float()[..., None]
            return (values if multipliers is None else values * multipliers.view(rows, groups, -1))[..., None]

        codes = self.codes.view(rows, groups, -1, form.block or form.group).float()
        weights = codes.sub_(form.zero).mul_(per_block(self.scales, self.multipliers))
        if self.offsets is not None:
            weights += per_block(self.offsets, self.offset_multipliers)
        return weights.view(rows, -1)


@dataclass(frozen=True, eq=False)
class LazyMatrix:
    """A weight that is read a few rows at a time, so that it is never whole in a wider form."""

    # A torch type stands for plain floats of that type, and `read` then gives a tensor.
    format: Format | torch.dtype
    # (rows, depth): a linear layer's outputs and inputs.
    shape: tuple[int, int]
    read: Callable[[slice], Blocks | torch.Tensor]
    # int32 [depth]: the input that each stored column multiplies, if they are not in order.
    order: torch.Tensor | None = None

    @classmethod
    def of_floats(cls, weight: torch.Tensor) -> "LazyMatrix":
        return cls(weight.dtype, (weight.shape[0], weight.shape[1]), weight.__getitem__)

    def floats(self, rows: slice = slice(None)) -> torch.Tensor:
        """In float32, with the columns in the inputs' order."""
        return as_floats(self.read(slice(*rows.indices(self.shape[0])[:2])), self.format, self.shape[1], self.order)


def stacked(matrices: list[LazyMatrix]) -> LazyMatrix:
    """Matrices of one shape, each below the last. Their formats may differ in zero, offsets and type of scale."""
    if len({one.format for one in matrices}) > 1:
        matrices = list(map(_widened, matrices))
    first, (height, depth) = matrices[0], matrices[0].shape

    def read(rows: slice) -> Blocks | torch.Tensor:
        tops = range(rows.start - rows.start % height, rows.stop, height)
        spans = ((top // height, slice(max(rows.start - top, 0), min(rows.stop - top, height))) for top in tops)
        parts: list[Any] = [matrices[number].read(span) for number, span in spans]
        if isinstance(first.format, torch.dtype):
            return torch.cat(parts)
        columns: list[Any] = [None if same[0] is None else torch.cat(same) for same in zip(*parts, strict=True)]
        return Blocks(*columns)

    return LazyMatrix(first.format, (len(matrices) * height, depth), read, first.order)


def _widened(matrix: LazyMatrix) -> LazyMatrix:
    """The same weights, with scales and offsets in float32, or else as plain float32."""
    if not isinstance(form := matrix.format, Format):
        return LazyMatrix(torch.float32, matrix.shape, matrix.floats)

    def read(rows: slice) -> Blocks:
        blocks = matrix.read(rows)
        assert isinstance(blocks, Blocks)
        scales = blocks.scales.float()
        if blocks.offsets is None:
            return blocks._replace(scales=scales, offsets=scales * -form.zero, offset_multipliers=blocks.multipliers)
        return blocks._replace(scales=scales, offsets=blocks.offsets.float())

    return replace(matrix, format=replace(form, zero=0, has_offsets=True, scale_type=torch.float32), read=read)


def as_floats(
    rows: Blocks | torch.Tensor, form: Format | torch.dtype, depth: int, order: torch.Tensor | None
) -> torch.Tensor:
    if isinstance(rows, Blocks):
        assert isinstance(form, Format)
        rows = rows.dequantize(form)
    weights = rows[:, :depth].float()
    return weights if order is None else torch.empty_like(weights).index_copy_(1, order.long(), weights)
