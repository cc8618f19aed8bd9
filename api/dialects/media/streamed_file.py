"""A reply that can be streamed as a file's own bytes, which have no room for a keep-alive or an error."""

from abc import abstractmethod

from api.dialects.base import StreamedReply


class StreamedFile(StreamedReply):
    @property
    @abstractmethod
    def is_raw(self) -> bool:
        """Whether the stream is the bytes of its chunks' blobs, sent as `file_type`, in place of `events`."""
