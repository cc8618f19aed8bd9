"""Runs a DecoderSpec on the CPU, in one call of the kernels for each step."""

import torch

from worker.engine.batching.batch import Batch, CacheSize, PagedModel
from worker.engine.bridge.lora import Adapters
from worker.engine.cpu.attention import allocate_pages
from worker.engine.cpu.layers import PackedDecoder
from worker.engine.cpu.library import reserve
from worker.engine.cpu.packing import Packer
from worker.engine.cpu.structs import PAGE_SIZE
from worker.engine.decoder.source import WeightSource
from worker.engine.decoder.spec import DecoderSpec
from worker.engine.protocol import UnsupportedError


class FusedModel(PagedModel):
    page_size = PAGE_SIZE

    def __init__(self, spec: DecoderSpec, source: WeightSource, packer: Packer, adapters: Adapters) -> None:
        if not spec.shapes:
            raise UnsupportedError("none of its layers has attention")
        self.shapes, self.state_bytes = spec.shapes, spec.state_bytes
        self._spec, self._kernels, self._adapters = spec, packer.kernels, adapters
        self._decoder = PackedDecoder(spec, source, packer, adapters.names)
        self._cache: list[torch.Tensor] = []

    @property
    def progress(self) -> int:
        return int(self._decoder.struct.layers_done)

    def allocate(self, size: CacheSize) -> None:
        layers = self._decoder.layers
        attentions = [layer.attention for layer in layers if layer.attention.heads]
        self._cache = allocate_pages(attentions, self.shapes, size, self._kernels.dtype)
        self._decoder.struct.num_states = size.states
        for recurrence in (layer.recurrence for layer in layers if layer.recurrence.channels):
            self._cache.append(states := reserve(size.states * recurrence.state_size * 4))
            recurrence.states = states.data_ptr()

    def forward(self, batch: Batch) -> torch.Tensor:
        adapters = self._adapters.numbers_of(batch) if any(batch.adapters) else None
        logits = self._kernels.decode(self._decoder.struct, batch, adapters)
        if cap := self._spec.logit_soft_cap:
            logits.div_(cap).tanh_().mul_(cap)
        return logits[:, : self._spec.vocab_size]
