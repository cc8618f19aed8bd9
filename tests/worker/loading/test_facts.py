"""The facts on a model's card."""

import shutil

import torch
from safetensors.torch import load_file

from shared.models.facts import Facts
from tests.worker.gguf.files import write_model
from tests.worker.support import load
from worker.loading.facts import facts_of


def test_a_gguf_files_facts_are_those_of_the_model_in_it(tmp_path):
    path, twin = write_model(tmp_path / "model.gguf", "qwen2", kinds=("Q8_0",))
    facts = Facts.of(load(path).card)
    assert (facts.family, facts.format, facts.quantization, facts.embedding_length) == ("qwen2", "gguf", "Q8_0", 64)
    assert (facts.parameters, facts.weight_bytes) == (twin.num_parameters(), path.stat().st_size)


def test_what_a_pickles_header_does_not_tell_is_left_unknown(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_file(tiny / "model.safetensors"), folder / "pytorch_model.bin")
    facts = Facts.of(load(folder, quantize="int8").card)
    assert (facts.family, facts.format, facts.quantization, facts.parameters) == ("llama", "pytorch", "INT8", 0)


def test_weights_that_are_only_pointers_do_not_keep_a_remote_model_from_being_described(tiny, tmp_path):
    folder, model = shutil.copytree(tiny, tmp_path / "cloned"), load(tiny)
    (folder / "model.safetensors").write_text("version 1\noid sha256:0\nsize 1\n")
    facts = facts_of(folder, None, model.engine.info, model.text)
    assert (facts.family, facts.parameters, facts.weight_bytes) == ("llama", 0, 0)


def test_a_card_with_no_facts_or_with_damaged_ones_has_none():
    assert Facts.of({}) is Facts.of({"facts": '{"parameters": "many"}'}) is None
