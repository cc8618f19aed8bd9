"""The attention back end on the compiled kernels, which read KV pages in place."""

import torch

from worker.engine.batching.attention import AttentionShape, LayerAttention
from worker.engine.batching.batch import Batch, CacheSize
from worker.engine.cpu.library import PAGE_SIZE, CAttention, CBatch, Kernels, address, reserve
from worker.engine.protocol import UnsupportedError


class CpuAttention:
    page_size = PAGE_SIZE
    device = torch.device("cpu")

    def __init__(self, kernels: Kernels, shapes: list[AttentionShape]) -> None:
        if any(shape.dim % 16 for shape in shapes):
            raise UnsupportedError("its heads' size is not a multiple of 16")
        self._kernels = kernels
        self.shapes = shapes
        self._pools: list[torch.Tensor] = []
        self.layers: list[CAttention] = []

    def allocate(self, size: CacheSize) -> None:
        num_pages = size.pages
        page_bytes = [PAGE_SIZE * shape.values_per_token * self._kernels.dtype.itemsize for shape in self.shapes]
        # Without the small start, a worker's warm-up request would commit a huge page in every layer.
        self._pools = [reserve(num_pages * size, small_start=size) for size in page_bytes]
        self.layers = [_layer(pool, num_pages, shape) for pool, shape in zip(self._pools, self.shapes, strict=True)]

    def prepare(self, batch: Batch) -> LayerAttention:
        kernels, tokens = self._kernels, CBatch.of(batch)

        def attend(layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
            qkv = torch.cat([query, key, value], dim=1).float().contiguous()
            return kernels.attend(self.layers[layer], tokens, qkv).to(query.dtype)

        return attend


def _layer(pool: torch.Tensor, num_pages: int, shape: AttentionShape) -> CAttention:
    sinks = None if shape.sinks is None else address("sinks", shape.sinks, torch.float32, shape.heads)
    sizes = (num_pages, shape.heads, shape.kv_heads, shape.dim, shape.window or 0)
    return CAttention(pool.data_ptr(), *sizes, sinks, shape.scale, shape.soft_cap or 0)
