"""Runs a DecoderSpec on the Triton kernels, with torch's products for plain weights."""

from functools import partial
from itertools import count
from typing import NamedTuple

import torch
from torch.nn.functional import embedding, linear

from worker.engine.batching.batch import CacheSize
from worker.engine.bridge.lora import Adapters
from worker.engine.cuda.attention import TritonAttention
from worker.engine.cuda.feed_forward import Dense, Mixture
from worker.engine.cuda.graphs import MAX_TOKENS
from worker.engine.cuda.kernels.cache import Rotation, axes_by_value, signed_frequencies
from worker.engine.cuda.kernels.layers import add_and_norm, gate
from worker.engine.cuda.mixers import AttentionMixer, ConvolutionMixer, DeltaMixer, TritonMixer
from worker.engine.cuda.model import Forward, Step
from worker.engine.cuda.parts import Loader, Product, Tokens
from worker.engine.cuda.products import TritonMatrix
from worker.engine.decoder.source import WeightSource, norm_weight
from worker.engine.decoder.spec import (
    Activation,
    Attention,
    DecoderSpec,
    Experts,
    GatedDelta,
    Layer,
    LayerInput,
    LayerInputs,
    Mixer,
    Norm,
    Rope,
)
from worker.engine.quantized.weight import PackedWeight


class _Rope:
    def __init__(self, spec: Rope, device: torch.device) -> None:
        self._spec, self._frequencies = spec, signed_frequencies(spec).to(device)
        self._axes = axes_by_value(spec).to(device) if spec.axes else None

    def __call__(self, step: Step) -> Rotation:
        places = step.positions[:, None] if self._axes is None else step.coordinates.index_select(1, self._axes)
        angles = places * self._frequencies
        return Rotation(self._spec, angles.cos(), angles.sin())


class _LayerInputs:
    def __init__(self, spec: LayerInputs, load: Loader) -> None:
        self._spec, self._embedding = spec, load.source[spec.embedding]
        self._projection, self._norm = load.product(spec.projection), norm_weight(spec.norm, load.source)
        self._epsilon = load.epsilon / spec.projection_scale**2  # A scale before a norm changes nothing else.

    def __call__(self, x: torch.Tensor, tokens: Tokens) -> torch.Tensor:
        """[token, layer, size]"""
        spec, ids = self._spec, tokens.step.ids
        own = embedding(ids.masked_fill(ids < 0, spec.image_id), self._embedding).float() * spec.embedding_scale
        parts = (own.view(-1, spec.size), self._projection(x, tokens).view(-1, spec.size))
        inputs = add_and_norm(*parts, None, self._epsilon, post_weight=self._norm, sum_scale=0.5**0.5)
        return inputs.view(len(x), -1, spec.size)


class _LayerInput(NamedTuple):
    gate: Product
    out: Product
    norm: torch.Tensor
    activation: Activation

    @classmethod
    def of(cls, spec: LayerInput, load: Loader) -> "_LayerInput":
        products = load.product(spec.gate), load.product(spec.out)
        return cls(*products, norm_weight(spec.norm, load.source), spec.activation)


class _Layer(NamedTuple):
    mixer: TritonMixer
    out: Product
    post_mixer_norm: torch.Tensor | None
    feed_forward_norm: torch.Tensor
    feed_forward: Dense | Mixture
    post_feed_forward_norm: torch.Tensor | None
    layer_input: _LayerInput | None
    output_scale: float
    # The next layer's first norm, or the final one.
    next_norm: torch.Tensor


