import pytest

from api.jobs.follow import ForkError, Transcript
from shared.chunks import Chunk, Delta, Head, encode


def chain(*texts):
    head = Head()
    for text in texts:
        head = head.after([Delta(0, text=text)])
        chunk = Chunk(*head, choices=[Delta(0, text=text)])
        yield chunk, encode(chunk)


def test_a_chunk_from_another_chain_is_never_taken_though_its_number_is_the_next():
    (first, _), (_, other), transcript = chain("a", "b"), chain("x", "b"), Transcript()
    transcript.add(*first)
    with pytest.raises(ForkError):
        transcript.add(*other)
    assert transcript.history() == [first[1]]
