"""Triton's interpreter spends half its time working out again what does not change. This has it remember."""

from functools import cache
from types import SimpleNamespace
from typing import Any

import triton
from triton.language import core
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter


@cache
def speed_up() -> None:
    """The first time that it meets anything, Triton's own code runs, and so refuses what it would have."""
    if triton.knobs.runtime.interpret:
        _patch_language_once()
        _share_block_types()
        _share_shapes()
        _remember_numpy_types()


def _patch_language_once() -> None:
    """It searches `triton.language` for functions to replace at each call of a kernel or of a kernel's helper."""
    patch, modules = interpreter._patch_lang, set()

    def once(function: Any) -> Any:
        if function.__module__ not in modules:
            patch(function)
            modules.add(function.__module__)
        return SimpleNamespace(restore=lambda: None)  # This process compiles nothing.

    interpreter._patch_lang = once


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
