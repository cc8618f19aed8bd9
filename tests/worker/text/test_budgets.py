"""Long texts, long stop strings and large grammars cost a bounded amount, and give the same results."""

import random
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, normalizers, processors

from bench.harness.checkpoints import byte_tokenizer
from shared.errors import RequestError
from shared.jobs import Constraint
from tests.worker.support import job_of
from worker.loading.checkpoint import locate
from worker.text import grammar, grammar_trial
from worker.text.formats import HERMES
from worker.text.long_texts import PIECE_LENGTH, encode_in_pieces
from worker.text.stops import StopFilter
from worker.text.vocabulary import Vocabulary

FRAGMENTS = [
    "the",
    " baton",
    " it's",
    "  ",
    "\n\n",
    "1234567",
    "接力棒",
    "。",
    "é",
    "e\u0301",
    "😀",
    "a" * 150,
    "-" * 40,
]
FRAGMENTS += ["<|im_end|>", "[SEP]", "</s>", " ", ", ", "_", "'ll", "\r\n", "\t"]


@pytest.fixture(scope="module")
def tokenizers(smol, minilm):
    folders = {"bpe": smol, "wordpiece": minilm, "unigram": locate("google/flan-t5-small", print)}
    found = {name: Tokenizer.from_file(str(folder / "tokenizer.json")) for name, folder in folders.items()}
    # As in Llama 2, the start of a text gets a space.
    found["prefixed"] = prefixed = Tokenizer.from_str(found["bpe"].to_str())
    prefixed.normalizer = normalizers.Prepend(" ")
    prefixed.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 1))
    found["bare"] = byte_tokenizer().backend_tokenizer
    found["bare"].post_processor = None
    return found


@pytest.fixture(scope="module", params=["bpe", "wordpiece", "unigram", "prefixed", "bare"])
def pair(request, tokenizers):
    """A vocabulary, and the library's own tokeniser to compare it with."""
    tokenizer = tokenizers[request.param]
    return Vocabulary(tokenizer), Tokenizer.from_str(tokenizer.to_str())


