"""Large inputs and outputs. A job or a chunk holds only a blob's digest and size; its bytes travel in parts."""

import hashlib
from typing import Any


class Blob:
    def __init__(self, sha256: str, size: int, data: bytes = b"") -> None:
        """`data` is empty in a blob that was decoded, until `JobQueue.load_blobs` has fetched it."""
        self.sha256, self.size, self.data = sha256, size, data

    @classmethod
    def of(cls, data: bytes) -> "Blob":
        return cls(hashlib.sha256(data).hexdigest(), len(data), data)


def encode_blob(blob: Any) -> dict[str, Any]:
    """msgspec's `enc_hook`."""
    if not isinstance(blob, Blob):
        raise TypeError(f"{type(blob).__name__} cannot be written as JSON")
    return {"sha256": blob.sha256, "size": blob.size}


def decode_blob(_: type, fields: Any) -> Blob:
    """msgspec's `dec_hook`."""
    return Blob(str(fields["sha256"]), int(fields["size"]))
