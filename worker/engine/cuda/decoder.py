"""Runs a DecoderSpec on the Triton kernels, with torch's products for plain weights."""

from typing import NamedTuple

import torch
from torch.nn.functional import embedding, linear

from worker.engine.bridge.lora import Adapters, LoraStack
from worker.engine.cuda.attention import TritonAttention
from worker.engine.cuda.graphs import MAX_TOKENS
from worker.engine.cuda.kernels.cache import HeadNorms, Rotation, signed_frequencies
from worker.engine.cuda.kernels.layers import add_and_norm, gate
from worker.engine.cuda.model import Forward, Step
from worker.engine.cuda.products import TritonMatrix, merged
from worker.engine.decoder.source import WeightSource, norm_weight
from worker.engine.decoder.spec import Activation, DecoderSpec, Layer, Linear, Norm
from worker.engine.quantized.weight import PackedWeight


class _Product:
    def __init__(self, spec: Linear, source: WeightSource, adapters: Adapters) -> None:
        pairs, outputs = [source.lora(name) for name in spec.weights], [len(source[name]) for name in spec.weights]
        is_packed = any(isinstance(source[name], PackedWeight) for name in spec.weights)
        # A checkpoint may give each projection its own format.
        self._parts = merged([source[name] for name in spec.weights]) if is_packed else [source.stack(spec.weights)]
        self._sizes = [part.packed.shape[0] if isinstance(part, TritonMatrix) else len(part) for part in self._parts]
        like = torch.empty(0, dtype=source.dtype, device=source.device)
        self._lora = LoraStack.of(pairs, outputs, adapters.names, like) if any(pairs) else None
        self._biases = source.stack(spec.biases).split(self._sizes) if spec.biases else [None] * len(self._sizes)

    def __call__(self, x: torch.Tensor, adapters: torch.Tensor | None) -> torch.Tensor:
        if len(self._parts) == 1 and isinstance(self._parts[0], torch.Tensor):
            out = linear(x, self._parts[0], self._biases[0])
        else:
            out = x.new_empty(len(x), sum(self._sizes))
            for part, columns, bias in zip(self._parts, out.split(self._sizes, dim=1), self._biases, strict=True):
                if isinstance(part, TritonMatrix):
                    part.fill(columns, x, bias)
                else:
                    columns.copy_(linear(x, part, bias))
        if self._lora and adapters is not None:
            self._lora.add_to(out, x, adapters)
        return out


class _Layer(NamedTuple):
    qkv: _Product
    head_norms: HeadNorms | None
    rope: int
    out: _Product
    post_mixer_norm: torch.Tensor | None
    feed_forward_norm: torch.Tensor
    gate_up: _Product
    activation: Activation
    down: _Product
    post_feed_forward_norm: torch.Tensor | None
    # The next layer's first norm, or the final one.
    next_norm: torch.Tensor


class TritonDecoder(Forward):
    max_graph_tokens = MAX_TOKENS
    progress = 0

    def __init__(self, spec: DecoderSpec, source: WeightSource, adapters: Adapters) -> None:
        self.attention, self.vocab_size = TritonAttention(spec.shapes, source.dtype), spec.vocab_size
        self._spec, self._embedding, self._head = spec, source[spec.embedding], source.stack(spec.head.weights)
        self._first_norm = norm_weight(spec.layers[0].mixer_norm, source)
        ropes = spec.ropes
        self._ropes = [(rope, signed_frequencies(rope).to(source.device)) for rope in ropes]

        def load(layer: Layer, next_norm: Norm) -> _Layer:
            mixer, feed_forward = layer.mixer, layer.feed_forward
            head_norms = [norm_weight(norm, source) for norm in (mixer.query_norm, mixer.key_norm) if norm]
            return _Layer(
                qkv=_Product(mixer.qkv, source, adapters),
                head_norms=HeadNorms(torch.stack(head_norms), spec.norm_epsilon) if head_norms else None,
                rope=ropes.index(mixer.rope),
                out=_Product(mixer.out, source, adapters),
                post_mixer_norm=_optional(layer.post_mixer_norm, source),
                feed_forward_norm=norm_weight(layer.feed_forward_norm, source),
                gate_up=_Product(feed_forward.gate_up, source, adapters),
                activation=feed_forward.activation,
                down=_Product(feed_forward.down, source, adapters),
                post_feed_forward_norm=_optional(layer.post_feed_forward_norm, source),
                next_norm=norm_weight(next_norm, source),
            )

        next_norms = [*(layer.mixer_norm for layer in spec.layers[1:]), spec.final_norm]
        self._layers = [load(*pair) for pair in zip(spec.layers, next_norms, strict=True)]

    def run(self, step: Step, logits: torch.Tensor, *, is_graph: bool) -> None:
        spec, epsilon, adapters = self._spec, self._spec.norm_epsilon, step.adapters
        rotations = []
        for rope, frequencies in self._ropes:
            angles = step.positions[:, None] * frequencies
            rotations.append(Rotation(rope, angles.cos(), angles.sin()))
        residual, x = self._embed(step)
        for index, layer in enumerate(self._layers):
            x = self.attention.run(index, step.plan, layer.qkv(x, adapters), rotations[layer.rope], layer.head_norms)
            if layer is self._layers[-1]:  # Its results feed nothing but the logits, so only the wanted tokens go on.
                x, residual = x.index_select(0, step.wanted), residual.index_select(0, step.wanted)
                adapters = None if adapters is None else adapters.index_select(0, step.wanted)
            x = layer.out(x, adapters)
            x = add_and_norm(residual, x, layer.feed_forward_norm, epsilon, post_weight=layer.post_mixer_norm)
            x = layer.down(gate(layer.gate_up(x, adapters), layer.activation), adapters)
            x = add_and_norm(residual, x, layer.next_norm, epsilon, post_weight=layer.post_feed_forward_norm)
            self.progress += 1
        if isinstance(self._head, PackedWeight):
            TritonMatrix(self._head.packed).fill(logits, x)
        elif x.is_cuda and x.dtype != torch.float32:
            torch.mm(x, self._head.T, out_dtype=torch.float32, out=logits)  # Large logits are coarse in 16 bits.
        else:
            logits.copy_(linear(x, self._head))
        if cap := spec.logit_soft_cap:
            logits.div_(cap).tanh_().mul_(cap)

    def _embed(self, step: Step) -> tuple[torch.Tensor, torch.Tensor]:
        """The residual stream, and its first norm."""
        spec, ids = self._spec, step.ids
        residual = torch.zeros(len(ids), spec.hidden_size, device=ids.device)
        if step.embeddings is None:
            x = embedding(ids, self._embedding)
        else:  # An image's rows are not scaled, so they go straight into the stream.
            is_given = (ids < 0)[:, None]
            residual += embedding((-1 - ids).clamp(min=0), step.embeddings[:, 0].to(ids.device)).where(is_given, 0)
            x = embedding(ids.clamp(min=0), self._embedding).masked_fill_(is_given, 0)
        return residual, add_and_norm(residual, x, self._first_norm, spec.norm_epsilon, scale=spec.embedding_scale)


def _optional(norm: Norm | None, source: WeightSource) -> torch.Tensor | None:
    return None if norm is None else norm_weight(norm, source)
