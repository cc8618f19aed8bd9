"""A decoder as plain data over named weights. The CPU's `fused` path and the GPU's `triton` path both run it."""

from dataclasses import dataclass
from typing import Literal

from worker.engine.batching.attention import AttentionShape

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class Linear:
    """Projections that read the same input, run as one product. Each tuple names tensors whose rows are stacked."""

    weights: tuple[str, ...]
    biases: tuple[str, ...] = ()


@dataclass(frozen=True)
class Norm:
    """An RMS norm, which scales by `offset + weight`."""

    weight: str
    offset: float = 0.0


@dataclass(frozen=True)
class Rope:
    """Rotary positions. Each frequency rotates one pair of a head's values, and any further values are left alone."""

    dim: int
    frequencies: tuple[float, ...]
    scale: float
    # A pair is two neighbours, rather than one value from each half.
    is_interleaved: bool


@dataclass(frozen=True)
class Attention:
    shape: AttentionShape
    qkv: Linear
    out: Linear
    rope: Rope
    query_norm: Norm | None
    key_norm: Norm | None


@dataclass(frozen=True)
class FeedForward:
    """down(activation(gate) * up)"""

    gate_up: Linear
    down: Linear
    activation: Activation


@dataclass(frozen=True)
class Layer:
    """Each half adds post_norm(block(norm(x))) to x."""

    mixer_norm: Norm
    mixer: Attention
    post_mixer_norm: Norm | None
    feed_forward_norm: Norm
    feed_forward: FeedForward
    post_feed_forward_norm: Norm | None


@dataclass(frozen=True)
class DecoderSpec:
    hidden_size: int
    vocab_size: int
    norm_epsilon: float
    embedding: str
    embedding_scale: float
    layers: tuple[Layer, ...]
    final_norm: Norm
    # With tied weights, it names the embedding.
    head: Linear
    logit_soft_cap: float | None

    @property
    def shapes(self) -> list[AttentionShape]:
        return [layer.mixer.shape for layer in self.layers]

    @property
    def ropes(self) -> list[Rope]:
        """The distinct ones, whose angles a step computes once for all layers."""
        return list(dict.fromkeys(layer.mixer.rope for layer in self.layers))
