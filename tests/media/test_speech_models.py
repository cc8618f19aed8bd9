"""The speech engine in this process. transformers' models are tiny and random, and are compared with its own calls."""

import json
import string
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.bark.generation_configuration_bark import BarkGenerationConfig

from bench.first_sound import fetch_voice
from shared.errors import FatalError
from shared.media.speech import MAX_SECONDS, Position, SpeakJob, Voices
from shared.models.spec import Defaults, ModelSpec
from shared.settings import WorkerSettings
from tests.client import http
from worker.engine.options import EngineOptions
from worker.engine.protocol import Request
from worker.loading.checkpoint import voice_config
from worker.loading.load import load_model
from worker.media.speech.checkpoints import Bark, Pipeline
from worker.media.speech.piper_voice import Piper
from worker.media.speech.sentences import first_sentence


def write_vits(folder):
    torch.manual_seed(0)
    letters = ["_", " ", *string.ascii_lowercase]
    (folder / "vocab.json").write_text(json.dumps({letter: number for number, letter in enumerate(letters)}))
    transformers.VitsTokenizer(folder / "vocab.json", pad_token="_", phonemize=False).save_pretrained(folder)
    config = transformers.VitsConfig(
        **dict.fromkeys(("hidden_size", "ffn_dim", "flow_size", "spectrogram_bins", "upsample_initial_channel"), 16),
        **dict.fromkeys(("num_hidden_layers", "prior_encoder_num_flows", "prior_encoder_num_wavenet_layers"), 1),
        vocab_size=len(letters) + 1,
        num_speakers=2,
        speaker_embedding_size=8,
        use_stochastic_duration_prediction=False,
        upsample_rates=[16, 8],
        upsample_kernel_sizes=[16, 8],
        resblock_kernel_sizes=[3],
        resblock_dilation_sizes=[[1]],
        initializer_range=0.1,
    )
    transformers.VitsModel(config).save_pretrained(folder)
    return folder


def write_bark(folder):
    torch.manual_seed(0)
    small = {"num_layers": 1, "num_heads": 2, "hidden_size": 8, "block_size": 1024}
    config = transformers.BarkConfig(
        semantic_config=small | {"input_vocab_size": 129_600, "output_vocab_size": 10_048},
        coarse_acoustics_config=small | {"input_vocab_size": 12_096, "output_vocab_size": 12_096},
        fine_acoustics_config=small | {"input_vocab_size": 1056, "output_vocab_size": 1056},
        codec_config={"model_type": "encodec", "hidden_size": 8, "num_filters": 2, "num_lstm_layers": 1},
    )
    model = transformers.BarkModel(config)
    for layer in model.codec_model.quantizer.layers:  # They begin as zeros, which would make every sound the same.
        layer.codebook.embed.normal_()
    model.save_pretrained(folder)
    sampled = {"do_sample": True, "temperature": 0.7}
    generation = BarkGenerationConfig(sampled | {"max_new_tokens": 8}, sampled, {"temperature": 0.5})
    (folder / "generation_config.json").write_text(json.dumps(generation.to_dict()))
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "hello", "there", "."]
    transformers.BertTokenizer({token: number for number, token in enumerate(tokens)}).save_pretrained(folder)
    index, random = {"repo_or_path": str(folder)}, np.random.default_rng(0)
    for voice in ("ann", "bob"):
        index[voice] = {}
        for prompt, shape in (("semantic_prompt", 20), ("coarse_prompt", (2, 30)), ("fine_prompt", (8, 30))):
            index[voice][prompt] = f"{voice}_{prompt}.npy"
            np.save(folder / index[voice][prompt], random.integers(1024, size=shape))
    (folder / "speaker_embeddings_path.json").write_text(json.dumps(index))
    return folder


@pytest.fixture(scope="module")
def vits(tmp_path_factory):
    return write_vits(tmp_path_factory.mktemp("vits"))


def load(folder, **defaults):
    spec = ModelSpec(name="m", defaults=Defaults(**defaults))
    return load_model(str(folder), WorkerSettings(threads=1), lambda _: None, spec)


def request(name, text, position=None):
    job = SpeakJob(model="m", dialect="speech", created=0, seed=1, text=text, audio_format="pcm")
    return Request(name, [], media=(job, 0, position or Position()))


def sentences(text, longest=60):
    while text:
        yield (sentence := first_sentence(text, longest))
        text = text[len(sentence) :]


@pytest.mark.parametrize(
    "expected",
    [
        ["Dr. J. Smith paid $3.50, e.g. Monday. ", "So did I. ", '"Why?" ', "Well... because."],
        ["A title\n\n", "1. First thing.\n", "2. Second."],
        ["\u4f60\u597d\u3002", "\u518d\u89c1\u3002"],
        ["A sentence that is too long to say at once, ", "and so is cut after a clause."],
    ],
)
def test_text_is_cut_where_its_sentences_end(expected):
    assert list(sentences("".join(expected))) == expected


