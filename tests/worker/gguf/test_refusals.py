"""Which GGUF files go to llama.cpp, and what is said of those that nothing can run."""

import random
import struct
import time
import tracemalloc
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
from transformers import AutoConfig

from shared.errors import FatalError
from shared.settings import PullSettings, WorkerSettings
from tests.worker.gguf.families import write_family
from tests.worker.gguf.files import write_model
from tests.worker.support import load
from worker.backends import llama_cpp
from worker.engine.protocol import EngineInfo, UnsupportedError
from worker.gguf.checkpoint import GgufModel
from worker.gguf.header import read_header
from worker.loading import load as loading
from worker.text.checkpoint import load_profile

ROUNDS = 250
ONES = (np.ones(64, np.float32), "F32")
NOT_OURS = {
    "architecture is 'olmo2'": {"architecture": "olmo2"},
    "IQ4_NL weights": {"tensors": {"blk.1.attn_q.weight": (np.zeros((64, 36), np.uint8), "IQ4_NL")}},
    "pre-tokeniser is 'new'": {"metadata": {"tokenizer.ggml.pre": "new"}},
    "tokeniser is of the kind 'rwkv'": {"metadata": {"tokenizer.ggml.model": "rwkv"}},
    "puts a space before": {"metadata": {"tokenizer.ggml.metaspace.prepend_scheme": "first"}},
    "a space before a text's first": {"metadata": {"tokenizer.ggml.metaspace.prepend_scheme": "always"}},
    "mixture of experts": {"settings": {"expert_count": 8}},
    "setting that Baton does not know, 'llama.attention.clamp_kqv'": {"settings": {"attention.clamp_kqv": 8.0}},
    "setting that Baton does not know, 'prism.hadamard.version'": {"metadata": {"prism.hadamard.version": 1}},
    "tensor that Baton does not know, 'blk.0.ffn_down.bias'": {"tensors": {"blk.0.ffn_down.bias": ONES}},
    "differs from layer to layer": {"settings": {"attention.head_count_kv": [2, 1]}},
}


@pytest.fixture
def file(tmp_path):
    return write_model(tmp_path / "m.gguf", kinds=["Q8_0"]).path


@pytest.fixture
def handed_over(monkeypatch, tiny):
    """The files that llama.cpp's back end was asked to load. It starts no server."""
    files = []

    def stand_in(source):
        files.append(source.path)
        info = EngineInfo("external", "llama.cpp", "cpu", "GGUF", 512, 512)
        return SimpleNamespace(info=info), load_profile(tiny, WorkerSettings())

    monkeypatch.setattr(llama_cpp, "load", stand_in)
    return files


@pytest.mark.parametrize("reason", NOT_OURS)
def test_a_file_that_we_cannot_run_goes_to_llama_cpp_with_the_reason(tmp_path, handed_over, caplog, reason):
    path = write_model(tmp_path / "m.gguf", **NOT_OURS[reason]).path
    assert reason in load(path).engine.info.fallback
    assert (handed_over, reason in caplog.text) == ([path], True)


def test_a_publishers_own_notes_do_not_send_a_file_to_llama_cpp(tmp_path):
    notes = {"quantize.imatrix.entries_count": 14, "someone.quantized_by": "someone"}
    assert GgufModel(read_header([write_model(tmp_path / "m.gguf", metadata=notes).path])).format == "F32"


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"compile": False}, "no compiled kernels"),
        ({"num_gpus": 2}, "several devices"),
        ({"cpu_offloading": True}, "several devices"),
        ({"device": "cuda:99"}, "--device is cuda:99"),
        ({"kv_cache_tokens": 64}, "less than one context"),
        ({"engine": "llama.cpp"}, ""),
        ({"llama_arguments": "--mlock"}, ""),
    ],
)
def test_settings_that_only_llama_cpp_can_follow_go_to_it(file, handed_over, settings, reason):
    fallback = load(file, **settings).engine.info.fallback
    assert handed_over == [file]
    assert reason in fallback if reason else not fallback


