"""The attention back end on the compiled kernels, which read KV pages in place."""

import torch

from worker.engine.batching.attention import LayerAttention
from worker.engine.batching.batch import Batch, CacheSize
from worker.engine.batching.shape import AttentionShape
from worker.engine.cpu.library import Kernels, reserve
from worker.engine.cpu.structs import PAGE_SIZE, CAttention, CBatch, address
from worker.engine.protocol import UnsupportedError


class CpuAttention:
    page_size = PAGE_SIZE
    device = torch.device("cpu")

    def __init__(self, kernels: Kernels, shapes: list[AttentionShape]) -> None:
        self.shapes, self._kernels = shapes, kernels
        self._layers = list(map(attention_struct, shapes))
        self._pools: list[torch.Tensor] = []

    def allocate(self, size: CacheSize) -> None:
        self._pools = allocate_pages(self._layers, self.shapes, size, self._kernels.dtype)

    def prepare(self, batch: Batch) -> LayerAttention:
        batches = {window: CBatch.of(batch.paged_for(window)) for window in {shape.window for shape in self.shapes}}

        def attend(layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
            qkv = torch.cat([query, key, value], dim=1).float().contiguous()
            return self._kernels.attend(self._layers[layer], batches[self.shapes[layer].window], qkv).to(query.dtype)

        return attend


def attention_struct(shape: AttentionShape) -> CAttention:
    """It has no pages yet."""
    if shape.dim % 16:
        raise UnsupportedError("its heads' size is not a multiple of 16")
    return CAttention(
        heads=shape.heads,
        kv_heads=shape.kv_heads,
        dim=shape.dim,
        window=shape.window or 0,
        is_bidirectional=shape.is_bidirectional,
        is_reader=shape.reads_from is not None,
        sinks=None if shape.sinks is None else address("sinks", shape.sinks, torch.float32, shape.heads),
        scale=shape.scale,
        soft_cap=shape.soft_cap or 0,
    )


def allocate_pages(
    layers: list[CAttention], shapes: list[AttentionShape], size: CacheSize, dtype: torch.dtype
) -> list[torch.Tensor]:
    """Gives each layer its pages. The caller must keep the result for as long as it uses them."""
    pools = []
    for layer, shape in zip(layers, shapes, strict=True):
        if shape.reads_from is None:
            page_bytes, layer.num_pages = (
                PAGE_SIZE * shape.values_per_token * dtype.itemsize,
                size.pages_for(shape.window),
            )
            # Without the small start, a worker's warm-up request would commit a huge page in every layer.
            pools.append(reserve(layer.num_pages * page_bytes, small_start=page_bytes))
            layer.pages = pools[-1].data_ptr()
            continue
        owner = layers[shape.reads_from]
        if (owner.kv_heads, owner.dim, owner.window) != (layer.kv_heads, layer.dim, layer.window):
            raise ValueError("the CPU kernels need a layer to have the sizes of the one whose pages it reads")
        layer.pages, layer.num_pages = owner.pages, owner.num_pages
    return pools
