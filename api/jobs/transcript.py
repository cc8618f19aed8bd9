"""What a reader has received of a job. It is the authority on that, and can give it all back to Redis."""

from shared.chunks import Acceptance, Chunk, Head, decode_chunk

_MAX_UNREAD_BYTES = 64 * 1024


class ForkError(Exception):
    """A chunk belongs to another chain: Redis lost writes, and a worker went on from an earlier point."""


class Transcript:
    def __init__(self) -> None:
        self.head = Head()
        self.has_ended = False
        self.outcome = "left by its client"
        self.completion_tokens = 0
        self.unread: list[Chunk] = []
        self._unread_bytes = 0
        # As compact as it comes: each chunk's JSON, and a newline.
        self._history = bytearray()
        self._acceptance: Acceptance | None = None
        self._has_output = False

    @property
    def is_full(self) -> bool:
        """The client is not keeping up. What it has yet to read stays in the log."""
        return self._unread_bytes > _MAX_UNREAD_BYTES

    @property
    def fingerprint(self) -> str | None:
        """Of the model that must continue this reply, once there is something to continue."""
        return self._acceptance.fingerprint if self._acceptance and self._has_output else None

    @property
    def prompt_tokens(self) -> int:
        return self._acceptance.prompt_tokens if self._acceptance else 0

    def history(self) -> list[bytes]:
        return bytes(self._history).split(b"\n")[:-1]

    def add(self, text: bytes) -> bool:
        """Take the next chunk, or ignore one that is already here. False if some before it are missing."""
        chunk = decode_chunk(text)
        if chunk.seq != self.head.seq + 1 or self.has_ended:
            return chunk.seq <= self.head.seq
        head = self.head.after(chunk.choices)
        if head.checksum != chunk.checksum:
            raise ForkError
        self.head, self.has_ended = head, chunk.done
        self._history += text + b"\n"
        self.unread.append(chunk)
        self._unread_bytes += len(text)
        self._acceptance = chunk.accepted or self._acceptance
        for delta in chunk.choices:
            self.completion_tokens += len(delta.ids)
        if chunk.done:
            self.outcome = chunk.error.code if chunk.error else "completed"
        self._has_output = self._has_output or bool(chunk.choices)
        return True

    def take_unread(self) -> list[Chunk]:
        chunks, self.unread, self._unread_bytes = self.unread, [], 0
        return chunks