@pytest.mark.parametrize("is_on_path", [True, False])
def test_a_gpu_that_only_llama_server_can_use_is_not_left_idle(file, handed_over, tmp_path, monkeypatch, is_on_path):
    (program := tmp_path / "llama-server").write_text("#!/bin/sh\necho '  Vulkan0: A card (8192 MiB, 8000 MiB free)'")
    program.chmod(0o755)
    if is_on_path:
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    else:
        monkeypatch.setattr("worker.loading.placement.NVIDIA_DRIVER", program)
        monkeypatch.setattr("worker.backends.gguf.find_program", lambda _: program)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert "can use a GPU" in load(file, device="auto").engine.info.fallback
    assert load(file, device="cpu").engine.info.kind == "batching"


def test_a_projector_sends_a_file_to_llama_cpp_unless_vision_is_off(file, handed_over):
    file.with_name("mmproj-F16.gguf").write_bytes(b"GGUF")
    assert "mmproj-F16.gguf" in load(file).engine.info.fallback
    assert load(file, vision=False).engine.info.kind == "batching"


@pytest.mark.parametrize("setting", [{"engine": "batching"}, {"engine": "stock"}, {"path": "fused"}, {"task": "embed"}])
def test_asking_for_our_engines_rules_out_llama_cpp(tmp_path, setting):
    [(name, value)] = setting.items()
    with pytest.raises(FatalError, match=f"^--{name} {value} needs Baton's own engines.*its architecture is 'olmo2'.$"):
        load(write_model(tmp_path / "m.gguf", "olmo2").path, **setting)


def test_pull_always_fetches_llama_cpp_but_fails_only_for_a_file_that_needs_it(file, tmp_path, monkeypatch, caplog):
    def unreachable():
        raise FatalError("Fetching llama.cpp failed.")

    monkeypatch.setattr(llama_cpp, "find_llama_server", unreachable)
    assert loading.pull(str(file), PullSettings(), print) == file
    assert "Fetching llama.cpp failed." in caplog.text
    with pytest.raises(FatalError, match=r"Fetching llama.cpp failed"):
        loading.pull(str(write_model(tmp_path / "other.gguf", "olmo2").path), PullSettings(), print)


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ({"settings": {"block_count": 3}}, "mislabelled: it lacks blk.2.attn_norm.weight"),
        ({"settings": {"block_count": 2**31 - 1}}, "mislabelled: it claims 2147483647 layers"),
        ({"settings": {"embedding_length": 128}}, r"token_embd.weight has the shape \(320, 64\)"),
        ({"settings": {"attention.head_count": 0}}, "head_count is 0"),
        ({"settings": {"context_length": "long"}}, "context_length has a value of the wrong kind"),
        ({"settings": {"context_length": None}}, "it lacks llama.context_length"),
        ({"metadata": {"tokenizer.ggml.tokens": ["a", "b"]}}, "it has 2 tokens, and embeddings for 320"),
        ({"metadata": {"tokenizer.ggml.token_type": [1]}}, "320 tokens, but 1 entries"),
        ({"tensors": {"output_norm.weight": (ONES[0] * np.nan, "F32")}}, "output_norm.weight is not finite"),
        ({"metadata": {"general.type": "adapter"}}, "is an adapter"),
        ({"settings": {"pooling_type": 9}}, "cannot embed or rerank.*unknown type"),
    ],
)
def test_a_mislabelled_file_gets_one_sentence(tmp_path, written, words):
    with pytest.raises(FatalError, match=words):
        load(write_model(tmp_path / "m.gguf", **written).path)


@pytest.mark.parametrize("kind", ["Q8_0", "F16"])
def test_one_value_that_is_not_finite_gets_one_sentence_wherever_it_lies(tmp_path, kind):
    path = write_model(tmp_path / "m.gguf", kinds=[kind]).path
    stored = read_header([path]).tensors["blk.1.ffn_up.weight"]
    with path.open("r+b") as file:
        file.seek(stored.offset + 100 * stored.row_bytes)
        file.write(np.float16("nan").tobytes())
    with pytest.raises(FatalError, match=r"damaged \(its blk.1.ffn_up.weight is not finite\)"):
        load(path)


def test_a_file_is_not_quantised_again(file):
    with pytest.raises(FatalError, match="--quantize does not apply to a GGUF file"):
        load(file, quantize="int4")