class TritonDecoder(Forward):
    max_graph_tokens = MAX_TOKENS
    progress = 0

    def __init__(self, spec: DecoderSpec, source: WeightSource, adapters: Adapters) -> None:
        self._last_storing = max(index for index, layer in enumerate(spec.layers) if _stores(layer.mixer))
        after = len(spec.layers) - 1 - self._last_storing
        self.attention = TritonAttention(spec.shapes, source.dtype, last_for_wanted=after)
        self.vocab_size, self.state_bytes = spec.vocab_size, spec.state_bytes
        self._spec, self._embedding, self._head = spec, source[spec.embedding], source.stack(spec.head.weights)
        self._first_norm = norm_weight(spec.layers[0].mixer_norm, source)
        load, ropes, attentions = Loader(source, adapters, spec.norm_epsilon), spec.ropes, count()
        self._ropes = [_Rope(rope, source.device) for rope in ropes]
        self._layer_inputs = _LayerInputs(spec.layer_inputs, load) if spec.layer_inputs else None

        def load_mixer(mixer: Mixer) -> TritonMixer:
            if isinstance(mixer, Attention):
                return AttentionMixer(mixer, load, self.attention, next(attentions), ropes.index(mixer.rope))
            return DeltaMixer(mixer, load) if isinstance(mixer, GatedDelta) else ConvolutionMixer(mixer, load)

        def load_layer(layer: Layer, next_norm: Norm) -> _Layer:
            block = layer.feed_forward
            return _Layer(
                mixer=load_mixer(layer.mixer),
                out=load.product(layer.mixer.out),
                post_mixer_norm=load.norm(layer.post_mixer_norm),
                feed_forward_norm=norm_weight(layer.feed_forward_norm, source),
                feed_forward=Mixture(block, load) if isinstance(block, Experts) else Dense(block, load),
                post_feed_forward_norm=load.norm(layer.post_feed_forward_norm),
                layer_input=_LayerInput.of(layer.layer_input, load) if layer.layer_input else None,
                output_scale=layer.output_scale,
                next_norm=norm_weight(next_norm, source),
            )

        next_norms = [*(layer.mixer_norm for layer in spec.layers[1:]), spec.final_norm]
        self._layers = [load_layer(*pair) for pair in zip(spec.layers, next_norms, strict=True)]

    def allocate(self, size: CacheSize) -> None:
        self.attention.allocate(size)
        for layer in self._layers:
            layer.mixer.allocate(size.states)

    def run(self, step: Step, logits: torch.Tensor, *, is_graph: bool) -> None:
        spec, tokens = self._spec, Tokens(step, [rope(step) for rope in self._ropes])
        add = partial(add_and_norm, epsilon=spec.norm_epsilon, scale=spec.residual_scale)
        residual, x = self._embed(step)
        inputs = self._layer_inputs(residual.to(x.dtype), tokens) if self._layer_inputs else None
        for index, layer in enumerate(self._layers):
            x = layer.mixer(x, tokens)
            if index == self._last_storing:  # What follows feeds nothing but the logits.
                x, residual = x.index_select(0, step.wanted), residual.index_select(0, step.wanted)
                tokens.are_wanted = True
            x = add(residual, layer.out(x, tokens), layer.feed_forward_norm, post_weight=layer.post_mixer_norm)
            x, norm, scale = layer.feed_forward(x, residual, tokens), layer.post_feed_forward_norm, spec.residual_scale
            if (own := layer.layer_input) and inputs is not None:
                gates = own.gate(add(residual, x, None, post_weight=norm), tokens)
                x = own.out(gate(gates, tokens.rows_of(inputs)[:, index], own.activation), tokens)
                norm, scale = own.norm, 1.0
            if step.embeddings is not None and index + 1 < step.embeddings.shape[1]:
                more = _given(tokens.rows_of(step.ids), step.embeddings[:, index + 1])
                residual.add_(more, alpha=1 / layer.output_scale)
            x = add(residual, x, layer.next_norm, post_weight=norm, scale=scale, sum_scale=layer.output_scale)
            self.progress += 1
        self._fill_logits(logits, x)

    def _embed(self, step: Step) -> tuple[torch.Tensor, torch.Tensor]:
        """The residual stream, and its first norm."""
        spec, ids = self._spec, step.ids
        residual = torch.zeros(len(ids), spec.hidden_size, device=ids.device)
        if step.embeddings is None:
            x = embedding(ids, self._embedding)
        else:  # An image's rows are not scaled, so they go straight into the stream.
            residual += _given(ids, step.embeddings[:, 0])
            x = embedding(ids.clamp(min=0), self._embedding).masked_fill_((ids < 0)[:, None], 0)
        return residual, add_and_norm(residual, x, self._first_norm, spec.norm_epsilon, scale=spec.embedding_scale)

    def _fill_logits(self, logits: torch.Tensor, x: torch.Tensor) -> None:
        if isinstance(self._head, PackedWeight):
            TritonMatrix(self._head.packed).fill(logits, x)
        elif x.is_cuda and x.dtype != torch.float32:
            torch.mm(x, self._head.T, out_dtype=torch.float32, out=logits)  # Large logits are coarse in 16 bits.
        else:
            logits.copy_(linear(x, self._head))
        if cap := self._spec.logit_soft_cap:
            logits.div_(cap).tanh_().mul_(cap)


def _stores(mixer: Mixer) -> bool:
    return not isinstance(mixer, Attention) or mixer.shape.reads_from is None


def _given(ids: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """For each of an image's tokens its row, and for any other zeros."""
    return embedding((-1 - ids).clamp(min=0), rows.to(ids.device)).where((ids < 0)[:, None], 0)
