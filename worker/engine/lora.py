"""LoRA adapters in PEFT's format. Each row of a packed batch may have another, which PEFT itself cannot do."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.pytorch_utils import Conv1D

from shared.errors import FatalError
from worker.engine.batch import Ints
from worker.engine.files import adapter_weights, read_json, read_tensors

_KEY = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<half>[AB])\.weight")
_OTHER_METHODS = ("use_dora", "alora_invocation_tokens", "layer_replication", "use_qalora")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class Adapters:
    def __init__(self, model: Any, folders: dict[str, Path]) -> None:
        """Wraps the layers of `model` that any adapter changes."""
        self.rows: dict[str, slice | torch.Tensor] = {}
        for name, folder in folders.items():
            for path, pair in _read(name, folder).items():
                self._wrapped(model, path, name).add(name, *pair)

    def use(self, name: str | None) -> None:
        self.rows = {name: slice(None)} if name else {}

    def use_for_rows(self, names: list[str | None], starts: Ints) -> None:
        """The rows from `starts[i]` to `starts[i + 1]` get the adapter `names[i]`."""
        self.rows = {
            name: torch.from_numpy(np.flatnonzero(np.repeat([other == name for other in names], np.diff(starts))))
            for name in set(names)
            if name
        }

    def _wrapped(self, model: Any, path: str, name: str) -> "AdaptedLinear":
        module = _find(model, path)
        if module is None or not isinstance(module[1], nn.Linear | Conv1D | AdaptedLinear):
            raise FatalError(f"The adapter {name} changes {path}, which is not a linear layer of this model.")
        path, layer = module
        if layer is model.get_output_embeddings():
            raise FatalError(f"The adapter {name} changes the output layer; merge it into the model instead.")
        if not isinstance(layer, AdaptedLinear):
            model.set_submodule(path, layer := AdaptedLinear(layer, self))
        return layer


class AdaptedLinear(nn.Module):
    def __init__(self, base: Any, adapters: Adapters) -> None:
        super().__init__()
        self.base = base
        self._sizes = (base.nx, base.nf) if isinstance(base, Conv1D) else (base.in_features, base.out_features)
        self._adapters = adapters
        self._pairs: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}

    @property
    def weight(self) -> Any:
        return self.base.weight  # Some models look at its type.

    def add(self, name: str, down: torch.Tensor, up: torch.Tensor) -> None:
        if (down.shape[1], up.shape[0]) != self._sizes:
            raise FatalError(f"The adapter {name} was made for a model of another size.")
        self._pairs[name] = (down.T, up.T)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = self.base(x)
        for name, rows in self._adapters.rows.items():
            if name in self._pairs:
                down, up = self._pairs[name] = self._pairs[name][0].to(x.device), self._pairs[name][1].to(x.device)
                change = x.reshape(-1, x.shape[-1])[rows].float() @ down @ up
                out.view(-1, out.shape[-1])[rows] += change.to(out.dtype)
        return out


def _read(name: str, folder: Path) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """For each layer, its two matrices, with the scale multiplied in."""
    config = read_json(folder / "adapter_config.json")
    if other := next((method for method in _OTHER_METHODS if config.get(method)), None):
        raise FatalError(f"The adapter {name} has {other} set, and only plain LoRA is served; merge it instead.")
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise FatalError(f"The adapter {name} was started by {start}, which changes the base model; merge it instead.")
    halves: dict[str, dict[str, torch.Tensor]] = {}
    for key, tensor in read_tensors(adapter_weights(folder)).items():
        if not (parts := _KEY.fullmatch(key)):
            raise FatalError(f"The adapter {name} holds {key}, and only plain LoRA is served; merge it instead.")
        halves.setdefault(parts["module"], {})[parts["half"]] = tensor.to(torch.float32, copy=True)
    pairs = {}
    for path, half in halves.items():
        patterns = (config.get("alpha_pattern") or {}).items()
        alpha = next((own for pattern, own in patterns if re.fullmatch(rf"(.*\.)?({pattern})", path)), None)
        rank = math.sqrt(len(half["A"])) if config.get("use_rslora") else len(half["A"])
        pairs[path] = (half["A"], half["B"] * (config["lora_alpha"] if alpha is None else alpha) / rank)
    return pairs


def _find(model: Any, path: str) -> tuple[str, nn.Module] | None:
    """An adapter may know a layer by the name that an older transformers gave it."""
    modules = dict(model.named_modules())
    if path not in modules:
        for rule in get_model_conversion_mapping(model):
            if isinstance(rule, WeightRenaming):
                path = rule.rename_source_key(path)[0]
    return (path, modules[path]) if path in modules else None
