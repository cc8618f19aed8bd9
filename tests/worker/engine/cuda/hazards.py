"""Makes Triton's interpreter refuse what only a GPU would get wrong.

The interpreter runs programs one after another, and gives zeros for a masked load. A GPU runs them in any order, and
gives anything.
"""

import numpy as np
import pytest
import torch
from triton.runtime import interpreter


class HazardError(Exception):
    pass


def _joined(accesses):
    """Each address that was touched, and the number of the program that touched it."""
    programs = np.repeat([program for _, program in accesses], [len(addresses) for addresses, _ in accesses])
    return np.concatenate([np.empty(0, np.uint64), *(addresses for addresses, _ in accesses)]), programs


def _check_races(name, loads, stores):
    written, writers = _joined(stores)
    addresses, first = np.unique(written, return_index=True)
    for verb, (touched, programs) in (("writes", (written, writers)), ("reads", _joined(loads))):
        if len(addresses):
            at = np.searchsorted(addresses, touched).clip(max=len(addresses) - 1)
            if ((addresses[at] == touched) & (writers[first][at] != programs)).any():
                raise HazardError(f"A program of {name} {verb} what another writes")


@pytest.fixture(autouse=True)
def as_strict_as_a_gpu(monkeypatch):
    """A module that imports this has it in every test."""
    builder, launch = interpreter.interpreter_builder, interpreter.GridExecutor.__call__
    load, store, loads, stores, extents = builder.create_masked_load, builder.create_masked_store, [], [], []

    def note(accesses, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if len(addresses):
            low, high = addresses.min(), addresses.max()
            if not any(start <= low and high < end for start, end in extents):
                raise HazardError("An address lies outside the kernel's tensors")
            accesses.append((addresses, np.ravel_multi_index(builder.grid_idx, builder.grid_dim)))

    def checked_load(pointers, mask, other, *more):
        note(loads, pointers, mask)
        loaded = load(pointers, mask, other, *more)
        if other is None:  # With every bit set, a float is NaN and an integer is -1.
            data = loaded.data
            data.view(f"i{data.itemsize}")[~np.broadcast_to(mask.data, data.shape).astype(bool)] = -1
        return loaded

    def checked_store(pointers, value, mask, *more):
        note(stores, pointers, mask)
        return store(pointers, value, mask, *more)

    def checked_launch(self, *arguments, **constants):
        loads[:], stores[:] = [], []
        extents[:] = [_extent(one) for one in arguments if isinstance(one, torch.Tensor) and one.numel()]
        launch(self, *arguments, **constants)
        _check_races(self.fn.__name__, loads, stores)

    monkeypatch.setattr(builder, "create_masked_load", checked_load)
    monkeypatch.setattr(builder, "create_masked_store", checked_store)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", checked_launch)


def _extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize
