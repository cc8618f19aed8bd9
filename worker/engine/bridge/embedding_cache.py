"""Keeps the embeddings of recent tiles, for when the prefix cache holds an image but cannot resume at its very end."""

from collections import OrderedDict
from collections.abc import Hashable

import torch

# The prefix cache holds whole pages, so another question about an image starts up to a page before the image's end.
_END_ROWS = 16


class _Recent:
    """Tensors of up to `capacity` bytes in all. The least recently used go first."""

    def __init__(self, capacity: int) -> None:
        self._room = self._capacity = capacity
        self._tensors: OrderedDict[Hashable, torch.Tensor] = OrderedDict()

    def get(self, key: Hashable) -> torch.Tensor | None:
        if key in self._tensors:
            self._tensors.move_to_end(key)
        return self._tensors.get(key)

    def put(self, key: Hashable, tensor: torch.Tensor) -> None:
        if self.get(key) is not None or tensor.nbytes > self._capacity:
            return
        self._tensors[key] = tensor.to("cpu", copy=True)  # A GPU's spare memory has all gone to the KV cache.
        self._room -= tensor.nbytes
        while self._room < 0:
            self._room += self._tensors.popitem(last=False)[1].nbytes


class EmbeddingCache:
    """A few whole tiles, which a model needs if it resumes from a saved state, and the last rows of many more."""

    def __init__(self, capacity: int = 2**28) -> None:
        self._whole, self._ends = _Recent(capacity // 2), _Recent(capacity // 2)

    def put(self, key: Hashable, embeddings: torch.Tensor) -> None:
        self._whole.put(key, embeddings)
        self._ends.put(key, embeddings[-_END_ROWS:])

    def last_rows(self, key: Hashable, count: int) -> torch.Tensor | None:
        for rows in (self._ends.get(key), self._whole.get(key)):
            if rows is not None and len(rows) >= count:
                return rows[-count:]
        return None
