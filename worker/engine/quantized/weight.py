"""A packed matrix that stands where a torch module had its weight."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.nn.functional import embedding, linear

from worker.engine.quantized.layout import Packed


class Kernel(Protocol):
    """Multiplies one packed matrix. Its results are in float32, or in the type of `x`."""

    def linear(self, x: torch.Tensor) -> torch.Tensor: ...

    def embed(self, ids: torch.Tensor) -> torch.Tensor: ...


class Products(Protocol):
    """A device's kernels for packed matrices."""

    @property
    def panel(self) -> int: ...

    def kernel_for(self, packed: Packed) -> Kernel: ...


class TorchProducts:
    """For a machine without our kernels. It widens a piece at a time at every step, so it is slow."""

    panel = 16

    def kernel_for(self, packed: Packed) -> Kernel:
        return _TorchKernel(packed)


class _TorchKernel:
    def __init__(self, packed: Packed) -> None:
        self._packed = packed

    def linear(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([linear(x.float(), piece.floats()) for piece in self._packed.pieces()], dim=-1)

    def embed(self, ids: torch.Tensor) -> torch.Tensor:
        packed, panel = self._packed, self._packed.panel
        panels, places = (ids // panel).unique(return_inverse=True)
        used = Packed(packed.format, (len(panels) * panel, packed.shape[1]), panel, packed.data[panels], packed.order)
        return used.floats()[places * panel + ids % panel]


class PackedWeight(torch.Tensor):
    """It has a tensor's shape, type and device, so a model's own code runs unchanged. Products and `embedding` go to
    the kernels, and any other operation gets a widened copy."""

    packed: Packed
    kernel: Kernel
    _products: Products
    _kernels_of_rows: dict[tuple[int, int], Kernel]

    def __new__(cls, packed: Packed, products: Products, dtype: torch.dtype) -> "PackedWeight":
        weight = torch.Tensor._make_wrapper_subclass(cls, packed.shape, dtype=dtype, device=packed.data.device)
        weight.packed, weight.kernel = packed, products.kernel_for(packed)
        weight._products, weight._kernels_of_rows = products, {}
        return weight

    def multiply_rows(self, x: torch.Tensor, start: int, stop: int) -> torch.Tensor:
        """x @ self[start:stop].T, as a Kernel gives it. Only the panels that hold those rows are read."""
        spare = start % self.packed.panel
        if (start, stop) not in self._kernels_of_rows:
            self._kernels_of_rows[start, stop] = self._products.kernel_for(self.packed.rows(start - spare, stop))
        return self._kernels_of_rows[start, stop].linear(x)[..., spare:]

    @property
    def T(self) -> Any:  # type: ignore[override]  # noqa: N802
        """Falcon multiplies by `weight.T`."""
        return _Transposed(self)

    def __matmul__(self, x: Any) -> torch.Tensor:
        """Mamba puts its weight on the left."""
        return linear(x.mT, self).mT if x.ndim > 1 else linear(x, self)

    def __deepcopy__(self, memo: Any) -> "PackedWeight":
        return self  # Nothing writes to it.

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({self.packed.format}, {self.packed.shape})"

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (linear, embedding) and len(args) > 1 and isinstance(args[1], cls):
            x, weight = args[:2]
            if func is embedding:
                return weight.kernel.embed(x).to(weight.dtype)
            out, bias = weight.kernel.linear(x), args[2] if len(args) > 2 else (kwargs or {}).get("bias")
            return (out if bias is None else out + bias).to(x.dtype).contiguous()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _call_widened(func, args, kwargs)


class _Transposed(torch.Tensor):
    weight: PackedWeight

    def __new__(cls, weight: PackedWeight) -> "_Transposed":
        view = torch.Tensor._make_wrapper_subclass(cls, weight.shape[::-1], dtype=weight.dtype, device=weight.device)
        view.weight = weight
        return view

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__) and isinstance(args[1], cls):
            return linear(args[0], args[1].weight)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _call_widened(func, args, kwargs)


def _call_widened(func: Any, args: Any, kwargs: Any) -> Any:
    def widen(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [widen(one) for one in value]
        if isinstance(value, _Transposed):
            return widen(value.weight).T
        return value.packed.floats().to(value.dtype) if isinstance(value, PackedWeight) else value

    return func(*widen(args), **{name: widen(value) for name, value in (kwargs or {}).items()})
