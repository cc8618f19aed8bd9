"""Fills the kernels' structures from a DecoderSpec, and checks that every weight has the size that they will read."""

import ctypes
from itertools import accumulate, pairwise, starmap

import torch

from worker.engine.cpu.attention import attention_struct
from worker.engine.cpu.packing import Packer
from worker.engine.cpu.structs import (
    MAX_KEY_DIM,
    MAX_TAPS,
    CActivation,
    CDecoder,
    CExperts,
    CFeedForward,
    CLayer,
    CLayerInputs,
    CMatrix,
    CRecurrence,
    CRope,
    address,
)
from worker.engine.decoder.source import ExpertMatrices, WeightSource, norm_weight
from worker.engine.decoder.spec import (
    Activation,
    Attention,
    Clamp,
    DecoderSpec,
    Experts,
    FeedForward,
    GatedDelta,
    Layer,
    LayerInputs,
    Linear,
    Norm,
    Rope,
    ShortConvolution,
)
from worker.engine.protocol import UnsupportedError


class PackedDecoder:
    """Releases each layer's weights once it has packed them, so that they need not be held twice. The structures hold
    bare addresses, so they are valid only as long as this object lives."""

    def __init__(self, spec: DecoderSpec, source: WeightSource, packer: Packer, adapters: list[str]) -> None:
        self._spec, self._source, self._packer, self._adapters = spec, source, packer, adapters
        self._hidden, self._distinct_ropes = _in_vectors(spec.hidden_size), spec.ropes
        self._kept: list[object] = []
        self._ropes = (CRope * len(spec.ropes))(*map(self._rope, spec.ropes))
        self.layers = (CLayer * len(spec.layers))(*map(self._layer, spec.layers))
        embedding, head = Linear((spec.embedding,)), self._matrix(spec.head, self._hidden, spec.vocab_size)
        self.struct = CDecoder(
            layers=ctypes.addressof(self.layers),
            ropes=ctypes.addressof(self._ropes),
            final_norm=self._norm(spec.final_norm),
            embedding=head if embedding == spec.head else self._matrix(embedding, self._hidden, spec.vocab_size),
            head=head,
            layer_inputs=self._layer_inputs(spec.layer_inputs) if spec.layer_inputs else CLayerInputs(),
            num_layers=len(self.layers),
            num_ropes=len(self._ropes),
            hidden=self._hidden,
            num_adapters=len(adapters),
            epsilon=spec.norm_epsilon,
            embedding_scale=spec.embedding_scale,
            residual_scale=spec.residual_scale,
        )
        del self._source  # It holds what is left of the model, and perhaps the checkpoint's mapping.

    def _layer(self, layer: Layer) -> CLayer:
        struct = CLayer(
            mixer_norm=self._norm(layer.mixer_norm),
            post_mixer_norm=self._norm(layer.post_mixer_norm),
            mlp_norm=self._norm(layer.feed_forward_norm),
            post_mlp_norm=self._norm(layer.post_feed_forward_norm),
            output_scale=layer.output_scale,
        )
        match layer.mixer:
            case Attention():
                self._add_attention(struct, layer.mixer)
            case GatedDelta():
                self._add_gated_delta(struct, layer.mixer)
            case ShortConvolution():
                channels = layer.mixer.convolution.channels
                self._add_recurrence(struct, layer.mixer, [3 * channels], channels, channels)
        dense = layer.feed_forward.shared if isinstance(layer.feed_forward, Experts) else layer.feed_forward
        if dense:
            struct.dense = self._dense(dense)
        if isinstance(layer.feed_forward, Experts):
            struct.experts = self._experts(layer.feed_forward)
        if own := layer.layer_input:
            if not (self._spec.layer_inputs and dense and dense.activation == own.activation):
                raise UnsupportedError("its per-layer inputs are not gated as its feed-forward is")
            struct.input_gate = self._matrix(own.gate, self._hidden, self._spec.layer_inputs.size)
            struct.input_out = self._matrix(own.out, self._spec.layer_inputs.size, self._hidden)
            struct.input_norm = self._norm(own.norm)
        return struct

    def _add_attention(self, struct: CLayer, attention: Attention) -> None:
        shape = attention.shape
        width, own = shape.heads * shape.dim, 0 if shape.reads_from is not None else 2 - attention.values_are_keys
        self._add_products(
            struct, attention.qkv, [width * (1 + attention.has_gate), *[shape.kv_heads * shape.dim] * own]
        )
        struct.out = self._matrix(attention.out, width, self._hidden)
        if 2 * len(attention.rope.frequencies) > shape.dim:
            raise ValueError(f"the CPU kernels cannot rotate more than a head's {shape.dim} values")
        struct.attention, struct.rope = attention_struct(shape), self._distinct_ropes.index(attention.rope)
        struct.attention.has_gate = attention.has_gate
        struct.query_norm = self._norm(attention.query_norm, shape.dim)
        struct.key_norm = self._norm(attention.key_norm, shape.dim)
        struct.values_are_keys, struct.normalizes_values = attention.values_are_keys, attention.normalizes_values

    def _add_gated_delta(self, struct: CLayer, delta: GatedDelta) -> None:
        heads, width = delta.value_heads, delta.value_heads * _in_vectors(delta.value_dim)
        channels = 2 * delta.key_heads * _in_vectors(delta.key_dim) + width
        if delta.key_dim > MAX_KEY_DIM or heads % delta.key_heads:
            raise UnsupportedError(f"it has {heads} linear heads for {delta.key_heads} keys of {delta.key_dim}")
        self._add_recurrence(struct, delta, [channels, width, heads, heads], channels, width)
        own = struct.recurrence
        own.key_heads, own.value_heads, own.key_dim, own.value_dim = (
            delta.key_heads,
            heads,
            delta.key_dim,
            delta.value_dim,
        )
        own.rates = self._floats(delta.log_rate, self._source[delta.log_rate].float().exp(), heads)
        own.rate_bias = self._floats(delta.rate_bias, self._source[delta.rate_bias], heads)
        own.norm = self._norm(delta.norm, delta.value_dim)

    def _add_recurrence(
        self, struct: CLayer, mixer: GatedDelta | ShortConvolution, outputs: list[int], channels: int, width: int
    ) -> None:
        convolution, source = mixer.convolution, self._source
        if convolution.width > MAX_TAPS:
            raise UnsupportedError(f"its convolutions are more than {MAX_TAPS} tokens wide")
        self._add_products(struct, mixer.inputs, outputs)
        struct.out = self._matrix(mixer.out, width, self._hidden)
        bias = source[convolution.bias] if convolution.bias else torch.zeros(channels)
        struct.recurrence = CRecurrence(
            filters=self._floats(convolution.weight, source[convolution.weight][:, 0].T, convolution.width, channels),
            filter_bias=self._floats("a convolution's bias", bias, channels),
            state_size=mixer.state_size,
            channels=_in_vectors(channels),
            taps=convolution.width,
        )

    def _add_products(self, struct: CLayer, linear: Linear, outputs: list[int]) -> None:
        struct.inputs[: len(outputs)] = self._matrices(linear, self._hidden, *outputs)

    def _dense(self, dense: FeedForward) -> CFeedForward:
        width = _in_vectors(self._source[dense.down.weights[0]].shape[1])
        gate, up = self._matrices(dense.gate_up, self._hidden, width, width)
        return CFeedForward(gate, up, self._matrix(dense.down, width, self._hidden), _activation(dense.activation))

    def _experts(self, experts: Experts) -> CExperts:
        if not 0 < experts.active <= experts.count:
            raise ValueError(f"the CPU kernels cannot choose {experts.active} of {experts.count} experts")
        weights, hidden = self._source.experts(experts.weights, experts.count), self._hidden

        def pack(matrices: ExpertMatrices, outputs: int, depth: int) -> CMatrix:
            self._kept.append(matrix := self._packer.pack_experts(*matrices, (experts.count, outputs, depth)))
            return matrix.struct

        width = _in_vectors(weights.down.weight.shape[-1])
        each = pack(weights.gate, width, hidden), pack(weights.up, width, hidden), pack(weights.down, hidden, width)
        self._source.release(weights.names)
        return CExperts(
            router=self._matrix(experts.router, hidden, experts.count),
            shared_gate=self._matrix(experts.shared_gate, hidden, 1) if experts.shared_gate else CMatrix(),
            each=CFeedForward(*each, _activation(experts.activation)),
            router_norm=self._norm(experts.router_norm),
            input_norm=self._norm(experts.input_norm),
            output_norm=self._norm(experts.output_norm),
            shared_norm=self._norm(experts.shared_norm),
            scales=experts.scales and self._floats(experts.scales, self._source[experts.scales], experts.count),
            active=experts.active,
            is_normalized=experts.is_normalized,
        )

    def _layer_inputs(self, inputs: LayerInputs) -> CLayerInputs:
        width, vocab_size = _in_vectors(inputs.size) * len(self._spec.layers), self._spec.vocab_size
        if not 0 <= inputs.image_id < vocab_size:
            raise ValueError(f"the CPU kernels need the padding token, {inputs.image_id}, to be in the vocabulary")
        return CLayerInputs(
            self._matrix(Linear((inputs.embedding,)), width, vocab_size),
            self._matrix(inputs.projection, self._hidden, width),
            self._norm(inputs.norm, inputs.size),
            *(inputs.size, inputs.image_id, inputs.embedding_scale, inputs.projection_scale),
        )

    def _rope(self, rope: Rope) -> CRope:
        pairs, axes = len(rope.frequencies), torch.tensor(rope.axes, dtype=torch.int32)
        self._kept.append(axes)
        return CRope(
            self._floats("RoPE", torch.tensor(rope.frequencies), pairs),
            address("RoPE's axes", axes, torch.int32, pairs) if rope.axes else None,
            *(pairs, rope.is_interleaved, rope.scale),
        )

    def _matrix(self, linear: Linear, depth: int, outputs: int) -> CMatrix:
        return self._matrices(linear, depth, outputs)[0]

    def _matrices(self, linear: Linear, depth: int, *outputs: int) -> list[CMatrix]:
        """One for each projection, even if the checkpoint has merged them, since each may have its own format."""
        source, is_merged = self._source, len(linear.weights) < len(outputs)
        for name, size in zip(linear.weights, [sum(outputs)] if is_merged else outputs, strict=True):
            if (found := tuple(source[name].shape)) != (size, depth):
                raise ValueError(f"the CPU kernels need {name} as {(size, depth)}, not {found}")
        matrices = []
        for number, part in enumerate(starmap(range, pairwise(accumulate(outputs, initial=0)))):
            index, rows = (0, part) if is_merged else (number, None)
            name, bias = linear.weights[index], source[linear.biases[index]] if linear.biases else None
            matrices.append(matrix := self._packer.pack(source[name], bias, rows))
            if pairs := source.lora(name):
                matrix.adapt([pairs.get(adapter) for adapter in self._adapters], rows)
        source.release(linear.weights)
        self._kept += matrices
        return [matrix.struct for matrix in matrices]

    def _norm(self, norm: Norm | None, size: int | None = None) -> int | None:
        return self._floats(norm.weight, norm_weight(norm, self._source), size or self._hidden) if norm else None

    def _floats(self, name: str, values: torch.Tensor, *shape: int) -> int:
        self._kept.append(values := values.to(torch.float32, copy=True, memory_format=torch.contiguous_format))
        return address(name, values, torch.float32, *shape)


def _activation(activation: Activation | Clamp) -> CActivation:
    if isinstance(activation, Clamp):
        return CActivation(limit=activation.limit, sharpness=activation.sharpness)
    return CActivation(is_gelu=activation == "gelu_tanh")


def _in_vectors(width: int) -> int:
    if width % 16:
        raise UnsupportedError(f"it has a layer {width} wide, which is not a multiple of 16")
    return width
