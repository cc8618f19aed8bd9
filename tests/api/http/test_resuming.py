from types import SimpleNamespace

import pytest

from api.dialects.base import SSE
from api.http.exchange import Delivery, EventId, EventStream
from shared.chunks import Chunk, Head
from shared.errors import RequestError


def resumed_after_chunk_5(chunks):
    reply = SimpleNamespace(media_type=SSE, events=lambda chunk: [b"data\n"])
    delivery = Delivery("job", "digest", EventId(Head(5, 77), 0), is_async=False, marks_workers=False)
    return EventStream(None, {}, reply, delivery, None)._numbered(chunks)


@pytest.mark.parametrize("last", [Chunk(4, 77, done=True), Chunk(5, 78)], ids=["shorter", "different"])
def test_a_log_that_was_made_again_after_the_event_was_confirmed_never_passes_for_the_rest_of_the_reply(last):
    assert resumed_after_chunk_5([Chunk(5, 77), Chunk(6, 1, done=True)]) == b"id: 6-00000001-0\ndata\n"
    with pytest.raises(RequestError, match="does not confirm this Last-Event-ID"):
        resumed_after_chunk_5([Chunk(3, 0), last])
