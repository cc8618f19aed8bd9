"""The tokeniser in a GGUF file, against the one that it was written from."""

import json

import pytest
from gguf import TokenType
from tokenizers import Tokenizer

from tests.worker.gguf.files import CORPUS, pieces, vocabulary, write_file, write_model
from tests.worker.support import job_of, load, prompt_of
from worker.gguf.header import read_header
from worker.gguf.tokenizer import Tokens, build_tokenizer

TEXTS = [
    *CORPUS,
    "",
    " ",
    "  two  spaces ",
    "a\n\n\tb \n",
    "It's 1234567 o'CLOCK!?",
    "Ünï 한국어 😀 ﬁ",
    "x = [1,2]  # 3",
]


def tokens_from(tmp_path, metadata, architecture="llama"):
    return Tokens(read_header([write_file(tmp_path / "vocabulary.gguf", architecture, metadata, {})]))


def described(folder, **more):
    """A checkpoint's tokeniser, and what the converter writes of it."""
    saved = json.loads((folder / "tokenizer.json").read_text())
    texts = sorted(saved["model"]["vocab"], key=saved["model"]["vocab"].get)
    control = {token["id"] for token in saved["added_tokens"]}
    types = [int(TokenType.CONTROL if token in control else TokenType.NORMAL) for token in range(len(texts))]
    if more["model"] == "bert":
        marked = (text[2:] if text.startswith("##") else f"▁{text}" for text in texts)
        texts = [texts[token] if token in control else text for token, text in enumerate(marked)]
    else:
        more["merges"] = [one if isinstance(one, str) else " ".join(one) for one in saved["model"]["merges"]]
    original = Tokenizer.from_str(json.dumps(saved | {"padding": None, "truncation": None}))
    values = more | {"tokens": texts, "token_type": types}
    return original, {f"tokenizer.ggml.{name}": value for name, value in values.items()}


@pytest.mark.parametrize(
    ("source", "more"),
    [
        ("smol", {"model": "gpt2", "pre": "smollm"}),
        ("gpt2", {"model": "gpt2", "pre": "gpt-2"}),
        ("minilm", {"model": "bert"}),
    ],
)
def test_a_real_tokeniser_comes_back_from_its_file(tmp_path, request, source, more):
    original, metadata = described(request.getfixturevalue(source), **more)
    ours = build_tokenizer(tokens_from(tmp_path, metadata))
    for text in [*TEXTS, "a<|endoftext|> b [SEP]"]:
        expected = original.encode(text).ids
        assert ours.encode(text).ids == expected
        assert ours.decode(expected, skip_special_tokens=False) == original.decode(expected, skip_special_tokens=False)
    if source == "minilm":
        found, expected = ours.encode(*CORPUS[:2]), original.encode(*CORPUS[:2])
        assert (found.ids, found.type_ids) == (expected.ids, expected.type_ids)


def test_sentencepieces_bpe_comes_back_from_its_file(tmp_path):
    ours = build_tokenizer(tokens_from(tmp_path, vocabulary("llama")))
    for text in TEXTS:
        assert ours.encode(text).ids == [1, *pieces("llama").encode(text)]
        assert ours.decode(ours.encode(text).ids) == text


def test_gemma_4s_merges_are_the_files_own_and_a_text_always_begins_with_bos(tmp_path):
    texts = ["<bos>", "<turn|>", "<0xC3>", "<0xA9>", "▁", "a", "b", "\n", "ab", "▁a", "\n\n"]
    types = [TokenType.CONTROL] * 2 + [TokenType.BYTE] * 2 + [TokenType.NORMAL] * 7
    values = {"model": "gemma4", "tokens": texts, "token_type": list(map(int, types)), "scores": [-1000.0] * 11}
    values |= {"merges": ["\n \n", "▁ a", "a b"], "bos_token_id": 0, "add_bos_token": False}
    tokens = tokens_from(tmp_path, {f"tokenizer.ggml.{name}": value for name, value in values.items()})
    found = (ours := build_tokenizer(tokens)).encode("ab ab\n\né<turn|>")
    assert found.tokens == ["<bos>", "ab", "▁a", "b", "\n\n", "<0xC3>", "<0xA9>", "<turn|>"]
    assert (ours.decode(found.ids), tokens.end_ids()) == ("ab ab\n\né", [1])


