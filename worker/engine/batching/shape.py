"""What one layer's attention is: all that its kernels, and the sizing of its cache, need to know."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    dim: int
    scale: float
    window: int | None
    device: torch.device
    # Scores become soft_cap * tanh(score / soft_cap), as in Gemma 2.
    soft_cap: float | None = None
    # Attention sinks, as in gpt-oss: for each head, an extra score that enters only the softmax's denominator.
    sinks: torch.Tensor | None = None
    # The earlier layer, counted among those with attention, whose keys and values it reads. It then stores none.
    reads_from: int | None = None
    # A token sees ahead as far as `Batch.horizons` says.
    is_bidirectional: bool = False

    @property
    def values_per_token(self) -> int:
        return 2 * self.kv_heads * self.dim if self.reads_from is None else 0


def longest_window(shapes: list[AttentionShape]) -> int:
    """0 if no layer has a window."""
    return max(shape.window or 0 for shape in shapes)
