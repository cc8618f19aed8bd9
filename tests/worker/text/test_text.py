import json
import shutil
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer

from bench.harness.checkpoints import byte_tokenizer
from shared.chunks import merge
from shared.errors import RequestError
from shared.jobs import GenerateJob, Sampling
from shared.settings import WorkerSettings
from worker.engine.protocol import EngineInfo, Output, Score
from worker.tasks.generate import Generate
from worker.text.checkpoint import load_profile
from worker.text.detokenizer import Detokenizer
from worker.text.profile import Chat, TextProfile
from worker.text.prompts import read_prompts
from worker.text.stops import StopFilter
from worker.text.templates import jinja_template
from worker.text.tools import with_tools
from worker.text.vocabulary import Vocabulary

INFO = EngineInfo("test", "test", "cpu", "float32", context_length=512, vocab_size=50000, kv_pages=1)
BYTES = Vocabulary(byte_tokenizer().backend_tokenizer)
HELLO = [{"role": "user", "content": "Hello"}]
texts = st.text("ab 한😀é\n", max_size=24)


def sentencepiece_like():
    pieces = ["<s>", "▁", "a", "b", "▁a", "▁b", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<s>"])
    return Vocabulary(tokenizer)


PIECES = sentencepiece_like()


def prompt_ids(job, profile, context_length):
    return [prompt.ids for prompt in read_prompts(job, profile, context_length, needs_room=True)]


def admitted(job, profile, committed=()):
    task = Generate(job, SimpleNamespace(text=profile, engine=SimpleNamespace(info=INFO)))
    task.admit(list(committed))
    return task


def job_with(**fields):
    return GenerateJob(model="m", dialect="test", created=0, seed=0, **fields)


def stream(detokenizer, ids):
    return [detokenizer.push(token) for token in ids]


@given(st.lists(st.integers(0, 257), max_size=40))
def test_any_bytes_decode_piece_by_piece_as_they_do_together(ids):
    detokenizer = Detokenizer(BYTES)
    plain = [token for token in ids if token not in BYTES.special_ids]
    assert "".join(stream(detokenizer, ids)) + detokenizer.flush() == BYTES.decode(plain)


@pytest.mark.parametrize("vocabulary", [BYTES, PIECES], ids=["byte-level", "sentencepiece"])
@given(prompt=texts, reply=texts, special_at=st.integers(0, 30))
def test_a_reply_continues_its_prompt_with_whole_characters_and_every_space(vocabulary, prompt, reply, special_at):
    def encode(text):
        return vocabulary.encode(text.replace(" ", "▁") if vocabulary is PIECES else text, add_special_tokens=False)

    ids = encode(reply)
    assert b"".join(map(vocabulary.piece, ids)) == reply.encode()
    ids.insert(special_at, min(vocabulary.special_ids))
    assert "".join(stream(Detokenizer(vocabulary, encode("a" + prompt)), ids)) == reply


@given(st.lists(st.text("abc", max_size=4), max_size=12), st.lists(st.text("abc", max_size=5), max_size=3))
def test_text_ends_at_the_first_stop_however_it_is_split_and_no_more_is_held_than_could_be_one(pieces, stops):
    stop_filter, seen, emitted = StopFilter(stops), "", ""
    stops = [stop for stop in stops if stop]
    for piece in pieces:
        seen += piece
        emitted += stop_filter.push(piece)
        if stop_filter.matched:
            break
        held = seen.removeprefix(emitted)
        assert not held or any(stop.startswith(held) for stop in stops)
    whole = "".join(pieces)
    ends = (end for end in range(len(whole) + 1) if whole[:end].endswith(tuple(stops)))
    if (end := next(ends, None)) is not None:
        whole = whole[: end - max(len(stop) for stop in stops if whole[:end].endswith(stop))]
    assert emitted + stop_filter.flush() == whole


@given(texts.filter(len), st.lists(st.text("ab한", min_size=2, max_size=3), max_size=2), st.data(), st.booleans())
def test_a_choice_rebuilt_from_its_committed_ids_goes_on_as_if_nothing_had_happened(reply, stops, data, echo):
    ids = BYTES.encode(reply, add_special_tokens=False)
    job = job_with(prompts=["p"], stop=stops, max_tokens=len(ids), echo=echo, logprobs=0)
    profile = TextProfile(BYTES, None, frozenset())

    def deltas(cuts):
        committed = []
        [choice] = admitted(job, profile).choices
        for position, token in enumerate(ids):
            if position in cuts:
                [choice] = admitted(job, profile, merge(committed)).choices
            if not choice.finish_reason:
                committed.append(choice.advance(Output(choice, [token], [Score(-1.0, [])])))
        return committed

    assert deltas(data.draw(st.sets(st.integers(0, len(ids))))) == deltas(set())


@pytest.fixture
def edited(smol, tmp_path):
    """SmolLM2's text files, with some of their values replaced."""

    def edit(**changes):
        for file in smol.glob("*.json"):
            shutil.copy(file, tmp_path)
        for name, values in changes.items():
            file = tmp_path / f"{name}.json"
            file.write_text(json.dumps(json.loads(file.read_text()) | values))
        return load_profile(tmp_path, WorkerSettings())

    return edit


def test_a_start_token_is_added_once_though_template_and_tokeniser_both_add_it(edited, tmp_path):
    start = {"SpecialToken": {"id": "<|im_start|>", "type_id": 0}}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    special = {"<|im_start|>": {"id": "<|im_start|>", "ids": [1], "tokens": ["<|im_start|>"]}}
    processor = {"type": "TemplateProcessing", "single": [start, text], "pair": [text, text], "special_tokens": special}
    profile = edited(tokenizer={"post_processor": processor})
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    [chat] = prompt_ids(job_with(messages=HELLO), profile, 512)
    assert chat == tokenizer.apply_chat_template(HELLO, add_generation_prompt=True).input_ids
    assert chat[0] == 1 != chat[1]
    assert prompt_ids(job_with(prompts=["Hello"]), profile, 512) == [tokenizer("Hello").input_ids] == [[1, 19556]]


@pytest.mark.parametrize(("listed", "expected"), [([2, 30], {2, 30}), (30, {2, 30})])
def test_every_source_of_end_tokens_counts(edited, listed, expected):
    profile = edited(generation_config={"eos_token_id": listed}, config={"eos_token_id": None})
    for end in expected:
        [choice] = admitted(job_with(messages=HELLO), profile).choices
        delta = choice.advance(Output(choice, [19556, end, 19556]))
        assert (delta.ids, delta.text, delta.finish_reason) == ([19556, end], "Hello", "stop")


def test_the_models_generation_defaults_apply_unless_the_request_says_otherwise(edited):
    profile = edited(generation_config={"do_sample": True, "temperature": 0.3, "top_k": 7})
    [request] = admitted(job_with(messages=HELLO, sampling=Sampling(top_k=0)), profile).requests()
    assert (request.sampling.temperature, request.sampling.top_k, request.sampling.top_p) == (0.3, 0, 1)


def test_a_templates_date_is_the_jobs_and_its_refusal_is_the_clients_error(edited):
    template = "{% if messages[1] %}{{ raise_exception('One turn only') }}{% endif %}{{ strftime_now('%d %b %Y') }}"
    profile = edited(tokenizer_config={"chat_template": template})
    assert profile.chat_template(Chat(HELLO, now=0)) == "01 Jan 1970"
    with pytest.raises(RequestError, match="template refuses these messages: One turn only"):
        prompt_ids(job_with(messages=HELLO * 2), profile, 512)


def test_a_tokeniser_file_that_asks_for_truncation_never_cuts_a_prompt(edited):
    truncation = {"max_length": 4, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    assert len(prompt_ids(job_with(prompts=[" a" * 9]), edited(tokenizer={"truncation": truncation}), 512)[0]) == 9


def test_tool_arguments_that_are_not_sound_json_reach_the_template_as_text(edited):
    template = "{# <tool_call> #}{{ tools or messages[0].tool_calls[0].function.arguments }}"
    profile = with_tools(edited(tokenizer_config={"chat_template": template}))
    for arguments, rendered in [('{"a": 1}', "{'a': 1}"), ('"\\ud800"', '"\\ud800"'), ("{", "{")]:
        messages = [{"role": "assistant", "content": "", "tool_calls": [{"function": {"arguments": arguments}}]}]
        assert profile.vocabulary.decode(prompt_ids(job_with(messages=messages), profile, 512)[0]) == rendered


@pytest.mark.parametrize("content", ["{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"])
def test_a_vision_models_template_gets_text_in_whichever_form_it_reads(content):
    render = jinja_template(byte_tokenizer(), "{% for m in messages %}" + content + "{% endfor %}", takes_parts=True)
    assert render(Chat(HELLO, 0)) == HELLO[0]["content"]


def test_tokens_that_the_publisher_suppresses_stay_so_beside_a_requests_own_bias(edited):
    profile = edited(generation_config={"suppress_tokens": [5]})
    job = job_with(messages=HELLO, sampling=Sampling(logit_bias={6: 1}))
    assert admitted(job, profile).requests()[0].sampling.logit_bias == {5: -100, 6: 1}


def test_mistrals_mistaken_pattern_is_corrected(tmp_path):
    tokenizer = byte_tokenizer().backend_tokenizer
    saved = json.loads(tokenizer.to_str())
    saved["model"]["vocab"] |= {f"word{number}": number for number in range(256, 100_100)}
    saved["added_tokens"] = []
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral", "transformers_version": "4.50.0"}))
    assert "{Lu}" in load_profile(tmp_path, WorkerSettings()).vocabulary.as_json()
