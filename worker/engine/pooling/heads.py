"""What turns an encoder's output into vectors, read from the files that sentence-transformers saves."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shared.errors import FatalError
from worker.engine.files import read_json, read_tensors, weight_files
from worker.engine.protocol import Request


def _mean(states: Tensor, weights: Tensor) -> Tensor:
    return (states * weights[..., None]).sum(dim=1) / weights.sum(dim=1, keepdim=True)


# Each takes states [text, token, dim] and a mask [text, token], and comes with its name in older config files.
_POOLINGS: dict[str, tuple[str, Callable[[Tensor, Tensor], Tensor]]] = {
    "cls": ("cls_token", lambda states, _: states[:, 0]),
    "max": ("max_tokens", lambda states, mask: states.masked_fill(mask[..., None] == 0, -torch.inf).amax(dim=1)),
    "mean": ("mean_tokens", _mean),
    "mean_sqrt_len_tokens": (
        "mean_sqrt_len_tokens",
        lambda states, mask: _mean(states, mask) * mask.sum(dim=1, keepdim=True).sqrt(),
    ),
    "weightedmean": ("weightedmean_tokens", lambda states, mask: _mean(states, mask * mask.cumsum(dim=1))),
    "lasttoken": ("lasttoken", lambda states, mask: states[torch.arange(len(states)), mask.sum(dim=1) - 1]),
}


class EmbeddingHead:
    """A checkpoint without modules.json gets the mean of its tokens, at unit length."""

    def __init__(self, folder: Path) -> None:
        modules = read_json(folder / "modules.json")
        self._normalizes = not modules
        self._modes, self._dense = ["mean"], nn.Sequential()
        for module in modules:
            kind, own = module["type"].rpartition(".")[2], folder / module["path"]
            if kind == "Pooling":
                self._modes = _pooling_modes(own)
            elif kind == "Dense" and not self._normalizes:
                self._dense += _dense(own)
            elif kind == "Normalize":
                self._normalizes = True
            elif kind != "Transformer":
                raise FatalError(f"The checkpoint's modules.json has a {kind} module, which Baton cannot run there.")

    def __call__(self, output: Any, mask: Tensor) -> Tensor:
        states = output.last_hidden_state.float()
        pooled = torch.cat([_POOLINGS[mode][1](states, mask.to(states.device)) for mode in self._modes], dim=1)
        vectors: Tensor = self._dense(pooled.cpu())
        return vectors

    def finish(self, whole: Tensor, request: Request) -> Tensor:
        vector = whole[: request.dimensions]
        return nn.functional.normalize(vector, dim=0) if self._normalizes else vector


class ScoreHead:
    def __init__(self, folder: Path) -> None:
        config = read_json(folder / "config.json")
        if len(config.get("id2label", "01")) != 1:
            raise FatalError("A reranker gives one score for each pair, and this model has several labels.")
        self._activation = _activation(
            read_json(folder / "config_sentence_transformers.json").get("activation_fn")
            or config.get("sentence_transformers", {}).get("activation_fn")
            or config.get("sbert_ce_default_activation_function")
            or "Sigmoid"
        )

    def __call__(self, output: Any, _mask: Tensor) -> Tensor:
        logits: Tensor = output.logits.float().cpu()
        return logits

    def finish(self, logit: Tensor, request: Request) -> Tensor:
        if request.score_scale:
            return logit.sigmoid() if request.score_scale == "probability" else logit
        score: Tensor = self._activation(logit)
        return score


def _pooling_modes(folder: Path) -> list[str]:
    if not (config := read_json(folder / "config.json")):
        raise FatalError(f"The checkpoint lacks {folder.name}/config.json, which says how its tokens are pooled.")
    flagged = [mode for mode, (old_name, _) in _POOLINGS.items() if config.get(f"pooling_mode_{old_name}")]
    modes = config.get("pooling_mode") or flagged or "mean"
    return [modes] if isinstance(modes, str) else list(modes)


def _dense(folder: Path) -> nn.Sequential:
    config = read_json(folder / "config.json")
    if config.get("use_residual") or config.get("module_input_name", "sentence_embedding") != "sentence_embedding":
        raise FatalError(f"The checkpoint's {folder.name} is a kind of dense layer that Baton cannot run.")
    linear = nn.Linear(config["in_features"], config["out_features"], config["bias"])
    tensors = read_tensors(weight_files(folder))
    linear.load_state_dict({name.removeprefix("linear."): tensor for name, tensor in tensors.items()})
    return nn.Sequential(linear, _activation(config["activation_function"]))


def _activation(name: str) -> nn.Module:
    """The file gives a Python path, which is never imported."""
    if (kind := name.rpartition(".")[2]) not in ("Identity", "Sigmoid", "Tanh", "ReLU", "GELU", "SiLU"):
        raise FatalError(f"The checkpoint asks for the activation {name}, which Baton does not have.")
    module: nn.Module = getattr(nn, kind)()
    return module
