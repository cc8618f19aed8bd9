import pytest

from api.jobs.follow import ForkError, Transcript
from shared.chunks import Acceptance, Chunk, Delta, Head, encode


def chain(*texts, seq=0, fingerprint=None):
    head = Head(seq)
    for text in texts:
        head = head.after([Delta(0, text=text)])
        chunk = Chunk(*head, choices=[Delta(0, text=text)], fingerprint=fingerprint)
        yield chunk, encode(chunk)


def test_a_chunk_from_another_chain_is_never_taken_though_its_number_is_the_next():
    (first, _), (_, other), transcript = chain("a", "b"), chain("x", "b"), Transcript()
    transcript.add(*first)
    with pytest.raises(ForkError):
        transcript.add(*other)
    assert transcript.history() == [first[1]]


def test_a_reply_keeps_to_the_model_that_made_its_tokens_not_to_one_whose_acceptance_redis_lost():
    transcript, lost = Transcript(), Chunk(1, 0, Acceptance("worker", "one model", 3))
    for chunk in [(lost, encode(lost)), *chain("a", seq=1, fingerprint="another")]:
        transcript.add(*chunk)
    assert transcript.fingerprint == "another"


def test_tokens_from_another_model_are_never_taken_though_it_began_with_the_same_ones():
    [first], (_, other), transcript = chain("a", fingerprint="one"), chain("a", "b", fingerprint="two"), Transcript()
    transcript.add(*first)
    with pytest.raises(ForkError):
        transcript.add(*other)
