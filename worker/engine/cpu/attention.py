"""The attention back end on the compiled kernels, which read KV pages in place."""

import torch

from worker.engine.batching.attention import AttentionShape, LayerAttention
from worker.engine.batching.batch import Batch
from worker.engine.cpu.library import PAGE_SIZE, CAttention, CBatch, Kernels, reserve
from worker.engine.protocol import UnsupportedError


class NativeAttention:
    page_size = PAGE_SIZE
    device = torch.device("cpu")

    def __init__(self, kernels: Kernels, shapes: list[AttentionShape]) -> None:
        if any(shape.dim % 16 for shape in shapes):
            raise UnsupportedError("its heads' size is not a multiple of 16")
        self._kernels = kernels
        self._shapes = shapes
        self._pools: list[torch.Tensor] = []
        self.layers: list[CAttention] = []

    def allocate(self, num_pages: int) -> None:
        page_bytes = [PAGE_SIZE * shape.values_per_token * self._kernels.dtype.itemsize for shape in self._shapes]
        # The token that proves a worker would otherwise cost it a huge page in every layer, used or not.
        self._pools = [reserve(num_pages * size, small_start=size) for size in page_bytes]
        self.layers = [_layer(pool, shape) for pool, shape in zip(self._pools, self._shapes, strict=True)]

    def prepare(self, batch: Batch) -> LayerAttention:
        kernels, tokens = self._kernels, CBatch.of(batch)

        def attend(layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
            rows = torch.cat([query, key, value], dim=1).float().contiguous()
            out = torch.empty(query.shape, dtype=kernels.operand)
            kernels.run("run_attention", self.layers[layer], tokens, rows, out, kernels.threads)
            return out.to(query.dtype)

        return attend


def _layer(pool: torch.Tensor, shape: AttentionShape) -> CAttention:
    sinks = None if shape.sinks is None else shape.sinks.data_ptr()
    sizes = (shape.heads, shape.kv_heads, shape.dim, shape.window or 0)
    return CAttention(pool.data_ptr(), *sizes, sinks, shape.scale, shape.softcap or 0)