def mixed(length, seed=0):
    return "".join(random.Random(seed).choices(FRAGMENTS, k=length // 8))[:length]


class Measured:
    """A tokeniser that notes how much it is given at once."""

    def __init__(self, tokenizer):
        self.tokenizer, self.lengths = tokenizer, []

    def __getattr__(self, name):
        return getattr(self.tokenizer, name)

    def encode_batch_fast(self, texts, **options):
        encodings = self.tokenizer.encode_batch_fast(texts, **options)
        assert not any(encoding.overflowing for encoding in encodings)
        self.lengths.append(sum(map(len, texts)))
        return encodings


def test_a_long_text_has_the_same_ids_wherever_it_is_cut(pair):
    (vocabulary, reference), text = pair, mixed(PIECE_LENGTH + 9000)
    reference.no_truncation()
    assert vocabulary.encode(text, add_special_tokens=True) == reference.encode(text).ids
    pieces = list(
        encode_in_pieces(
            text, lambda piece: vocabulary.encode(piece, add_special_tokens=False), cuts_words=False, length=700
        )
    )
    assert len(pieces) > 90
    assert [token for piece in pieces for token in piece] == reference.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("name", ["bpe", "prefixed"])
@pytest.mark.parametrize("letters", [["a"], ["-"], [" "], ["ab"], "0123456789", "ACGT", "接力棒中文", "😀🙂", "\n "])
def test_bpe_gives_the_same_ids_for_one_endless_word_in_pieces(tokenizers, name, letters):
    text = "It is: " + "".join(random.Random(0).choices(letters, k=14_001)) + "."
    encode = partial(Vocabulary(tokenizers[name]).encode, add_special_tokens=False)
    pieces = list(encode_in_pieces(text, encode, cuts_words=True, length=4099))
    assert len(pieces) > 3
    assert [token for piece in pieces for token in piece] == encode(text)


@given(
    query=st.none() | st.integers(0, 25), lengths=st.lists(st.integers(0, 25), max_size=4), cut_to=st.integers(8, 19)
)
def test_texts_and_pairs_are_framed_and_truncated_as_the_library_does_it(pair, query, lengths, cut_to):
    vocabulary, reference = pair
    reference.enable_truncation(cut_to)
    first, texts = None if query is None else ("q r s " * 9)[: 2 * query], [("x y z " * 9)[: 2 * n] for n in lengths]
    expected = reference.encode_batch_fast(texts if first is None else [(first, text) for text in texts])
    assert list(vocabulary.encode_all(texts, first, cut_to)) == [(one.ids, one.type_ids) for one in expected]


def test_the_tokeniser_gets_little_at_a_time_and_a_query_once(tokenizers):
    vocabulary = Vocabulary(measured := Measured(tokenizers["wordpiece"]))
    pairs = list(vocabulary.encode_all(["棒" * 9000] * 16, "力" * 9000, 512))
    assert [len(ids) for ids, _ in pairs] == [512] * 16
    assert sum(measured.lengths) // 9000 == 17
    vocabulary.encode(mixed(4 * PIECE_LENGTH), add_special_tokens=True)
    assert max(measured.lengths) < 2 * PIECE_LENGTH


def test_stop_strings_that_a_reply_keeps_beginning_take_few_comparisons(monkeypatch):
    tries, begins_stop = [], StopFilter._begins_stop
    monkeypatch.setattr(StopFilter, "_begins_stop", lambda self, text: tries.append(1) or begins_stop(self, text))
    stops, reply = StopFilter([f"{'a' * (300 + 10 * number)}b".ljust(1000, "c") for number in range(64)]), "a" * 3000
    assert "".join(map(stops.push, reply)) + stops.flush() == reply
    assert len(tries) <= 2 * len(reply)


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"items": schema}
    return schema


def constrained(kind, value):
    return job_of(prompts=["a"], constraint=Constraint("field", kind, value))


@pytest.fixture
def grammars():
    return grammar.Grammars(Vocabulary(byte_tokenizer().backend_tokenizer), frozenset({257}), 258)


CHAIN = {f"d{number}": {"$ref": f"#/$defs/d{number + 1}"} for number in range(6000)} | {"d6000": {}}
HARMFUL = {
    "too many alternatives": {"type": "object", "properties": {f"p{n}": {"type": "null"} for n in range(1000)}},
    "nested too deeply": {"$defs": CHAIN, "$ref": "#/$defs/d0"},
    "is nested too deeply": nested(2000),
    "over 1 s to compile": {"patternProperties": {f"^a{number}x": {} for number in range(2000)}},
}


@pytest.mark.parametrize("words", HARMFUL)
def test_a_schema_that_would_fail_crash_or_stall_the_worker_is_refused_and_tried_only_once(
    grammars, monkeypatch, words
):
    monkeypatch.setattr(grammar_trial, "MAX_SECONDS", 1 if "compile" in words else 10)
    for _ in range(2):
        with pytest.raises(RequestError, match=words) as raised:
            grammars.for_job(constrained("json", HARMFUL[words]), HERMES, is_thinking=False)
        assert raised.value.failure.code == "invalid_request"
        monkeypatch.setattr(grammar, "try_apart", None)


def test_a_large_sound_grammar_is_served_and_a_small_one_starts_no_process(grammars, monkeypatch):
    large, small = (constrained("choice", [f"option {number}" for number in range(count)]) for count in (2000, 20))
    assert (grammar.may_be_slow(large), grammar.may_be_slow(small)) == (True, False)
    assert any(grammars.for_job(large, HERMES, is_thinking=False).copy().allowed([]))
    monkeypatch.setattr(grammar, "try_apart", None)
    assert any(grammars.for_job(small, HERMES, is_thinking=False).copy().allowed([]))
