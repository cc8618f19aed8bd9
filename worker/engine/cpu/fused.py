"""Runs a DecoderSpec on the CPU, in one call of the kernels for each step."""

import ctypes

import torch

from worker.engine.batching.batch import Batch, PagedModel
from worker.engine.cpu.attention import CpuAttention
from worker.engine.cpu.library import CDecoder, CLayer, CMatrix, CRope, address
from worker.engine.cpu.packing import Packer
from worker.engine.decoder.source import WeightSource, norm_weight
from worker.engine.decoder.spec import DecoderSpec, Layer, Linear, Norm, Rope
from worker.engine.protocol import UnsupportedError


class FusedModel(PagedModel):
    """Releases each layer's weights once it has packed them, so that they need not be held twice."""

    def __init__(self, spec: DecoderSpec, source: WeightSource, packer: Packer) -> None:
        if any((shape.heads + 2 * shape.kv_heads) * shape.dim % 32 for shape in spec.shapes):
            raise UnsupportedError("its attention's width is not a multiple of 32")
        # The kernels size their working memory by the first layer, so every other must have the same widths.
        if len({(shape.heads, shape.kv_heads, shape.dim) for shape in spec.shapes}) > 1:
            raise UnsupportedError("its layers' attention differs in width")
        width = source[spec.layers[0].feed_forward.down.weights[0]].shape[1]
        self._attention = CpuAttention(packer.kernels, spec.shapes)
        self.page_size = self._attention.page_size
        self._spec, self._packer = spec, packer
        self._kept: list[object] = []  # The structures hold bare addresses.

        ropes = spec.ropes
        self._ropes = (CRope * len(ropes))(*map(self._rope, ropes))
        layers = [self._layer(layer, source, width, ropes.index(layer.mixer.rope)) for layer in spec.layers]
        self._layers = (CLayer * len(layers))(*layers)
        embedding, table = Linear((spec.embedding,)), (spec.vocab_size, spec.hidden_size)
        head = self._matrix(spec.head, source, table)
        self._decoder = CDecoder(
            layers=ctypes.addressof(self._layers),
            ropes=ctypes.addressof(self._ropes),
            final_norm=self._norm(spec.final_norm, source),
            embedding=head if embedding == spec.head else self._matrix(embedding, source, table),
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

    def allocate(self, num_pages: int) -> None:
        self._attention.allocate(num_pages)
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
        # Interleave the gate and up projections a vector at a time, so that one tile computes both.
        order = torch.arange(2 * width).view(2, -1, self._packer.kernels.lanes).transpose(0, 1)
        return CLayer(
            qkv=self._matrix(attention.qkv, source, ((heads + 2 * kv_heads) * dim, hidden)),
            out=self._matrix(attention.out, source, (hidden, heads * dim)),
            gate_up=self._matrix(feed_forward.gate_up, source, (2 * width, hidden), order.flatten()),
            down=self._matrix(feed_forward.down, source, (hidden, width)),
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

    def _matrix(
        self, linear: Linear, source: WeightSource, shape: tuple[int, int], order: torch.Tensor | None = None
    ) -> CMatrix:
        bias = torch.cat([source[name] for name in linear.biases]) if linear.biases else None
        matrix = self._packer.pack(*(source[name] for name in linear.weights), bias=bias, order=order)
        if (found := (matrix.struct.rows, matrix.struct.depth)) != shape:
            raise ValueError(f"the CPU kernels need {linear.weights[0]} as {shape}, not {found}")
        source.release(linear.weights)
        self._kept.append(matrix)
        return matrix.struct

    def _norm(self, norm: Norm | None, source: WeightSource, size: int | None = None) -> int | None:
        size = size or self._spec.hidden_size
        return None if norm is None else self._keep(norm.weight, norm_weight(norm, source), size)

    def _keep(self, name: str, values: torch.Tensor, size: int) -> int:
        self._kept.append(values)
        return address(name, values, torch.float32, size)
