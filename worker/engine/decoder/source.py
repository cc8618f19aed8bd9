"""Where a decoder's named weights come from."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import torch

from worker.engine.bridge.lora import Pairs
from worker.engine.decoder.spec import Norm


class ExpertMatrices(NamedTuple):
    """One projection of all a layer's experts."""

    # A view of [expert, output, input] with any strides, or a PackedWeight of [expert * output, input].
    weight: torch.Tensor
    # [expert, output]
    bias: torch.Tensor | None


class ExpertWeights(NamedTuple):
    gate: ExpertMatrices
    up: ExpertMatrices
    down: ExpertMatrices
    # What to release.
    names: tuple[str, ...]


class WeightSource(Protocol):
    device: torch.device
    dtype: torch.dtype

    def __contains__(self, name: str) -> bool: ...

    def __getitem__(self, name: str) -> torch.Tensor: ...

    def stack(self, names: tuple[str, ...]) -> torch.Tensor:
        """One tensor of all their rows, which takes no more memory than they did."""

    def release(self, names: Iterable[str]) -> None:
        """The caller has its own copy of these, and will not ask for them again."""

    def lora(self, name: str) -> Pairs:
        """What each adapter adds to this weight."""

    def experts(self, name: str, count: int) -> ExpertWeights: ...


def norm_weight(norm: Norm, source: WeightSource) -> torch.Tensor:
    return (source[norm.weight].float() + norm.offset) * norm.factor


class ModuleWeights:
    """The parameters of a model that transformers has loaded. A tied head is not among them, as in a checkpoint."""

    def __init__(self, model: Any) -> None:
        self._model = model
        embedding = model.get_input_embeddings().weight
        self.device, self.dtype = embedding.device, embedding.dtype
        self._is_tied = embedding is model.get_output_embeddings().weight

    def __contains__(self, name: str) -> bool:
        try:
            return self[name] is not None and not (self._is_tied and name == "lm_head.weight")
        except AttributeError:
            return False

    def __getitem__(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = getattr(*self._owner(name))
        return tensor

    def stack(self, names: tuple[str, ...]) -> torch.Tensor:
        """The model's parameters become views of the result, so the model still runs."""
        parts = [self[name] for name in names]
        if len(parts) == 1:
            return parts[0]
        whole = torch.cat(parts)
        for name, rows in zip(names, whole.split([len(part) for part in parts]), strict=True):
            setattr(*self._owner(name), torch.nn.Parameter(rows, requires_grad=False))
        return whole

    def release(self, names: Iterable[str]) -> None:
        for name in names:
            setattr(*self._owner(name), None)

    def lora(self, name: str) -> Pairs:
        return getattr(self._model.get_submodule(name.removesuffix(".weight")), "pairs", {})

    def experts(self, name: str, count: int) -> ExpertWeights:
        def biases(bias: str) -> torch.Tensor | None:
            return self[bias].view(count, -1) if bias in self else None

        def weights(tall: torch.Tensor) -> torch.Tensor:
            return tall.unflatten(0, (count, -1)) if isinstance(tall, torch.nn.Parameter) else tall

        if f"{name}.down_proj.weight" in self:  # They are stacked, and at least one projection is packed.
            parts = [f"{name}.{part}_proj" for part in ("gate", "up", "down")]
            gate, up, down = (ExpertMatrices(weights(self[f"{one}.weight"]), biases(f"{one}.bias")) for one in parts)
            return ExpertWeights(gate, up, down, ())
        module, names = self._model.get_submodule(name), (f"{name}.gate_up_proj", f"{name}.down_proj")
        both, down = (
            ExpertMatrices(self[one].mT if module.is_transposed else self[one], biases(f"{one}_bias")) for one in names
        )
        width = both.weight.shape[1] // 2
        halves = (
            (slice(width), slice(width, None)) if module.is_concatenated else (slice(0, None, 2), slice(1, None, 2))
        )
        gate, up = (
            ExpertMatrices(both.weight[:, half], None if both.bias is None else both.bias[:, half]) for half in halves
        )
        return ExpertWeights(gate, up, down, names)

    def _owner(self, name: str) -> tuple[Any, str]:
        path, _, attribute = name.rpartition(".")
        module = self._model.get_submodule(path)
        return getattr(module, "base", module), attribute  # A layer with adapters wraps the plain one.
