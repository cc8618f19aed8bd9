"""Runs a DecoderSpec on the CPU, as one native call a step."""

import ctypes

import torch

from worker.engine.batching.batch import Batch, PagedModel
from worker.engine.cpu.attention import NativeAttention
from worker.engine.cpu.library import CBatch, CDecoder, CLayer, CMatrix, CRope
from worker.engine.cpu.packing import Packer
from worker.engine.decoder.source import WeightSource, norm_weight
from worker.engine.decoder.spec import DecoderSpec, Layer, Linear, Norm, Rope
from worker.engine.protocol import UnsupportedError


class FusedModel(PagedModel):
    """Releases each layer's weights once it has packed them, so that they need not be held twice."""

    def __init__(self, spec: DecoderSpec, source: WeightSource, packer: Packer) -> None:
        if any((shape.heads + 2 * shape.kv_heads) * shape.dim % 32 for shape in spec.shapes):
            raise UnsupportedError("its attention's width is not a multiple of 32")
        self._attention = NativeAttention(packer.kernels, spec.shapes)
        self.page_size = self._attention.page_size
        self._spec, self._packer = spec, packer
        self._kept: list[object] = []  # The structures hold bare addresses.

        ropes = spec.ropes
        self._ropes = (CRope * len(ropes))(*map(self._rope, ropes))
        layers = [self._layer(layer, source, ropes.index(layer.mixer.rope)) for layer in spec.layers]
        self._layers = (CLayer * len(layers))(*layers)
        embedding, head = Linear((spec.embedding,)), self._matrix(spec.head, source)
        self._decoder = CDecoder(
            layers=ctypes.addressof(self._layers),
            ropes=ctypes.addressof(self._ropes),
            final_norm=self._norm(spec.final_norm, source),
            embedding=head if embedding == spec.head else self._matrix(embedding, source),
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
        kernels, rows = self._packer.kernels, len(batch.wanted)
        logits = torch.empty(rows, self._decoder.head.outputs)
        ids, wanted = batch.ids.ctypes.data, batch.wanted.ctypes.data
        given = 0 if batch.embeddings is None else batch.embeddings.float().contiguous()
        kernels.run("run_decoder", self._decoder, CBatch.of(batch), ids, given, wanted, rows, logits, kernels.threads)
        if cap := self._spec.logit_softcap:
            logits.div_(cap).tanh_().mul_(cap)
        return logits[:, : self._spec.vocab_size]

    def _layer(self, layer: Layer, source: WeightSource, rope: int) -> CLayer:
        attention, feed_forward = layer.mixer, layer.feed_forward
        width = source[feed_forward.down.weights[0]].shape[1]
        # A vector of gates, then the vector that it gates, and so on.
        order = torch.arange(2 * width).view(2, -1, self._packer.kernels.lanes).transpose(0, 1)
        return CLayer(
            qkv=self._matrix(attention.qkv, source),
            out=self._matrix(attention.out, source),
            gate_up=self._matrix(feed_forward.gate_up, source, order.flatten()),
            down=self._matrix(feed_forward.down, source),
            attention_norm=self._norm(layer.mixer_norm, source),
            query_norm=self._norm(attention.query_norm, source),
            key_norm=self._norm(attention.key_norm, source),
            post_attention_norm=self._norm(layer.post_mixer_norm, source),
            mlp_norm=self._norm(layer.feed_forward_norm, source),
            post_mlp_norm=self._norm(layer.post_feed_forward_norm, source),
            rope=rope,
        )

    def _rope(self, rope: Rope) -> CRope:
        return CRope(self._keep(torch.tensor(rope.frequencies)), len(rope.frequencies), rope.is_interleaved, rope.scale)

    def _matrix(self, linear: Linear, source: WeightSource, order: torch.Tensor | None = None) -> CMatrix:
        bias = torch.cat([source[name] for name in linear.biases]) if linear.biases else None
        matrix = self._packer.pack(*(source[name] for name in linear.weights), bias=bias, order=order)
        source.release(linear.weights)
        self._kept.append(matrix)
        return matrix.struct

    def _norm(self, norm: Norm | None, source: WeightSource) -> int | None:
        return None if norm is None else self._keep(norm_weight(norm, source))

    def _keep(self, values: torch.Tensor) -> int:
        self._kept.append(values)
        return values.data_ptr()