@given(st.text("aB1 .,!\n\u3002", max_size=200))
def test_sentences_add_up_to_the_text_and_their_words_fit_the_limit(text):
    found = list(sentences(text, 20))
    assert "".join(found) == text
    assert all(len(sentence.strip().rstrip(".!\u3002")) <= 20 for sentence in found)


def test_bark_says_what_transformers_does_in_the_voice_asked_for(tmp_path):
    bark = Bark(write_bark(tmp_path), EngineOptions())
    inputs = transformers.BarkProcessor.from_pretrained(tmp_path)("hello there.", voice_preset="bob")
    model = transformers.BarkModel.from_pretrained(tmp_path)
    torch.manual_seed(3)
    expected = model.generate(**inputs)[0].numpy()
    assert bark.voices == Voices(["ann", "bob"], "ann")
    assert np.array_equal(bark.speak("hello there.", 1, 3), expected)
    assert not np.array_equal(bark.speak("hello there.", 0, 3), expected)
    assert bark.progress > 100
    assert load(tmp_path).tasks == ("speak",)


def test_vits_says_what_transformers_does_in_the_voice_asked_for(vits):
    inputs = transformers.AutoTokenizer.from_pretrained(vits)("hello there", return_tensors="pt")
    model = transformers.VitsModel.from_pretrained(vits)
    torch.manual_seed(3)
    expected = model(**inputs, speaker_id=1).waveform[0].detach().numpy()
    assert np.allclose(Pipeline(vits, EngineOptions()).speak("hello there", 1, 3), expected, atol=1e-6)
    assert expected.std() > 1e-3


def test_a_newcomer_has_its_first_sentence_before_one_that_is_ahead_has_another(vits):
    engine = load(vits).engine
    engine.add(request("early", "The cat sat on the mat. " * 50))
    for _ in range(40):
        engine.step()
    engine.add(request("late", "Hello."))
    assert [output.id for output in engine.step()] == ["late"]


def test_speech_past_the_longest_duration_fails_with_the_limit(vits):
    engine = load(vits).engine
    engine.add(request("long", "One. Two.", Position(5, MAX_SECONDS * 24000)))
    assert "over 30 minutes" in engine.step()[0].error.message


def test_a_definition_chooses_the_default_voice_and_must_name_one_that_exists(vits):
    assert Voices.of(load(vits, voice="1").card).speaker_id("alloy") == 1
    with pytest.raises(FatalError, match=r"defaults\.voice: This model has no voice 'ann'"):
        load(vits, voice="ann")


def test_piper_reads_double_brackets_as_text_and_long_numbers_in_bounded_runs(monkeypatch):
    piper, runs = Piper(fetch_voice(), EngineOptions(threads=1)), []
    monkeypatch.setattr(piper, "_run", lambda phonemes, _: runs.append(phonemes) or np.zeros(1, np.float32))
    piper.speak("[[cat]]", 0, 0)
    piper.speak("cat", 0, 0)
    assert runs.pop() == runs.pop() != list("cat")
    piper.speak("777777 " * 40, 0, 0)
    assert max(map(len, runs)) <= 400 < sum(map(len, runs))


def test_a_piper_voice_with_several_speakers_gives_its_graph_the_one_asked_for(tmp_path, monkeypatch):
    """A one-speaker voice with a changed config stands in, and its graph's inputs are read."""
    real, voice, inputs = fetch_voice(), tmp_path / "many.onnx", {}
    voice.symlink_to(real)
    speakers = {"num_speakers": 3, "speaker_id_map": {"cy": 2, "ann": 0, "bob": 1}}
    voice_config(voice).write_text(json.dumps(json.loads(voice_config(real).read_text()) | speakers))
    piper = Piper(voice, EngineOptions(threads=1))
    monkeypatch.setattr("onnxruntime.InferenceSession.run", lambda _, __, fed: inputs.update(fed) or [np.ones(9)])
    piper.speak("Hello.", piper.voices.speaker_id("cy"), 0)
    assert (piper.voices, inputs["sid"].tolist()) == (Voices(["ann", "bob", "cy"], "ann"), [2])


def test_only_a_piper_voice_imports_piper():
    modules = "worker.tasks.speak, worker.media.speech.engine, worker.loading.load, api.dialects.media.speech"
    code = f"import sys, {modules}; print('piper' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_a_step_that_outlasts_the_hang_timeout_does_not_end_the_worker(stack):
    stack.redis()
    settings = {"redis_url": stack.redis_url, "name": "piper", "threads": 1, "hang_timeout": 0.3}
    gateway, worker = stack.gateway(), stack.baton("worker", str(fetch_voice()), **settings)
    stack.wait_until_ready(worker, "piper")
    reply = http.post(f"{gateway.url}/tts", json={"model": "piper", "input": "777777 " * 8})
    assert (reply.status_code, worker.poll()) == (200, None)
    assert reply.elapsed.total_seconds() > 0.3
