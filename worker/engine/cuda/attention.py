"""The attention back end on the Triton kernels: each layer's KV pages, and the launches that read and write them."""

from contextlib import nullcontext
from typing import NamedTuple

import torch

from worker.engine.batching.attention import AttentionShape, LayerAttention
from worker.engine.batching.batch import Batch, CacheSize, Ints, StepSize, padded
from worker.engine.batching.transfer import Parcel
from worker.engine.cuda.kernels.attention import Partials, attend, merge
from worker.engine.cuda.kernels.cache import PAGE_SIZE, HeadNorms, Rotation, rotate_and_cache
from worker.engine.cuda.plan import Planner

# From this many tokens, a slow GPU with a long context may take long enough to be mistaken for hung.
_LONG_STEP = 512


class Plan(NamedTuple):
    """A step's attention, on the device."""

    slots: torch.Tensor
    page_table: torch.Tensor
    # For each planner: decode tiles, prefill tiles and merges.
    tables: list[list[torch.Tensor]]

    @classmethod
    def of(cls, tensors: list[torch.Tensor]) -> "Plan":
        """`tensors` are the arrays from `TritonAttention.plan`, now on the device."""
        slots, *tables, page_table = tensors
        return cls(slots, page_table, [tables[start : start + 3] for start in range(0, len(tables), 3)])


class TritonAttention:
    page_size = PAGE_SIZE

    def __init__(self, shapes: list[AttentionShape], dtype: torch.dtype) -> None:
        self.shapes, self.device, self.dtype = shapes, shapes[0].device, dtype
        planners = [Planner.of(shape, dtype) for shape in shapes]
        self._planners = list(dict.fromkeys(planners))
        self._planner_of = [self._planners.index(planner) for planner in planners]
        # For each layer, keys and values as [page, kv head, offset, dim].
        self._caches: list[tuple[torch.Tensor, torch.Tensor]] = []
        # Layers run one after another, so all share this working memory.
        rows = max(planner.partial_rows for planner in planners)
        heads, dim = max(shape.heads for shape in shapes), max(shape.dim for shape in shapes)
        self._partials = Partials(*(torch.empty(rows * heads * size, device=self.device) for size in (dim, 1)))
        self._layer_numbers = torch.arange(len(shapes), device=self.device)
        self._layer_reached = torch.zeros((), dtype=torch.int64, pin_memory=self.device.type == "cuda")

    @property
    def layer_reached(self) -> int:
        """How far the device has got in its last long step, which the host launched well before."""
        return int(self._layer_reached)

    def allocate(self, size: CacheSize) -> None:
        self._caches = []
        for shape in self.shapes:
            num_pages = size.pages_for(shape.window)
            pool = torch.empty(2, num_pages, shape.kv_heads, PAGE_SIZE, shape.dim, device=self.device, dtype=self.dtype)
            self._caches.append((pool[0], pool[1]))

    def plan(self, batch: Batch, graph: StepSize | None = None) -> list[Ints]:
        """The arrays that a step's attention needs. The page table is last, as only its size varies in a graph."""
        slots = batch.slots if graph is None else padded(batch.slots, graph.tokens, -1)
        return [slots, *(table for planner in self._planners for table in planner.plan(batch, graph)), batch.page_table]

    def run(
        self,
        layer: int,
        plan: Plan,
        qkv: torch.Tensor,
        rotation: Rotation | None = None,
        norms: HeadNorms | None = None,
    ) -> torch.Tensor:
        """One layer's attention, from rows of [queries | keys | values]."""
        shape, cache, index = self.shapes[layer], self._caches[layer], self._planner_of[layer]
        planner, (decode, prefill, merges) = self._planners[index], plan.tables[index]
        queries = rotate_and_cache(qkv, cache, plan.slots, shape, rotation, norms)
        out = torch.empty_like(queries)
        for tiles, tiling in ((prefill, planner.prefill), (decode, planner.decode)):
            if len(tiles):
                attend(queries, cache, out, self._partials, tiles, plan.page_table, shape, tiling.blocks)
        merge(out, self._partials, merges, shape)
        if len(qkv) >= _LONG_STEP:
            self._layer_reached.copy_(self._layer_numbers[layer], non_blocking=True)
        return out

    def over(self, plan: Plan) -> LayerAttention:
        """For a transformers class, which has rotated its own queries and keys."""

        def attend_layer(layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
            # Triton launches on the current GPU, and a split model has several.
            with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
                out = self.run(layer, plan, torch.cat([query, key, value], dim=1).flatten(1).contiguous())
            return out.view(query.shape).to(query.dtype)

        return attend_layer

    def prepare(self, batch: Batch) -> LayerAttention:
        parcel = Parcel(self.plan(batch), self.device)
        return self.over(Plan.of(parcel.views(parcel.send())))
