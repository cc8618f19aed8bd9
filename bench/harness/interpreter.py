"""Triton's interpreter spends half its time working out again what does not change. This has it remember."""

from collections.abc import Callable
from functools import cache
from itertools import product
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton
from triton.language import core
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

_OPERATORS: dict[str, np.ufunc] = {"add": np.add, "radd": np.add, "mul": np.multiply, "rmul": np.multiply}
_OPERATORS |= {"sub": np.subtract, "and": np.bitwise_and}
_OPERATORS |= {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
# The pairs on which numpy promotes and broadcasts as Triton does, by Triton's name and numpy's for each operand.
_INTEGERS = ("int32 int32", "int64 int64")
_PLAIN_PAIRS = {*product(("pointer uint64", *_INTEGERS), ("int", *_INTEGERS))}
_PLAIN_PAIRS |= {("fp32 float32", "fp32 float32"), ("fp32 float32", "float")}


@cache
def speed_up() -> None:
    """The first time that it meets anything, Triton's own code runs, and so refuses what it would have."""
    if triton.knobs.runtime.interpret:
        _patch_language_once()
        _share_block_types()
        _share_shapes()
        _remember_numpy_types()
        _widen_by_table()


def _patch_language_once() -> None:
    """It searches `triton.language` for functions to replace at each call of a kernel or of a kernel's helper."""
    patch, modules = interpreter._patch_lang, set()

    def once(function: Any) -> Any:
        if function.__module__ not in modules:
            patch(function)
            _shorten_operators()
            modules.add(function.__module__)
        return SimpleNamespace(restore=lambda: None)  # This process compiles nothing.

    interpreter._patch_lang = once


@cache
def _shorten_operators() -> None:
    for name, operation in _OPERATORS.items():
        setattr(core.tensor, f"__{name}__", _shortened(getattr(core.tensor, f"__{name}__"), operation))


def _shortened(original: Callable[..., Any], operation: np.ufunc) -> Callable[..., Any]:
    """An operator checks, casts and broadcasts in some forty calls. Operands like those that passed go to numpy."""
    known = dict[object, Any]()

    def apply(left: Any, right: Any, **options: Any) -> Any:
        own = left.handle.data
        if type(right) is core.tensor:
            data = right.handle.data
            key = (left.dtype.name, own.dtype, id(left.shape), right.dtype.name, data.dtype, id(right.shape))
        elif type(data := getattr(right, "value", right)) in (int, float):
            key = (left.dtype.name, own.dtype, id(left.shape), type(data), repr(data), 0)
        else:
            return original(left, right, **options)
        if not (found := known.get(key)):
            result = original(left, right, **options)
            if key not in known:
                known[key] = _is_plain(left, operation, right) and (result.handle.dtype, dict(vars(result)))
            return result
        if own.dtype == np.uint64:
            data = max(left.dtype.element_ty.primitive_bitwidth // 8, 1) * np.asarray(data).astype(np.uint64)
        result = object.__new__(core.tensor)
        vars(result).update(found[1], handle=interpreter.TensorHandle(operation(own, data), found[0]))
        return result

    return apply


def _is_plain(left: Any, operation: np.ufunc, right: Any) -> bool:
    pair = (_kind(left), _kind(right))
    if pair == ("int1 bool", "int1 bool"):
        return operation is np.bitwise_and
    return pair in _PLAIN_PAIRS and (operation is np.add or not left.dtype.is_ptr())


def _kind(operand: Any) -> str | None:
    """None for a number that Triton would widen, or, like -0.0, change."""
    if isinstance(operand, core.tensor):
        return f"{'pointer' if operand.dtype.is_ptr() else operand.dtype.name} {operand.handle.data.dtype}"
    number = getattr(operand, "value", operand)
    return type(number).__name__ if repr(number) in ("0", "0.0") or 2**-126 <= abs(number) < 2**31 else None


def _share_block_types() -> None:
    """Most operations make a type, which checks its shape and wraps each size in objects."""
    init, known = core.block_type.__init__, dict[object, dict[str, Any]]()

    def init_again(self: Any, element_ty: Any, shape: Any) -> None:
        sizes = [getattr(size, "value", size) for size in shape]
        key = (element_ty.name, type(shape), *sizes, *map(type, sizes))
        if key not in known:
            init(self, element_ty, shape)
            known[key] = dict(vars(self))
        vars(self).update(known[key], element_ty=element_ty)

    core.block_type.__init__ = init_again


def _share_shapes() -> None:
    """Each tensor wraps its sizes again. Once they are shared, equal shapes need not be compared size by size."""
    init, known = core.tensor.__init__, dict[object, tuple[Any, Any]]()

    def init_again(self: Any, handle: Any, type: Any) -> None:
        key = tuple(type.shape.values) if type.is_block() else ()
        if key not in known:
            init(self, handle, type)
            known[key] = self.shape, self.numel
        self.handle, self.type, self.dtype, (self.shape, self.numel) = handle, type, type.scalar, known[key]

    def broadcast_if_unlike(self: Any, left: Any, right: Any) -> Any:
        return (left, right) if left.shape is right.shape else broadcast(self, left, right)

    broadcast = TritonSemantic.broadcast_impl_value
    core.tensor.__init__, TritonSemantic.broadcast_impl_value = init_again, broadcast_if_unlike


def _remember_numpy_types() -> None:
    convert, known = interpreter._get_np_dtype, dict[str, Any]()

    def convert_again(kind: Any) -> Any:
        if kind.name not in known:
            known[kind.name] = convert(kind)
        return known[kind.name]

    interpreter._get_np_dtype = convert_again


def _widen_by_table() -> None:
    """It widens bfloat16 in dozens of passes. There are only 65,536 values, so this has it make a table of them."""
    convert, pair = interpreter._convert_float, (core.bfloat16, core.float32)
    table = convert(np.arange(2**16, dtype=np.uint16), *pair, None)

    def look_up(values: Any, source: Any, target: Any, rounding: Any) -> Any:
        if (source, target) == pair and rounding is None and values.dtype == np.uint16:
            return table.take(values)
        return convert(values, source, target, rounding)

    interpreter._convert_float = look_up
