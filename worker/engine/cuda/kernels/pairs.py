"""Instructions that Triton lacks, on two 16-bit floats in an int32. Its interpreter does them the long way."""

from typing import Any

import triton.language as tl

from worker.engine.cuda.kernels.launch import IS_INTERPRETED, jit, rounded


@jit
def _pick_bytes(low: tl.tensor, high: tl.tensor, which: tl.tensor) -> tl.tensor:
    """Each hex digit of `which` names one of the eight bytes."""
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, which], tl.int32, True, 1)


@jit
def _multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    code: tl.constexpr = "fma.rn.bf16x2 $0, $1, $2, $3;" if TYPE.is_bf16() else "fma.rn.f16x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(code, "=r,r,r,r", [a, b, c], tl.int32, True, 1)


@jit
def _in_both_halves(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """A float32, rounded into both halves."""
    code: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, $1;" if TYPE.is_bf16() else "cvt.rn.f16x2.f32 $0, $1, $1;"
    return tl.inline_asm_elementwise(code, "=r,f", [x], tl.int32, True, 1)


@jit
def _unpaired(pairs: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """With a last axis of 2."""
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(TYPE, bitcast=True)


def _interpreted_pick(low: Any, high: int, which: Any) -> Any:
    eight, picked = low.to(tl.int64) & 0xFFFFFFFF | high << 32, 0
    for place in range(4):
        picked = (eight >> (which >> 4 * place & 7) * 8 & 255).to(tl.int32) << 8 * place | picked
    return picked


def _floats(pairs: Any, kind: Any) -> Any:
    if kind == tl.bfloat16:
        return tl.join(pairs << 16, pairs >> 16 << 16).to(tl.float32, bitcast=True)
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(kind, bitcast=True).to(tl.float32)


def _bits(x: Any, kind: Any) -> Any:
    if kind == tl.bfloat16:
        return rounded(x, kind).to(tl.int32, bitcast=True) >> 16 & 0xFFFF
    return x.to(kind).to(tl.uint16, bitcast=True).to(tl.int32)


def _interpreted_multiply_add(a: Any, b: Any, c: Any, kind: Any) -> Any:
    low, high = tl.split(_bits(_floats(a, kind) * _floats(b, kind) + _floats(c, kind), kind))
    return high << 16 | low


def _interpreted_in_both_halves(x: Any, kind: Any) -> Any:
    return _bits(x, kind) * 0x00010001


pick_bytes: Any = _interpreted_pick if IS_INTERPRETED else _pick_bytes
multiply_add: Any = _interpreted_multiply_add if IS_INTERPRETED else _multiply_add
in_both_halves: Any = _interpreted_in_both_halves if IS_INTERPRETED else _in_both_halves
unpaired: Any = _floats if IS_INTERPRETED else _unpaired