@pytest.mark.parametrize(("name", "count"), [("qwen2", 5), ("qwen35", 4), ("lfm2", 3)])
def test_pre_tokenisers_differ_on_combining_marks_and_digits(tmp_path, name, count):
    ours = build_tokenizer(tokens_from(tmp_path, vocabulary("gpt2") | {"tokenizer.ggml.pre": name}))
    assert len(ours.pre_tokenizer.pre_tokenize_str("e\u0301123")) == count


@pytest.mark.parametrize(
    ("more", "ends"), [([], ["<|end|>"]), (["<|return|>", "<|call|>"], ["<|return|>", "<|call|>"])]
)
def test_the_end_of_one_of_gpt_osss_messages_does_not_end_its_reply(tmp_path, more, ends):
    metadata = vocabulary("gpt2")
    metadata["tokenizer.ggml.eot_token_id"] = len(metadata["tokenizer.ggml.tokens"])
    metadata["tokenizer.ggml.tokens"] += ["<|end|>", *more]
    metadata["tokenizer.ggml.token_type"] += [int(TokenType.CONTROL)] * (1 + len(more))
    tokens = tokens_from(tmp_path, metadata)
    assert [tokens.texts[token] for token in tokens.end_ids()] == ["<|im_end|>", "<|endoftext|>", *ends]


@pytest.mark.parametrize("role", ["eot", "eom", "fim_pad", "fim_rep", "fim_sep"])
def test_a_reply_ends_at_each_token_that_the_file_names_for_an_end(tmp_path, role):
    assert tokens_from(tmp_path, vocabulary("gpt2") | {f"tokenizer.ggml.{role}_token_id": 70}).end_ids() == [1, 2, 70]


def test_xlm_robertas_unigram_comes_back_from_its_file(tmp_path):
    ours, encode = build_tokenizer(tokens_from(tmp_path, vocabulary("t5"), "bert")), pieces("t5").encode
    for text in TEXTS:
        assert ours.encode(text, "the fox").ids == [1, *encode(text), 2, 2, *encode("the fox"), 2]


def test_added_tokens_stay_whole_and_padding_is_not_a_token(tmp_path):
    metadata = vocabulary("gpt2")
    first = len(metadata["tokenizer.ggml.tokens"])
    metadata["tokenizer.ggml.tokens"] += ["<think>", "</s>", "[PAD9]"]
    metadata["tokenizer.ggml.token_type"] += map(int, [TokenType.USER_DEFINED, TokenType.NORMAL, TokenType.UNUSED])
    ours = build_tokenizer(tokens := tokens_from(tmp_path, metadata))
    assert ours.encode("<think><|im_end|>").ids == [first, 1]
    assert ours.decode([first, 1], skip_special_tokens=True) == "<think>"
    assert (ours.get_vocab_size(), tokens.end_ids()) == (first + 2, [1, 2])


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_chat_has_the_files_template_one_bos_and_the_files_defaults(tmp_path, start):
    metadata = {"tokenizer.chat_template": start + "{{ messages[0].content }}!", "tokenizer.ggml.add_bos_token": True}
    metadata |= {"general.sampling.top_k": 7, "general.sampling.temp": 0.5}
    model = load(write_model(tmp_path / "m.gguf", metadata=metadata).path)
    text, prompt = model.text, prompt_of(model, job_of(messages=[{"role": "user", "content": "Hi"}]))
    assert text.vocabulary.decode(prompt) == "<s>Hi!"
    assert (text.eos_ids, text.default_sampling.top_k, text.default_sampling.temperature) == ({1, 2}, 7, 0.5)


@pytest.mark.parametrize(("architecture", "config"), [("qwen2", {}), ("gemma", {"head_dim": 16})])
def test_transformers_does_not_swap_in_the_architectures_usual_tokeniser(tmp_path, architecture, config):
    text = load(write_model(tmp_path / "m.gguf", architecture, config=config, tokenizer="llama").path).text
    assert text.vocabulary.encode(TEXTS[5], add_special_tokens=True) == [1, *pieces("llama").encode(TEXTS[5])]
