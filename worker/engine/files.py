"""A checkpoint's files. Nothing here imports torch before it must, so that a bad path is refused at once."""

import hashlib
import json
import re
import threading
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from shared.errors import FatalError

WEIGHT_PATTERNS = ["*.safetensors", "pytorch_model*.bin"]  # In order of preference.
_LARGE = 2**26
_hashing = threading.Lock()


@dataclass(frozen=True)
class Checkpoint:
    # Its config and tokeniser, in transformers' own layout.
    folder: Path
    shards: list[Path]
    # For a checkpoint in another layout: gives its weights under transformers' names.
    tensors: Callable[[], dict[str, Any]] | None = None
    # What it was quantised as, such as Q4_K_M or gptq, if `tensors` gives a LazyMatrix for any weight.
    format: str | None = None

    @classmethod
    def of(cls, folder: Path) -> "Checkpoint":
        return cls(folder, weight_files(folder))


def weight_files(folder: Path) -> list[Path]:
    found = (
        sorted(file for file in folder.glob(pattern) if not file.name.startswith("consolidated"))
        for pattern in WEIGHT_PATTERNS
    )
    return next(filter(None, found), [])


def adapter_weights(folder: Path) -> list[Path]:
    return [file for name in ("adapter_model.safetensors", "adapter_model.bin") if (file := folder / name).exists()][:1]


def digest_of(file: Path) -> str:
    """Its SHA-256. The fingerprint and the store of packed weights both ask, and a large file is read only once."""
    if re.fullmatch(r"[0-9a-f]{64}", name := file.resolve().name):  # As the hub's cache names a large file.
        return name
    if (stat := file.stat()).st_size < _LARGE:
        return _hash(file)
    with _hashing:
        return _hash_once(file.resolve(), stat.st_ctime_ns)


def _hash(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


@cache
def _hash_once(file: Path, _changed_at: int) -> str:
    return _hash(file)


def read_json(path: Path) -> Any:
    """A file that is not there reads as an empty object."""
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise FatalError(f"{path} is not JSON: {error}.") from None


def read_tensors(shards: list[Path]) -> dict[str, Any]:
    """They stay in their files until they are used."""
    import torch
    from safetensors.torch import load_file

    tensors: dict[str, Any] = {}
    for shard in shards:
        if shard.suffix == ".safetensors":
            tensors |= load_file(shard)
        else:
            tensors |= torch.load(shard, "cpu", weights_only=True, mmap=zipfile.is_zipfile(shard))
    return tensors
