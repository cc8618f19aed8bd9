"""The attention back end on the Triton kernels: each layer's KV pages, and the launches that read and write them."""

from contextlib import nullcontext
from typing import NamedTuple

import torch

from worker.engine.batching.attention import LayerAttention
from worker.engine.batching.batch import Batch, CacheSize, Ints, StepSize
from worker.engine.batching.shape import AttentionShape
from worker.engine.batching.transfer import Parcel
from worker.engine.cuda.kernels.attention import Partials, attend, merge
from worker.engine.cuda.kernels.cache import PAGE_SIZE, Heads, Rotation, rotate_and_cache
from worker.engine.cuda.plan import Planner, Tables, page_tables

# From this many tokens, a slow GPU with a long context may take long enough to be mistaken for hung.
_LONG_STEP = 512
_PLAIN_HEADS = Heads()


class Plan(NamedTuple):
    """A step's attention, on the device."""

    page_table: torch.Tensor
    # For each planner.
    tables: list[Tables[torch.Tensor]]

    @classmethod
    def of(cls, tensors: list[torch.Tensor]) -> "Plan":
        """`tensors` are the arrays from `TritonAttention.plan`, now on the device."""
        (*tables, page_table), count = tensors, len(Tables._fields)
        return cls(page_table, [Tables(*tables[start : start + count]) for start in range(0, len(tables), count)])


class TritonAttention:
    page_size = PAGE_SIZE

    def __init__(self, shapes: list[AttentionShape], dtype: torch.dtype, *, last_for_wanted: int = 0) -> None:
        """The last `last_for_wanted` layers get only the tokens whose logits are wanted."""
        self.shapes, self.device, self.dtype = shapes, shapes[0].device, dtype
        first = len(shapes) - last_for_wanted
        planners = [Planner.of(shape, dtype, is_for_wanted=layer >= first) for layer, shape in enumerate(shapes)]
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
            if shape.reads_from is not None:
                self._caches.append(self._caches[shape.reads_from])
                continue
            num_pages = size.pages_for(shape.window)
            pool = torch.empty(2, num_pages, shape.kv_heads, PAGE_SIZE, shape.dim, device=self.device, dtype=self.dtype)
            self._caches.append((pool[0], pool[1]))

    def plan(self, batch: Batch, graph: StepSize | None = None) -> list[Ints]:
        """The arrays that a step's attention needs. The page table is last, as only its size varies in a graph."""
        return [*(table for planner in self._planners for table in planner.plan(batch, graph)), page_tables(batch)]

    def run(
        self,
        layer: int,
        plan: Plan,
        qkv: torch.Tensor,
        rotation: Rotation | None = None,
        heads: Heads = _PLAIN_HEADS,
    ) -> torch.Tensor:
        """One layer's attention, from rows of [queries | keys | values]."""
        shape, cache, index = self.shapes[layer], self._caches[layer], self._planner_of[layer]
        planner, (decode, prefill, merges, slots, horizons) = self._planners[index], plan.tables[index]
        queries = rotate_and_cache(qkv, cache, slots, shape, rotation, heads)
        out = torch.empty_like(queries)
        for tiles, tiling in ((prefill, planner.prefill), (decode, planner.decode)):
            if len(tiles):
                attend(queries, cache, out, self._partials, tiles, plan.page_table, horizons, shape, tiling.blocks)
        merge(out, self._partials, merges, shape)
        if len(qkv) >= _LONG_STEP:
            self._layer_reached.copy_(self._layer_numbers[layer], non_blocking=True)
        return out

    def over(self, plan: Plan) -> LayerAttention:
        """For a transformers class, which has rotated its own queries and keys."""

        def attend_layer(layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
            # Triton launches on the current GPU, and a split model has several.
            with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
                parts = [query, key, value] if self.shapes[layer].reads_from is None else [query]
                out = self.run(layer, plan, torch.cat(parts, dim=1).flatten(1).contiguous())
            return out.view(query.shape).to(query.dtype)

        return attend_layer

    def prepare(self, batch: Batch) -> LayerAttention:
        parcel = Parcel(self.plan(batch), self.device)
        return self.over(Plan.of(parcel.views(parcel.send())))
