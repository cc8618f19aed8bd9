"""What the translation of every architecture shares: it takes settings and tensors from the file, and checks them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from worker.engine.protocol import UnsupportedError
from worker.gguf.header import Header, Stored, T
from worker.gguf.tensors import TYPES, floats, lazy_matrix

# Settings that repeat what the tensors show, or that change nothing.
_IDLE = {"vocab_size", "tensor_data_layout", "rope.scaling.finetuned", "rope.scaling.original_context_length"}
_IDLE |= {"classifier.output_labels", "attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"}
# Outside the architecture's settings, publishers add notes of their own, so not every strange key can be refused. These
# are the ones that change llama.cpp's arithmetic: they say that the weights are rotated.
_OF_ANY_ARCHITECTURE = "prism.hadamard."


class Translation:
    """Whatever is left untaken might change the model's output, so such a file is not ours to run."""

    def __init__(self, header: Header) -> None:
        self.header, self.architecture = header, header.get("general.architecture", str)
        # transformers' config.json.
        self.config: dict[str, Any] = {}
        # What reads each weight, by transformers' name for it.
        self.weights: dict[str, Callable[[], Any]] = {}
        self._settings_taken, self._tensors_taken = set(_IDLE), set[str]()

    def has(self, setting: str) -> bool:
        return f"{self.architecture}.{setting}" in self.header.metadata

    def setting(self, name: str, kind: type[T], default: T | None = None) -> T:
        self._settings_taken.add(name)
        if isinstance(self.header.metadata.get(key := f"{self.architecture}.{name}"), np.ndarray):
            raise UnsupportedError(f"its {name} differs from layer to layer")
        return self.header.get(key, kind, default)

    def positive(self, name: str, kind: type[T], default: T | None = None) -> T:
        if not 0 < float(value := self.setting(name, kind, default)) < 2**40:
            raise self.header.wrong(f"its {self.architecture}.{name} is {value}")
        return value

    def for_each_layer(self, name: str) -> list[int]:
        """A setting that is a list of whole numbers or of flags, or else one for all the layers."""
        key, layers = f"{self.architecture}.{name}", self._layers()
        if not isinstance(self.header.metadata.get(key), np.ndarray):
            return [self.setting(name, int)] * layers
        self._settings_taken.add(name)
        if (values := self.header.numbers(key)).dtype.kind == "f" or len(values) != layers or values.min() < 0:
            raise self.header.wrong(f"its {key} is not a count for each of {layers} layers")
        return [int(value) for value in values]

    def ignore(self, *settings: str) -> None:
        self._settings_taken.update(settings)

    def skip(self, *prefixes: str) -> None:
        """Tensors that the model's output does not depend on."""
        self._tensors_taken.update(name for name in self.header.tensors if name.startswith(prefixes))

    def sizes(self, inner: int | None = None) -> tuple[int, int, int, int]:
        """Layers, width, heads and the feed-forward's width, if `inner` is not that. They also go into the config."""
        layers, inner = self._layers(), inner or self.positive("feed_forward_length", int)
        width, heads = (self.positive(name, int) for name in ("embedding_length", "attention.head_count"))
        self.config |= {
            "num_hidden_layers": layers,
            "hidden_size": width,
            "num_attention_heads": heads,
            "intermediate_size": inner,
            "max_position_embeddings": self.positive("context_length", int),
            "vocab_size": self.rows_of("token_embd.weight"),
        }
        return layers, width, heads, inner

    def rows_of(self, name: str) -> int:
        shape = self._find(name).shape
        return shape[0] if len(shape) > 1 else 1

    def take(self, name: str, *shape: int) -> Stored:
        stored = self._find(name)
        # ggml drops leading sizes of 1.
        if (1,) * (len(shape) - len(stored.shape)) + stored.shape != shape:
            raise self.header.wrong(f"its {name} has the shape {stored.shape}, where its settings give {shape}")
        if stored.type not in TYPES:
            raise UnsupportedError(f"it has {stored.type.name} weights")
        self._tensors_taken.add(name)
        return stored._replace(shape=shape)

    def small(self, ours: str, theirs: str, *shape: int, change: Callable[[torch.Tensor], Any] = torch.clone) -> None:
        """A tensor that is not worth packing."""
        stored = self.take(theirs, *shape)
        self.weights[ours] = lambda: change(floats(stored))

    def linear(
        self,
        ours: str,
        theirs: str,
        shape: tuple[int, ...],
        rows: np.ndarray | None = None,
        columns: np.ndarray | None = None,
    ) -> None:
        """The rest are as `lazy_matrix` takes them."""
        stored = self.take(f"{theirs}.weight", *shape)
        if shape[-1] % 2:
            raise UnsupportedError(f"its {theirs} has an odd width")
        self.weights[f"{ours}.weight"] = lambda: lazy_matrix(stored, rows, columns)

    def bias(self, ours: str, theirs: str, size: int, rows: np.ndarray | None = None) -> None:
        self.small(f"{ours}.bias", f"{theirs}.bias", size, change=lambda bias: bias if rows is None else bias[rows])

    def check_all_taken(self) -> None:
        if left := sorted(self.header.tensors.keys() - self._tensors_taken):
            raise UnsupportedError(f"it has a tensor that Baton does not know, {left[0][:64]!r}")
        for key, value in self.header.metadata.items():
            name = key.removeprefix(f"{self.architecture}.")
            is_off = isinstance(value, int | float) and not value
            is_setting = name != key or key.startswith(_OF_ANY_ARCHITECTURE)
            if is_setting and name not in self._settings_taken and not is_off:
                raise UnsupportedError(f"it has a setting that Baton does not know, {key[:64]!r}")

    def _layers(self) -> int:
        if (layers := self.positive("block_count", int)) > len(self.header.tensors):
            raise self.header.wrong(f"it claims {layers} layers, and has {len(self.header.tensors)} tensors")
        return layers

    def _find(self, name: str) -> Stored:
        if name not in self.header.tensors:
            raise self.header.wrong(f"it lacks {name}, which a {self.architecture} model has")
        return self.header.tensors[name]
