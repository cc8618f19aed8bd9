"""A CUDA graph for a CPU. Like a real one, it keeps the tensors that a run used and none of its Python, and it refuses
a run that waits for the device or copies from the host."""

from contextlib import contextmanager

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from worker.engine.cuda import graphs

aten = torch.ops.aten
# These give the host a value, or a tensor whose size depends on the device's data, or take data from the host.
WAITS = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select}
WAITS |= {aten._unique2, aten.unique_dim, aten.bincount, aten.lift_fresh, aten._grouped_mm}


def is_a_wait(operation, arguments):
    indices = arguments[1] if operation.overloadpacket in (aten.index, aten.index_put_) else ()
    return operation.overloadpacket in WAITS or any(one is not None and one.dtype == torch.bool for one in indices)


class PlainOperations(TorchDispatchMode):
    """Inference mode hands over `to`, `linear` and their like whole. This gives `run` the operations inside them."""

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        with self:
            result = operation.decompose(*arguments, **options or {})
        return self.run(operation, arguments, options or {}) if result is NotImplemented else result


class Recording(PlainOperations):
    def __init__(self):
        super().__init__()
        self.calls = []

    def run(self, operation, arguments, options):
        if is_a_wait(operation, arguments):
            raise RuntimeError(f"called a synchronizing CUDA operation: {operation}")
        result = operation(*arguments, **options)

        def again():
            fresh = operation(*arguments, **options)
            for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)

        self.calls.append(again)
        return result

    @np.errstate(all="ignore")  # As `launch` has it.
    def replay(self):
        for call in self.calls:
            call()


def install(monkeypatch):
    launch = InterpretedFunction.run

    def record(run):
        recording = Recording()

        def only_note(kernel, *arguments, **options):
            """A capture runs nothing."""
            recording.calls.append(lambda: launch(kernel, *arguments, **options))

        def refuse(_):
            raise RuntimeError("called a synchronizing CUDA operation: tolist")

        with monkeypatch.context() as patch:
            patch.setattr(InterpretedFunction, "run", lambda *_, **__: None)  # The warm-up is all padding.
            run()
            patch.setattr(InterpretedFunction, "run", only_note)
            patch.setattr(torch.Tensor, "tolist", refuse)
            with recording:
                run()
        return recording.replay

    monkeypatch.setattr(graphs, "can_record", lambda _: True)
    monkeypatch.setattr(graphs, "recording", contextmanager(lambda _: (yield record)))
