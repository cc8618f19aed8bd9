"""Launches a kernel, and hides how GPUs and Triton's interpreter differ."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.runtime import interpreter

IS_INTERPRETED: bool = triton.knobs.runtime.interpret
if IS_INTERPRETED:
    # By default it computes every integer sum twice over, for an assertion that is switched off.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)


@dataclass(frozen=True)
class Gpu:
    """What a kernel's tiles and grid are chosen by."""

    capability: int
    multiprocessors: int


# The interpreter runs programs one by one, so a small grid is fastest.
NO_GPU = Gpu(capability=80, multiprocessors=2)


@cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return NO_GPU
    properties = torch.cuda.get_device_properties(device)
    return Gpu(10 * properties.major + properties.minor, properties.multi_processor_count)


def has_tensor_cores(device: torch.device, dtype: torch.dtype) -> bool:
    """As far as Triton uses them."""
    return gpu_of(device).capability >= 80 and dtype != torch.float32


def rows_per_program(on_a_gpu: int) -> int:
    return max(on_a_gpu, 128) if IS_INTERPRETED else on_a_gpu


def operand_type(dtype: torch.dtype) -> Any:
    """What to give `tl.dot`. The interpreter multiplies bfloat16 wrongly, and raises no error."""
    return tl.float32 if IS_INTERPRETED else triton_type(dtype)


def triton_type(dtype: torch.dtype) -> Any:
    return getattr(tl, str(dtype).removeprefix("torch."))


def jit(function: Callable[..., Any]) -> Any:
    """Triton would compile again for an integer that is 1 or a multiple of 16, and so stall a step that serves."""
    counts = [name for name, kind in function.__annotations__.items() if kind is int]
    return triton.jit(function, do_not_specialize=counts)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """The first argument is a tensor on the current device. From Hopper on, a kernel starts while the one before it
    is ending (programmatic dependent launch), so each takes EARLY and calls `await_inputs`."""
    if IS_INTERPRETED:
        with np.errstate(all="ignore"):  # A GPU does not warn of overflow either.
            kernel[grid](*arguments, **constants, EARLY=False)
    else:
        is_early = gpu_of(arguments[0].device).capability >= 90
        kernel[grid](*arguments, **constants, EARLY=is_early, launch_pdl=is_early)


def check(tensor: torch.Tensor, *shape: int, dtype: torch.dtype | None = None) -> None:
    """A kernel sees only an address, and would read whatever lies there."""
    if tensor.shape != shape or tensor.dtype != (dtype or tensor.dtype) or not tensor.is_contiguous():
        found = f"{tensor.dtype} {list(tensor.shape)} with strides {list(tensor.stride())}"
        raise ValueError(f"a kernel needs a contiguous {dtype or 'tensor'} {list(shape)}, and was given {found}")


@jit
def await_inputs(EARLY: tl.constexpr) -> None:
    """Every program must call this, before it writes anything or reads what another kernel wrote."""
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()


def _interpreted_rounding(x: Any, kind: Any) -> Any:
    if kind != tl.bfloat16:
        return x.to(kind).to(tl.float32)
    bits = x.to(tl.float32).to(tl.int32, bitcast=True)  # The interpreter's own cast would cut the low bits off.
    return (bits + 0x7FFF + (bits >> 16 & 1) >> 16 << 16).to(tl.float32, bitcast=True)


@jit
def _cast(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return x.to(TYPE)


# An operand for `tl.dot`, where its rounding matters: the interpreter gets a GPU's values, though in float32.
rounded: Any = _interpreted_rounding if IS_INTERPRETED else _cast


def _interpreted_range(start: Any, stop: Any, step: Any, num_stages: int = 1) -> Iterator[Any]:
    while start < stop:
        yield start
        start = start + step


# With numpy 2.4, Triton 3.6's interpreter cannot take a range's bounds from memory.
steps: Any = _interpreted_range if IS_INTERPRETED else tl.range
