"""A decoder as plain data over named weights. The CPU's `fused` path and the GPU's `triton` path both run it."""

from dataclasses import dataclass
from typing import Literal

from worker.engine.batching.shape import AttentionShape

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class Linear:
    """Projections that read the same input, run as one product. Each tuple names tensors whose rows are stacked."""

    weights: tuple[str, ...]
    biases: tuple[str, ...] = ()


@dataclass(frozen=True)
class Norm:
    """An RMS norm, which scales by `factor * (offset + weight)`."""

    weight: str
    offset: float = 0.0
    factor: float = 1.0


@dataclass(frozen=True)
class Rope:
    """Rotary positions. Each frequency rotates one pair of a head's values, and any further values are left alone."""

    dim: int
    frequencies: tuple[float, ...]
    scale: float
    # A pair is two neighbours, rather than one value from each half.
    is_interleaved: bool
    # For each frequency, which of a token's three `Batch.coordinates` it follows. Empty if a position is one number.
    axes: tuple[int, ...] = ()


@dataclass(frozen=True)
class Attention:
    shape: AttentionShape
    # Only queries if it reads another layer's pages, and no values if `values_are_keys`.
    qkv: Linear
    out: Linear
    rope: Rope
    query_norm: Norm | None
    key_norm: Norm | None
    # Each head's query is followed by a gate of the same size, whose sigmoid scales that head's result.
    has_gate: bool = False
    # The values are the keys as they were before their norm and rotation.
    values_are_keys: bool = False
    # Each head of values gets an RMS norm without weights.
    normalizes_values: bool = False


@dataclass(frozen=True)
class Convolution:
    """Causal, with a filter for each channel. A sequence's state is its last `width - 1` inputs."""

    # [channel, 1, width], the oldest input's weight first.
    weight: str
    bias: str | None
    channels: int
    width: int

    @property
    def state_size(self) -> int:
        return (self.width - 1) * self.channels


@dataclass(frozen=True)
class ShortConvolution:
    """LFM2's mixer: out(c * convolution(b * x))"""

    # Gives [b | c | x].
    inputs: Linear
    convolution: Convolution
    out: Linear

    @property
    def state_size(self) -> int:
        return self.convolution.state_size


@dataclass(frozen=True)
class GatedDelta:
    """Qwen3.5's mixer. Each value head keeps a matrix S of [key_dim, value_dim], and neighbouring heads share a key.

    q, k, v = silu(convolution(qkv)), with q and k scaled to length 1 (epsilon 1e-6), and q then by key_dim ** -0.5
    S = S * exp(-exp(log_rate) * softplus(a + rate_bias))
    S = S + outer(k, sigmoid(b) * (v - k @ S))
    result = out(norm(q @ S) * silu(z))
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    # Gives [qkv | z | b | a]. The last two have a value for each value head.
    inputs: Linear
    convolution: Convolution
    log_rate: str
    rate_bias: str
    # Over each head, with the same weights for all.
    norm: Norm
    out: Linear

    @property
    def state_size(self) -> int:
        return self.convolution.state_size + self.value_heads * self.key_dim * self.value_dim


Mixer = Attention | ShortConvolution | GatedDelta


@dataclass(frozen=True)
class FeedForward:
    """down(activation(gate) * up)"""

    gate_up: Linear
    down: Linear
    activation: Activation


@dataclass(frozen=True)
class Clamp:
    """gpt-oss's activation: with gate at most `limit` and up within it, gate * sigmoid(sharpness * gate) * (up + 1)"""

    limit: float
    sharpness: float


@dataclass(frozen=True)
class Experts:
    """A token goes through the `active` feed-forwards that the router scores highest, weighted by a softmax."""

    # The name to give to `WeightSource.experts`.
    weights: str
    count: int
    active: int
    activation: Activation | Clamp
    router: Linear
    # The softmax is over the chosen experts alone, and not over all.
    is_normalized: bool = True
    # A feed-forward that every token goes through. Its result is scaled by the sigmoid of `shared_gate`, if any.
    shared: FeedForward | None = None
    shared_gate: Linear | None = None
    # The rest is Gemma 4's. The router and the experts each read the residual stream under a norm of their own.
    router_norm: Norm | None = None
    input_norm: Norm | None = None
    # A factor for each expert's weight.
    scales: str | None = None
    # The experts' sum and the shared result each get a norm before they are added.
    output_norm: Norm | None = None
    shared_norm: Norm | None = None


@dataclass(frozen=True)
class LayerInput:
    """After its feed-forward, the layer adds norm(out(activation(gate(x)) * its part of `LayerInputs`)) to x."""

    gate: Linear
    out: Linear
    norm: Norm
    activation: Activation


@dataclass(frozen=True)
class LayerInputs:
    """Gemma 4's inputs for each layer, `size` wide and side by side, from a token's id and its embedding x:

    (norm(projection(x) * projection_scale) + embedding[id] * embedding_scale) / sqrt(2)
    """

    size: int
    embedding: str
    embedding_scale: float
    projection: Linear
    projection_scale: float
    # Over each layer's part.
    norm: Norm
    # The id that stands for each of an image's tokens.
    image_id: int


@dataclass(frozen=True)
class Layer:
    """Each half adds post_norm(block(norm(x))) * the decoder's `residual_scale` to x."""

    mixer_norm: Norm
    mixer: Mixer
    post_mixer_norm: Norm | None
    feed_forward_norm: Norm
    feed_forward: FeedForward | Experts
    post_feed_forward_norm: Norm | None
    layer_input: LayerInput | None = None
    # x is multiplied by this as it leaves the layer.
    output_scale: float = 1.0


@dataclass(frozen=True)
class DecoderSpec:
    hidden_size: int
    vocab_size: int
    norm_epsilon: float
    embedding: str
    embedding_scale: float
    layers: tuple[Layer, ...]
    # Its factor holds any scale of the logits.
    final_norm: Norm
    # With tied weights, it names the embedding.
    head: Linear
    logit_soft_cap: float | None
    residual_scale: float = 1.0
    layer_inputs: LayerInputs | None = None

    @property
    def attentions(self) -> list[Attention]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    @property
    def shapes(self) -> list[AttentionShape]:
        return [attention.shape for attention in self.attentions]

    @property
    def ropes(self) -> list[Rope]:
        """The distinct ones, whose angles a step computes once for all layers."""
        return list(dict.fromkeys(attention.rope for attention in self.attentions))

    @property
    def state_bytes(self) -> int:
        """One sequence's recurrent state, which is in float32."""
        return 4 * sum(layer.mixer.state_size for layer in self.layers if not isinstance(layer.mixer, Attention))
