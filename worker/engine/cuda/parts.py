"""What the parts of a decoder's layers are built from, and what they are given at each step."""

from dataclasses import dataclass, field

import torch
from torch.nn.functional import linear

from worker.engine.bridge.lora import Adapters, LoraStack
from worker.engine.cuda.kernels.cache import Rotation
from worker.engine.cuda.model import Step
from worker.engine.cuda.products import TritonMatrix, merged
from worker.engine.decoder.source import WeightSource, norm_weight
from worker.engine.decoder.spec import Linear, Norm
from worker.engine.quantized.weight import PackedWeight


@dataclass
class Tokens:
    """The tokens that are going through the layers: all the step's, and after the last layer that stores anything,
    only those whose logits are wanted."""

    step: Step
    # For each of the decoder's ropes.
    rotations: list[Rotation]
    are_wanted: bool = False
    _selected: dict[torch.Tensor, torch.Tensor] = field(default_factory=dict)

    def rows_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Their rows of a tensor that has one for each of the step's tokens, and stays the same through the step."""
        if not self.are_wanted:
            return tensor
        if tensor not in self._selected:
            self._selected[tensor] = tensor.index_select(0, self.step.wanted)
        return self._selected[tensor]


class Product:
    """A Linear, plain or packed, with what each token's adapter adds."""

    def __init__(self, spec: Linear, source: WeightSource, adapters: Adapters) -> None:
        pairs, outputs = [source.lora(name) for name in spec.weights], [len(source[name]) for name in spec.weights]
        is_packed = any(isinstance(source[name], PackedWeight) for name in spec.weights)
        # A checkpoint may give each projection its own format.
        self._parts = merged([source[name] for name in spec.weights]) if is_packed else [source.stack(spec.weights)]
        self._sizes = [part.packed.shape[0] if isinstance(part, TritonMatrix) else len(part) for part in self._parts]
        like = torch.empty(0, dtype=source.dtype, device=source.device)
        self._lora = LoraStack.of(pairs, outputs, adapters.names, like) if any(pairs) else None
        self._biases = source.stack(spec.biases).split(self._sizes) if spec.biases else [None] * len(self._sizes)

    def __call__(self, x: torch.Tensor, tokens: Tokens) -> torch.Tensor:
        if len(self._parts) == 1 and isinstance(self._parts[0], torch.Tensor):
            out = linear(x, self._parts[0], self._biases[0])
        else:
            out = x.new_empty(len(x), sum(self._sizes))
            for part, columns, bias in zip(self._parts, out.split(self._sizes, dim=1), self._biases, strict=True):
                if isinstance(part, TritonMatrix):
                    part.fill(columns, x, bias)
                else:
                    columns.copy_(linear(x, part, bias))
        if self._lora and tokens.step.adapters is not None:
            self._lora.add_to(out, x, tokens.rows_of(tokens.step.adapters))
        return out


@dataclass(frozen=True)
class Loader:
    source: WeightSource
    adapters: Adapters
    epsilon: float

    def product(self, spec: Linear) -> Product:
        return Product(spec, self.source, self.adapters)

    def norm(self, norm: Norm | None) -> torch.Tensor | None:
        return None if norm is None else norm_weight(norm, self.source)

    def floats(self, name: str | None) -> torch.Tensor | None:
        return None if name is None else self.source[name].float()
