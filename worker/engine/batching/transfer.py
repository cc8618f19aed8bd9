"""Copies between the host and a device that do not wait for the device to catch up."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

# Triton compiles a kernel anew for an address that is not a multiple of 16 bytes.
_ALIGNMENT = 4


def upload(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """On a CPU the result shares the array's memory."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class Parcel:
    """Arrays of int32 laid end to end, so that one copy takes them all to a device."""

    def __init__(self, arrays: Sequence[NDArray[np.int32]], device: torch.device) -> None:
        self._arrays, self._device = arrays, device
        *self._starts, self.size = accumulate((array.size + -array.size % _ALIGNMENT for array in arrays), initial=0)
        # torch keeps pinned memory from being used again until a copy out of it has run.
        self._staged = torch.empty(self.size, dtype=torch.int32, pin_memory=device.type == "cuda")
        staged = self._staged.numpy()
        for start, array in zip(self._starts, arrays, strict=True):
            staged[start : start + array.size] = array.ravel()

    def send(self, buffer: torch.Tensor | None = None) -> torch.Tensor:
        """To the start of `buffer`, or else to a new one."""
        if buffer is None:
            return self._staged.to(self._device, non_blocking=True)
        return buffer[: self.size].copy_(self._staged, non_blocking=True)

    def views(self, buffer: torch.Tensor) -> list[torch.Tensor]:
        """Where each array lies once it has been sent."""
        pairs = zip(self._starts, self._arrays, strict=True)
        return [buffer[start : start + array.size].view(array.shape) for start, array in pairs]


class Download:
    """Tensors on their way to the host. Waiting for them does not wait for work that was queued after them."""

    def __init__(self, *tensors: torch.Tensor) -> None:
        self._tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        device = tensors[0].device
        self._arrived = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def wait(self) -> list[Any]:
        """Each tensor as nested lists."""
        if self._arrived:
            self._arrived.synchronize()
        return [tensor.tolist() for tensor in self._tensors]
