"""LoRA adapters in PEFT's format. Each row of a packed batch may have another, which PEFT itself cannot do."""

import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.functional import pad
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.pytorch_utils import Conv1D

from shared.errors import FatalError
from worker.engine.batching.batch import Batch, Ints
from worker.engine.batching.transfer import upload
from worker.engine.files import adapter_weights, read_json, read_tensors

_WEIGHT_NAME = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_(?P<half>[AB])\.weight")
_OTHER_METHODS = ("use_dora", "alora_invocation_tokens", "layer_replication", "use_qalora")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
NO_ADAPTER = -1

# An adapter's two matrices for one layer, by the name of the adapter or of the layer.
Pairs = dict[str, tuple[torch.Tensor, torch.Tensor]]


class Adapters:
    """Which rows get which adapter is set before each forward pass, in one of two ways. `rows` runs only the
    adapters that are in use. `numbers` runs them all and needs nothing from the host, as a CUDA graph requires."""

    def __init__(self, model: Any, folders: dict[str, Path]) -> None:
        """Wraps the layers of `model` that any adapter changes."""
        self.names = list(folders)
        self.rows: dict[str, slice | torch.Tensor] = {}
        self.numbers: torch.Tensor | None = None
        for name, folder in folders.items():
            for path, pair in _read(name, folder).items():
                self._wrapped(model, path, name).add(name, *pair)

    def use(self, name: str | None) -> None:
        self.rows, self.numbers = {name: slice(None)} if name else {}, None

    def use_for(self, batch: Batch, device: torch.device) -> None:
        numbers, used = self.numbers_of(batch), filter(None, dict.fromkeys(batch.adapters))
        self.rows = {name: upload(np.flatnonzero(numbers == self.names.index(name)), device) for name in used}
        self.numbers = None

    def use_numbers(self, numbers: torch.Tensor | None) -> None:
        self.rows, self.numbers = {}, numbers

    def numbers_of(self, batch: Batch) -> Ints:
        """Each token's adapter, as its place in `names`."""
        numbers = [self.names.index(name) if name else NO_ADAPTER for name in batch.adapters]
        return np.repeat(np.array(numbers, np.int32), batch.span_starts[1:] - batch.span_starts[:-1])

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


class LoraStack(NamedTuple):
    """All the adapters of one product, side by side along their rank. Each row keeps only its own adapter's part."""

    down: torch.Tensor  # [input, rank]
    up: torch.Tensor  # [rank, output]
    owners: torch.Tensor  # [rank]: the number of the adapter that each part belongs to.

    @classmethod
    def of(cls, layers: list[Pairs], outputs: list[int], names: list[str], like: torch.Tensor) -> "LoraStack":
        """For layers whose outputs lie side by side. `outputs` says how many each has."""
        downs, ups, owners = [], [], []
        for index, pairs in enumerate(layers):
            for name, (down, up) in pairs.items():
                downs.append(down.to(like))
                ups.append(pad(up.to(like), (sum(outputs[:index]), sum(outputs[index + 1 :]))))
                owners += [names.index(name)] * len(up)
        spare = -len(owners) % 8  # Tensor cores want a multiple of 8.
        numbers = torch.tensor(owners + [len(names)] * spare, dtype=torch.int32).to(like.device)
        return cls(pad(torch.cat(downs, dim=1), (0, spare)), pad(torch.cat(ups), (0, 0, 0, spare)), numbers)

    def add_to(self, out: torch.Tensor, x: torch.Tensor, numbers: torch.Tensor) -> None:
        out.addmm_((x @ self.down).masked_fill_(numbers[:, None] != self.owners, 0), self.up)


class AdaptedLinear(nn.Module):
    def __init__(self, base: Any, adapters: Adapters) -> None:
        super().__init__()
        self.base = base
        self._sizes = (base.nx, base.nf) if isinstance(base, Conv1D) else (base.in_features, base.out_features)
        self._adapters = adapters
        self.pairs: Pairs = {}
        self._stack: LoraStack | None = None

    @property
    def weight(self) -> Any:
        return self.base.weight  # Some models look at its type.

    def add(self, name: str, down: torch.Tensor, up: torch.Tensor) -> None:
        if (down.shape[1], up.shape[0]) != self._sizes:
            raise FatalError(f"The adapter {name} was made for a model of another size.")
        self.pairs[name] = (down.T, up.T)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = self.base(x)
        if (numbers := self._adapters.numbers) is not None:
            self._stack = self._stack or LoraStack.of([self.pairs], [self._sizes[1]], self._adapters.names, out)
            self._stack.add_to(out.view(-1, out.shape[-1]), x.reshape(-1, x.shape[-1]).to(out.dtype), numbers)
        for name, rows in self._adapters.rows.items():
            if name in self.pairs:
                down, up = self.pairs[name] = self.pairs[name][0].to(x.device), self.pairs[name][1].to(x.device)
                rows = rows if isinstance(rows, slice) else rows.to(x.device, non_blocking=x.is_cuda)
                change = x.reshape(-1, x.shape[-1])[rows].float() @ down @ up
                out.view(-1, out.shape[-1])[rows] += change.to(out.dtype)
        return out


def _read(name: str, folder: Path) -> Pairs:
    """For each layer, its two matrices, with the scale multiplied in."""
    config = read_json(folder / "adapter_config.json")
    if other := next((method for method in _OTHER_METHODS if config.get(method)), None):
        raise FatalError(f"The adapter {name} has {other} set, and only plain LoRA is served; merge it instead.")
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise FatalError(f"The adapter {name} was started by {start}, which changes the base model; merge it instead.")
    halves: dict[str, dict[str, torch.Tensor]] = {}
    for weight, tensor in read_tensors(adapter_weights(folder)).items():
        if not (parts := _WEIGHT_NAME.fullmatch(weight)):
            raise FatalError(f"The adapter {name} holds {weight}, and only plain LoRA is served; merge it instead.")
        if not tensor.isfinite().all():  # It would spoil the rows of every other adapter in its step.
            raise FatalError(f"The adapter {name} is damaged: its {weight} is not finite.")
        halves.setdefault(parts["module"], {})[parts["half"]] = tensor.to(torch.float32, copy=True)
    pairs = {}
    for path, half in halves.items():
        patterns = (config.get("alpha_pattern") or {}).items()
        alpha = next((own for pattern, own in patterns if re.fullmatch(rf"(.*\.)?({pattern})", path)), None)
        rank = math.sqrt(len(half["A"])) if config.get("use_rslora") else len(half["A"])
        pairs[path] = (half["A"], half["B"] * (config["lora_alpha"] if alpha is None else alpha) / rank)
    return pairs


def _find(model: Any, path: str) -> tuple[str, nn.Module] | None:
    """An adapter may know a layer by the name that an older transformers gave it, or by its name in a vision
    model's decoder alone."""
    modules = dict(model.named_modules())
    if path not in modules:
        for rule in get_model_conversion_mapping(model):
            if isinstance(rule, WeightRenaming):
                path = rule.rename_source_key(path)[0]
    if path not in modules:
        path = path.replace("model.", "model.language_model.", 1)
    return (path, modules[path]) if path in modules else None
