"""The halves of layers that look at earlier tokens. Each gives what its `out` product takes."""

from typing import Protocol

import torch

from worker.engine.cuda.attention import TritonAttention
from worker.engine.cuda.kernels.cache import Heads, Rotation
from worker.engine.cuda.kernels.convolution import convolve
from worker.engine.cuda.kernels.delta import delta_rule, norm_and_gate
from worker.engine.cuda.kernels.layers import gate
from worker.engine.cuda.parts import Loader, Tokens
from worker.engine.decoder.source import norm_weight
from worker.engine.decoder.spec import Attention, Convolution, GatedDelta, ShortConvolution


class TritonMixer(Protocol):
    def allocate(self, slots: int) -> None:
        """Replace its recurrent state, if it has any."""
        return

    def __call__(self, x: torch.Tensor, tokens: Tokens) -> torch.Tensor: ...


class AttentionMixer(TritonMixer):
    def __init__(self, spec: Attention, load: Loader, attention: TritonAttention, layer: int, rope: int) -> None:
        self._qkv, self._attention, self._layer, self._rope = load.product(spec.qkv), attention, layer, rope
        norms = [norm_weight(norm, load.source) for norm in (spec.query_norm, spec.key_norm) if norm]
        flags = (spec.has_gate, spec.values_are_keys, spec.normalizes_values)
        self._shape, self._heads = spec.shape, Heads(torch.stack(norms) if norms else None, load.epsilon, *flags)

    def __call__(self, x: torch.Tensor, tokens: Tokens) -> torch.Tensor:
        qkv, (rope, cos, sin) = self._qkv(x, tokens), tokens.rotations[self._rope]
        rotation = Rotation(rope, tokens.rows_of(cos), tokens.rows_of(sin))
        out = self._attention.run(self._layer, tokens.step.plan, qkv, rotation, self._heads)
        if not self._heads.has_gate:
            return out
        gates = qkv[:, : 2 * out.shape[1]].unflatten(1, (self._shape.heads, 2, self._shape.dim))[:, :, 1]
        return gate(gates, out, "sigmoid")


class _States:
    def __init__(self, device: torch.device, *shape: int) -> None:
        self._device, self._shape = device, shape
        self.slots = torch.empty(0)

    def allocate(self, count: int) -> None:
        self.slots = torch.empty(0)  # Free the old ones first.
        # A span that has no state copies slot 0, and ignores it.
        self.slots = torch.empty(max(count, 1), *self._shape, device=self._device)


class _Convolution:
    def __init__(self, spec: Convolution, load: Loader, *, is_gated: bool) -> None:
        self._weight, self._bias = load.source[spec.weight][:, 0].T.float().contiguous(), load.floats(spec.bias)
        self._is_gated, self.states = is_gated, _States(load.source.device, spec.width - 1, spec.channels)

    def __call__(self, inputs: torch.Tensor, tokens: Tokens) -> torch.Tensor:
        return convolve(inputs, self._weight, self._bias, self.states.slots, tokens.step.spans, is_gated=self._is_gated)


class ConvolutionMixer(TritonMixer):
    def __init__(self, spec: ShortConvolution, load: Loader) -> None:
        self._inputs, self._convolution = load.product(spec.inputs), _Convolution(spec.convolution, load, is_gated=True)

    def allocate(self, slots: int) -> None:
        self._convolution.states.allocate(slots)

    def __call__(self, x: torch.Tensor, tokens: Tokens) -> torch.Tensor:
        return self._convolution(self._inputs(x, tokens), tokens)


class DeltaMixer(TritonMixer):
    def __init__(self, spec: GatedDelta, load: Loader) -> None:
        self._spec, self._epsilon, self._inputs = spec, load.epsilon, load.product(spec.inputs)
        self._convolution = _Convolution(spec.convolution, load, is_gated=False)
        self._rates = torch.stack([-load.source[spec.log_rate].float().exp(), load.source[spec.rate_bias].float()])
        self._norm = norm_weight(spec.norm, load.source)
        self._states = _States(load.source.device, spec.value_heads, spec.value_dim, spec.key_dim)

    def allocate(self, slots: int) -> None:
        self._convolution.states.allocate(slots)
        self._states.allocate(slots)

    def __call__(self, x: torch.Tensor, tokens: Tokens) -> torch.Tensor:
        spec, spans, inputs = self._spec, tokens.step.spans, self._inputs(x, tokens)
        _, z, gates = inputs.tensor_split([spec.convolution.channels, -2 * spec.value_heads], dim=1)
        result = delta_rule(spec, self._convolution(inputs, tokens), gates, self._rates, self._states.slots, spans)
        return norm_and_gate(result, z, self._norm, self._epsilon, spans)
