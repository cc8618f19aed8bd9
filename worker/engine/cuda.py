"""The CUDA fast path: paged flash attention, and CUDA graphs for the steps that are too small to hide Python."""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn.attention.varlen import varlen_attn
from transformers import PreTrainedModel

from worker.engine.attention import AttentionShape, LayerAttention, TorchPages
from worker.engine.batch import Batch
from worker.engine.bridge import BridgedModel
from worker.engine.protocol import UnsupportedError

# Records a function, and returns one that replays it and gives the same output tensor each time.
Capture = Callable[[Callable[[], torch.Tensor]], Callable[[], torch.Tensor]]


class VarlenAttention(TorchPages):
    page_size = 256  # Flash attention takes no smaller page.

    def __init__(self, shapes: list[AttentionShape], dtype: torch.dtype) -> None:
        if any(shape.softcap or shape.sinks is not None for shape in shapes):
            raise UnsupportedError("flash attention has no soft-capping and no sinks")
        super().__init__(shapes, dtype)

    def prepare(self, batch: Batch) -> LayerAttention:
        arrays = (batch.slots, batch.span_starts, batch.lengths, batch.page_table)
        slots, starts, lengths, table = (torch.from_numpy(array).to(self.device, non_blocking=True) for array in arrays)
        return self.over(slots.long(), starts, lengths, table, int(np.diff(batch.span_starts).max()))

    def over(
        self, slots: torch.Tensor, starts: torch.Tensor, lengths: torch.Tensor, table: torch.Tensor, longest_span: int
    ) -> LayerAttention:
        def attend(layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
            self.write(layer, slots, key, value)
            shape, (keys, values) = self.shapes[layer], self.pools[layer]
            result = varlen_attn(
                query.contiguous(),
                keys,
                values,
                starts,
                None,
                longest_span,
                table.shape[1] * self.page_size,
                scale=shape.scale,
                window_size=(shape.window - 1 if shape.window else -1, 0),
                enable_gqa=shape.heads != shape.kv_heads,
                seqused_k=lengths,
                block_table=table,
            )
            assert isinstance(result, torch.Tensor)
            return result

        return attend


def cuda_capture() -> Capture:
    """Graphs recorded by one of these share their memory, which is safe as they never run together."""
    pool = torch.cuda.graph_pool_handle()

    def capture(run: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        run()  # Libraries set themselves up on first use, which a capture does not allow.
        # Nor does it allow a wait for the device (dynamic RoPE has one), and a capture that fails leaves CUDA in no
        # state for the next path. So a rehearsal raises first.
        torch.cuda.set_sync_debug_mode("error")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=pool):
            output = run()

        def replay() -> torch.Tensor:
            graph.replay()
            return output

        return replay

    return capture


class GraphedModel(BridgedModel):
    """Replays a graph for any small step. Each token is a sequence of its own there, so only their number matters."""

    def __init__(
        self,
        model: PreTrainedModel,
        attention: VarlenAttention,
        new_capture: Callable[[], Capture],
        *,
        max_tokens: int,
        context_length: int,
    ) -> None:
        super().__init__(model, attention)
        self._varlen = attention
        self._new_capture = new_capture
        self._sizes = [1, 2, 4, *range(8, max_tokens + 8, 8)]
        # A row for each token: id, position, slot, then its sequence's pages. One copy fills it.
        width = 3 + -(-context_length // self.page_size)
        self._inputs = torch.zeros(self._sizes[-1], width, dtype=torch.int32, device=attention.device)
        self._padding = np.zeros(width, np.int32)
        self._graphs: dict[int, Callable[[], torch.Tensor]] = {}

    def allocate(self, num_pages: int) -> None:
        self._graphs = {}  # They hold the addresses of the old pages.
        super().allocate(num_pages)
        self._padding[2], self._padding[3:] = num_pages * self.page_size, num_pages
        self._inputs[:] = torch.from_numpy(self._padding)
        capture = self._new_capture()
        # Largest first, so that the others fit in its memory.
        self._graphs = {size: capture(self._step_of(size)) for size in reversed(self._sizes)}

    def forward(self, batch: Batch) -> torch.Tensor:
        count = len(batch.ids)
        size = next((size for size in self._sizes if size >= count), None)
        if size is None or batch.embeddings is not None:
            return super().forward(batch)
        rows = np.tile(self._padding, (size, 1))
        rows[:count, :3] = np.stack([batch.ids, batch.positions, batch.slots], axis=1)
        rows[:count, 3 : 3 + batch.page_table.shape[1]] = batch.page_table.repeat(np.diff(batch.span_starts), axis=0)
        self._inputs[:size].copy_(torch.from_numpy(rows), non_blocking=True)
        logits = self._graphs[size]()
        self.progress += 1
        return logits[torch.from_numpy(batch.wanted).to(logits.device, non_blocking=True)]

    def _step_of(self, size: int) -> Callable[[], torch.Tensor]:
        def step() -> torch.Tensor:
            inputs = self._inputs[:size]
            ids, positions, slots = inputs[:, :3].T.long().contiguous()
            starts = torch.arange(size + 1, dtype=torch.int32, device=inputs.device)
            attend = self._varlen.over(slots, starts, inputs[:, 1] + 1, inputs[:, 3:].contiguous(), 1)
            return self.run(ids, positions, starts[:-1].long(), attend)

        return step