def test_a_files_type_is_named_by_its_label_only_if_its_weights_agree(tmp_path):
    for kinds, name in ((["Q6_K", "Q4_K"], "Q4_K_M"), (["Q6_K"], "Q6_K"), (["Q5_0"], "Q4_K_M")):
        path = write_model(tmp_path / "m.gguf", kinds=kinds, metadata={"general.file_type": 15}).path
        assert GgufModel(read_header([path])).format == name


def test_parts_that_are_renamed_or_out_of_order_get_one_sentence(tmp_path):
    first = write_model(tmp_path / "m.gguf", split_max_tensors=8).path
    _, second, third = sorted(tmp_path.glob("*.gguf"))
    third.write_bytes(second.read_bytes())
    with pytest.raises(FatalError, match=r"00003-of-00003.gguf is not part 3"):
        load(first)
    with pytest.raises(FatalError, match="is one of 3 parts, but its name says 1"):
        load(first.rename(tmp_path / "whole.gguf"))


def test_a_file_that_is_cut_anywhere_gets_one_sentence(file):
    content, generator = file.read_bytes(), random.Random(0)
    header = min(stored.offset for stored in read_header([file]).tensors.values())
    for length in [*range(4, 80), *generator.sample(range(80, header), 150), header, len(content) - 1]:
        file.write_bytes(content[:length])
        with pytest.raises(FatalError, match=r"is cut short or damaged \(.*\); fetch it again.$"):
            read_header([file])


@pytest.mark.parametrize(
    "rest",
    [
        struct.pack("<QQ", 2**60, 0),
        struct.pack("<QQ", 0, 2**60),
        struct.pack("<QQQ", 0, 1, 2**30),
        struct.pack("<QQQIIQ", 0, 1, 0, 9, 8, 2**26),
        struct.pack("<QQQIIQ", 0, 1, 0, 9, 0, 2**30),
        struct.pack("<QQQI", 0, 1, 0, 9) + struct.pack("<IQ", 9, 1) * 5000,
        struct.pack("<QQQI", 1, 0, 0, 2**27),
    ],
    ids=["tensors", "keys", "a key", "strings", "numbers", "nested lists", "dimensions"],
)
def test_a_header_that_claims_too_much_takes_little_time_and_memory(tmp_path, rest):
    with (path := tmp_path / "huge.gguf").open("wb") as content:
        content.write(b"GGUF\x03\0\0\0" + rest)
        content.truncate(2**31)  # Its zeros read as empty strings and entries, and take no room on disk.
    started = time.process_time()
    tracemalloc.start()
    try:
        with pytest.raises(FatalError, match="cut short or damaged"):
            read_header([path])
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
    assert time.process_time() - started < 2


@pytest.mark.parametrize(
    "written",
    [
        {"kinds": ["Q4_0", "F16"], "settings": {"rope.scaling.type": "yarn", "rope.scaling.factor": 2.0}},
        {"architecture": "gemma2", "tokenizer": "llama", "config": {"head_dim": 16}},
        {"architecture": "bert", "tokenizer": "bert", "auto_class": "AutoModel", "settings": {"pooling_type": 1}},
        *({"name": name} for name in ("qwen35", "lfm2", "gemma4 large")),
    ],
    ids=["llama", "gemma2", "bert", "qwen35", "lfm2", "gemma4"],
)
def test_a_corrupted_header_is_refused_or_read_and_never_crashes(tmp_path, written):
    write = write_family if "name" in written else write_model
    path, generator = write(tmp_path / "m.gguf", **written).path, random.Random(0)
    content, header = path.read_bytes(), read_header([path])
    names = [name.encode() for name in (*header.metadata, *header.tensors) if not name.startswith("GGUF.")]
    survivors = 0
    for _ in range(ROUNDS):
        changed, name = bytearray(content), generator.choice(names)
        # Types, sizes and values follow each name.
        place = content.index(name) + len(name) + int(generator.expovariate(1 / 12)) - 2
        changed[place] = generator.choice([0, 1, 2, 8, 9, 127, 255, generator.randrange(256)])
        path.write_bytes(changed)
        with suppress(FatalError, UnsupportedError):
            checkpoint = GgufModel(read_header([path])).checkpoint(tmp_path, tmp_path)
            AutoConfig.from_pretrained(checkpoint.folder)
            checkpoint.tensors()
            survivors += 1
    assert 0 < survivors < ROUNDS
