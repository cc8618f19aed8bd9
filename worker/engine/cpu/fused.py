"""Runs a DecoderSpec on the CPU, in one call of the kernels for each step."""

import ctypes
from itertools import accumulate, pairwise, starmap

import torch

from worker.engine.batching.batch import Batch, CacheSize, PagedModel
from worker.engine.cpu.attention import CpuAttention
from worker.engine.cpu.library import CDecoder, CLayer, CMatrix, CRope, address
from worker.engine.cpu.packing import Packer
from worker.engine.decoder.source import WeightSource, norm_weight
from worker.engine.decoder.spec import DecoderSpec, Layer, Linear, Norm, Rope
from worker.engine.protocol import UnsupportedError


class FusedModel(PagedModel):
    """Releases each layer's weights once it has packed them, so that they need not be held twice."""

    def __init__(self, spec: DecoderSpec, source: WeightSource, packer: Packer) -> None:
        # The kernels size their working memory by the first layer, so every other must have the same widths.
        if len({(shape.heads, shape.kv_heads, shape.dim) for shape in spec.shapes}) > 1:
            raise UnsupportedError("its layers' attention differs in width")
        width = source[spec.layers[0].feed_forward.down.weights[0]].shape[1]
        self._attention = CpuAttention(packer.kernels, spec.shapes)
        self.page_size, self.shapes = self._attention.page_size, spec.shapes
        self._spec, self._packer = spec, packer
        self._kept: list[object] = []  # The structures hold bare addresses.

        ropes = spec.ropes
        self._ropes = (CRope * len(ropes))(*map(self._rope, ropes))
        layers = [self._layer(layer, source, width, ropes.index(layer.mixer.rope)) for layer in spec.layers]
        self._layers = (CLayer * len(layers))(*layers)
        embedding, table = Linear((spec.embedding,)), (spec.hidden_size, spec.vocab_size)
        [head] = self._matrices(spec.head, source, *table)
        self._decoder = CDecoder(
            layers=ctypes.addressof(self._layers),
            ropes=ctypes.addressof(self._ropes),
            final_norm=self._norm(spec.final_norm, source),
            embedding=head if embedding == spec.head else self._matrices(embedding, source, *table)[0],
            head=head,
            num_layers=len(self._layers),
            num_ropes=len(self._ropes),
            hidden=spec.hidden_size,
            gelu=spec.layers[0].feed_forward.activation == "gelu_tanh",
            epsilon=spec.norm_epsilon,
            embedding_scale=spec.embedding_scale,
        )

    @property
    def progress(self) -> int:
        return int(self._decoder.layers_done)

    def allocate(self, size: CacheSize) -> None:
        self._attention.allocate(size)
        for layer, attention in zip(self._layers, self._attention.layers, strict=True):
            layer.attention = attention

    def forward(self, batch: Batch) -> torch.Tensor:
        logits = self._packer.kernels.decode(self._decoder, batch)
        if cap := self._spec.logit_soft_cap:
            logits.div_(cap).tanh_().mul_(cap)
        return logits[:, : self._spec.vocab_size]

    def _layer(self, layer: Layer, source: WeightSource, width: int, rope: int) -> CLayer:
        attention, feed_forward, hidden = layer.mixer, layer.feed_forward, self._spec.hidden_size
        heads, kv_heads, dim = attention.shape.heads, attention.shape.kv_heads, attention.shape.dim
        return CLayer(
            *self._matrices(attention.qkv, source, hidden, heads * dim, kv_heads * dim, kv_heads * dim),
            *self._matrices(attention.out, source, heads * dim, hidden),
            *self._matrices(feed_forward.gate_up, source, hidden, width, width),
            *self._matrices(feed_forward.down, source, width, hidden),
            attention_norm=self._norm(layer.mixer_norm, source),
            query_norm=self._norm(attention.query_norm, source, dim),
            key_norm=self._norm(attention.key_norm, source, dim),
            post_attention_norm=self._norm(layer.post_mixer_norm, source),
            mlp_norm=self._norm(layer.feed_forward_norm, source),
            post_mlp_norm=self._norm(layer.post_feed_forward_norm, source),
            rope=rope,
        )

    def _rope(self, rope: Rope) -> CRope:
        pairs = len(rope.frequencies)
        return CRope(self._keep("RoPE", torch.tensor(rope.frequencies), pairs), pairs, rope.is_interleaved, rope.scale)

    def _matrices(self, linear: Linear, source: WeightSource, depth: int, *outputs: int) -> list[CMatrix]:
        """One for each projection, even if the checkpoint has merged them, since each may have its own format."""
        sizes = [sum(outputs)] if len(linear.weights) == 1 else outputs
        for name, size in zip(linear.weights, sizes, strict=True):
            if (found := tuple(source[name].shape)) != (size, depth):
                raise ValueError(f"the CPU kernels need {name} as {(size, depth)}, not {found}")
        weights = [source[name] for name in linear.weights]
        biases: list[torch.Tensor | None] = [source[name] for name in linear.biases]
        biases = biases or [None] * len(weights)
        if len(weights) == len(outputs):
            matrices = [self._packer.pack(weight, bias) for weight, bias in zip(weights, biases, strict=True)]
        else:
            parts = starmap(range, pairwise(accumulate(outputs, initial=0)))
            matrices = [self._packer.pack(weights[0], biases[0], rows) for rows in parts]
        source.release(linear.weights)
        self._kept += matrices
        return [matrix.struct for matrix in matrices]

    def _norm(self, norm: Norm | None, source: WeightSource, size: int | None = None) -> int | None:
        size = size or self._spec.hidden_size
        return None if norm is None else self._keep(norm.weight, norm_weight(norm, source), size)

    def _keep(self, name: str, values: torch.Tensor, size: int) -> int:
        self._kept.append(values)
        return address(name, values, torch.float32, size)
