"""Reads a GGUF file's metadata and its table of tensors, and sees that the file holds all that they promise."""

import hashlib
import math
import re
import struct
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from gguf.constants import GGML_QUANT_SIZES, QK_K, GGMLQuantizationType, GGUFValueType, LlamaFileType
from gguf.gguf_reader import READER_SUPPORTED_VERSIONS, GGUFReader, ReaderField

from shared.errors import FatalError, brief
from worker.engine.protocol import UnsupportedError

T = TypeVar("T", bool, int, float, str)

# Each is many times what any real model has. They bound the time and the memory that a false header can take.
_MOST_ENTRIES = 2**15
_MOST_STRINGS = 2**22
_MOST_HEADER_BYTES = 2**28
_VERSIONS = [version.to_bytes(4, "little") for version in READER_SUPPORTED_VERSIONS]
_LENGTH = struct.Struct("<Q")


class Stored(NamedTuple):
    """Where a tensor lies."""

    file: Path
    name: str
    type: GGMLQuantizationType
    # In torch's order.
    shape: tuple[int, ...]
    offset: int
    row_bytes: int

    def rows(self, start: int, stop: int) -> np.ndarray:
        """As uint8 [rows, row_bytes]. They are read and not mapped, so the file never counts as the worker's memory."""
        count, offset = (stop - start) * self.row_bytes, self.offset + start * self.row_bytes
        data = np.fromfile(self.file, np.uint8, count, offset=offset)
        if len(data) < count:
            raise damaged(self.file, "it became shorter while it was read")
        return data.reshape(-1, self.row_bytes)


class _Strings(NamedTuple):
    """An array of strings, not yet decoded."""

    content: bytes
    ends: list[int]


@dataclass(frozen=True)
class Header:
    shards: list[Path]
    metadata: dict[str, Any]
    tensors: dict[str, Stored]
    # Of the first shard's header, which holds all the metadata.
    digest: str

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Without a default, the key must be there."""
        value = self.metadata.get(key, default)
        if value is None:
            raise self.wrong(f"it lacks {key}")
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
            raise self.wrong(f"its {key} has a value of the wrong kind")
        return value

    def numbers(self, key: str) -> np.ndarray:
        """Empty if the key is not there."""
        if not isinstance(values := self.metadata.get(key, np.empty(0)), np.ndarray):
            raise self.wrong(f"its {key} is not a list of numbers")
        return values

    def strings(self, key: str) -> list[str]:
        if not isinstance(found := self.metadata.get(key), _Strings):
            raise self.wrong(f"it lacks the list {key}")
        spans = zip([0, *found.ends], found.ends, strict=False)
        try:
            return [found.content[start + _LENGTH.size : end].decode() for start, end in spans]
        except UnicodeDecodeError:
            raise UnsupportedError(f"its {key} are not all UTF-8") from None

    def quantization(self) -> str:
        """Such as Q4_K_M. The file's own label is believed only if its weights could have come from that."""
        weights = Counter[str]()
        for stored in self.tensors.values():
            weights[stored.type.name] += math.prod(stored.shape) if len(stored.shape) > 1 else 0
        width = self.get(f"{self.get('general.architecture', str)}.embedding_length", int, 0)
        with suppress(ValueError):
            label = LlamaFileType(self.get("general.file_type", int, -1)).name.partition("_")[2]
            # llama-quantize gives other types to rows that a K-quant's groups do not divide.
            if ("_K" in label and width % QK_K) or weights[re.sub(r"_[SML]$", "", label)]:
                return label
        return max(weights, key=weights.__getitem__, default="")

    def wrong(self, problem: str) -> FatalError:
        return FatalError(f"{self.shards[0]} is damaged or mislabelled: {problem}.")


def read_header(shards: list[Path]) -> Header:
    """Raises UnsupportedError for a file that may be sound, but is of a kind that we do not read."""
    readers = [_read(shard) for shard in shards]
    tensors = {name: stored for reader in readers for name, stored in reader.stored.items()}
    header = Header(shards, readers[0].metadata, tensors, readers[0].digest)
    if (count := max(header.get("split.count", int, 1), 1)) != len(shards):
        raise FatalError(
            f"{shards[0]} is one of {count} parts, but its name says {len(shards)}; "
            f"the first must end in -00001-of-{count:05}.gguf, with the others beside it."
        )
    for number, (shard, reader) in enumerate(zip(shards, readers, strict=True)):
        if not isinstance(place := reader.metadata.get("split.no", 0), int) or place != number:
            raise FatalError(f"{shard} is not part {number + 1} of this model, as its name says; fetch it again.")
    promised = header.get("split.tensors.count", int, len(tensors))
    if not len(tensors) == promised == sum(len(reader.stored) for reader in readers):
        raise header.wrong("its parts do not belong together")
    return header


