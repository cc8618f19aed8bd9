"""The halves of layers that take each token by itself: a feed-forward, or a mixture of them."""

import torch

from worker.engine.cuda.kernels.experts import Stack, multiply_experts
from worker.engine.cuda.kernels.layers import gate, rms_norm
from worker.engine.cuda.kernels.routing import Shared, combine, route
from worker.engine.cuda.parts import Loader, Tokens
from worker.engine.decoder.spec import Experts, FeedForward


class Dense:
    def __init__(self, spec: FeedForward, load: Loader) -> None:
        self._gate_up, self._down = load.product(spec.gate_up), load.product(spec.down)
        self._activation = spec.activation

    def __call__(self, x: torch.Tensor, residual: torch.Tensor, tokens: Tokens) -> torch.Tensor:
        gates, values = self._gate_up(x, tokens).chunk(2, dim=1)
        return self._down(gate(gates, values, self._activation), tokens)


class Mixture:
    def __init__(self, spec: Experts, load: Loader) -> None:
        self._spec, self._epsilon, weights = spec, load.epsilon, load.source.experts(spec.weights, spec.count)
        self._gate, self._up, self._down = (Stack.of(matrices, spec.count) for matrices in weights[:3])
        self._router, self._scales = load.product(spec.router), load.floats(spec.scales)
        self._shared = Dense(spec.shared, load) if spec.shared else None
        self._shared_gate = load.product(spec.shared_gate) if spec.shared_gate else None
        self._input_norms = [load.norm(spec.router_norm), load.norm(spec.input_norm)]
        self._output_norm, self._shared_norm = load.norm(spec.output_norm), load.norm(spec.shared_norm)

    def __call__(self, x: torch.Tensor, residual: torch.Tensor, tokens: Tokens) -> torch.Tensor:
        """`x` is `residual` under the layer's own norm."""
        spec, epsilon = self._spec, self._epsilon
        to_score, given = (x if one is None else rms_norm(residual, one, epsilon, x.dtype) for one in self._input_norms)
        routes = route(spec, self._router(to_score, tokens), tokens.rows_of(tokens.step.spans.of_token), self._scales)
        inner = multiply_experts(given, routes, self._up, self._gate, spec.activation)
        results = multiply_experts(inner, routes, self._down)
        shared = Shared(
            self._shared(x, residual, tokens) if self._shared else None,
            self._shared_gate(x, tokens) if self._shared_gate else None,
            self._shared_norm,
        )
        return combine(results, routes, self._output_norm, shared, epsilon)