def damaged(file: Path, problem: str) -> FatalError:
    return FatalError(f"{file} is cut short or damaged ({problem}); fetch it again.")


def _read(file: Path) -> "_Reader":
    try:
        return _Reader(file)
    except (ValueError, KeyError) as error:
        raise damaged(file, brief(error)) from None
    except OSError as error:
        raise FatalError(f"{file} cannot be read: {error.strerror}.") from None


class _Reader(GGUFReader):
    """The library's reader believes every length, and makes several arrays of each string in a vocabulary, which takes
    it many seconds. This one checks lengths, and takes a list in one piece."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self.stored: dict[str, Stored] = {}
        self._lists: dict[int, np.ndarray | _Strings] = {}
        self._strings_left = _MOST_STRINGS
        with file.open("rb") as content:
            signature, version = content.read(4), content.read(4)
        if signature == b"GGUF" and len(version) == 4 and version not in _VERSIONS:
            if version == (1).to_bytes(4, "little"):
                raise FatalError(f"{file} is in version 1 of GGUF, which nothing reads now; fetch a newer copy.")
            raise UnsupportedError("it is in a later version of GGUF, or for a big-endian machine")
        super().__init__(file)
        self.metadata = {name: self._value(field) for name, field in self.fields.items()}
        self.digest = hashlib.sha256(self.data[: self.data_offset].data).hexdigest()

    def _value(self, field: ReaderField) -> Any:
        if field.types[0] == GGUFValueType.ARRAY:
            return self._lists[field.offset + sum(part.nbytes for part in field.parts[:3])]
        value = field.parts[-1]
        return value.tobytes().decode(errors="replace") if field.types[0] == GGUFValueType.STRING else value.item()

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> np.ndarray:
        end = offset + np.dtype(dtype).itemsize * int(count)
        self._check_within(end)
        return np.frombuffer(self.data.data[offset:end], dtype)

    def _check_within(self, end: int) -> None:
        if end > min(len(self.data), _MOST_HEADER_BYTES):
            raise ValueError("its header does not end")

    def _build_fields(self, offs: int, count: int) -> int:
        return super()._build_fields(offs, _plausible(count))

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[ReaderField]]:
        return super()._build_tensor_info(offs, _plausible(count))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> tuple[int, list[Any], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, int(raw_type))
        kind, start = GGUFValueType(self._get(orig_offs, np.uint32).item()), orig_offs + 12
        count = self._get(orig_offs + 4, np.uint64).item()
        if kind == GGUFValueType.STRING:
            self._lists[orig_offs] = strings = self._strings(start, count)
            size = len(strings.content)
        elif kind in self.gguf_scalar_to_np:
            self._lists[orig_offs] = numbers = self._get(start, self.gguf_scalar_to_np[kind], count).copy()
            size = numbers.nbytes
        else:
            raise ValueError("its header has a list of lists")
        return 12 + size, [], [], [GGUFValueType.ARRAY, kind]

    def _strings(self, start: int, count: int) -> _Strings:
        self._strings_left -= count
        if self._strings_left < 0:
            raise ValueError(f"its header claims a list of {count} strings")
        content, end, ends = self.data[start:_MOST_HEADER_BYTES].data, 0, []
        try:
            for _ in range(count):
                end += _LENGTH.size + _LENGTH.unpack_from(content, end)[0]
                ends.append(end)
        except (struct.error, OverflowError):
            end = _MOST_HEADER_BYTES
        self._check_within(start + end)
        return _Strings(bytes(content[:end]), ends)

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        self.data_offset, taken_to = int(start_offs), 0
        for field in sorted(fields, key=lambda field: field.parts[-1].item()):
            *_, sizes, kind, offset = field.parts
            if kind.item() not in GGML_QUANT_SIZES:
                raise UnsupportedError(f"it has weights of an unknown type, number {kind.item()}")
            block, block_bytes = GGML_QUANT_SIZES[kind.item()]
            if not 1 <= len(sizes) <= 4 or not sizes.all() or sizes[0] % block or field.name in self.stored:
                raise ValueError(f"its entry for {field.name[:64]!r} makes no sense")
            shape, start = tuple(sizes.tolist()[::-1]), self.data_offset + offset.item()
            row_bytes = shape[-1] // block * block_bytes
            if start < taken_to:
                raise ValueError(f"its {field.name[:64]!r} overlaps another tensor")
            taken_to = start + row_bytes * math.prod(shape[:-1])
            stored_as = GGMLQuantizationType(kind.item())
            self.stored[field.name] = Stored(self._file, field.name, stored_as, shape, start, row_bytes)
        if taken_to > len(self.data):
            raise ValueError(f"it has {len(self.data):,} of its {taken_to:,} bytes")


def _plausible(count: int) -> int:
    if count > _MOST_ENTRIES:
        raise ValueError(f"its header claims {count} entries")
    return int(count)
