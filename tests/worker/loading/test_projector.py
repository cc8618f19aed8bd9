"""Which mmproj file goes with a GGUF model."""

import pytest

from shared.errors import FatalError
from shared.settings import WorkerSettings
from worker.loading.projector import projector_for, projector_of


def lay_out(folder, names):
    """Gives the first file."""
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    return folder / names[0]


@pytest.mark.parametrize(
    "names",
    [
        ["gemma-3-4b-it-UD-Q4_K_XL.gguf", "mmproj-F16.gguf", "mmproj-BF16.gguf", "gemma-3-4b-it-IQ4_XS.gguf"],
        ["ggml-model-q4_k.gguf", "mmproj-model-f16.gguf", "ggml-model-f16.gguf"],
        ["SmolVLM-256M-Q8_0.gguf", "mmproj-SmolVLM-256M-Q8_0.gguf", "mmproj-SmolVLM-500M-f16.gguf", "phi-4.gguf"],
        ["llava-7b-v2.Q4_0.gguf", "llava-7b-v2.mmproj-f32.gguf", "llava-7b.mmproj-f16.gguf", "llava-7b.Q4_0.gguf"],
        ["Q8_0/big-Q8_0-00001-of-00002.gguf", "mmproj-F16.gguf", "Q8_0/big-Q8_0-00002-of-00002.gguf"],
    ],
)
def test_a_model_finds_its_own_projector(tmp_path, names):
    assert projector_of(lay_out(tmp_path, names)) == tmp_path / names[1]


@pytest.mark.parametrize(
    "names",
    [
        ["phi-4-Q4_0.gguf", "gemma-3-4b-it-Q4_0.gguf", "mmproj-F16.gguf"],
        ["Qwen2.5-7B-Q4_0.gguf", "Qwen2.5-VL-7B-Q4_0.gguf", "mmproj-Qwen2.5-VL-7B-f16.gguf"],
        ["phi/phi-4-Q4_0.gguf", "mmproj-F16.gguf"],
    ],
)
def test_a_model_does_not_take_the_projector_of_another(tmp_path, names):
    assert projector_of(lay_out(tmp_path, names)) is None


def test_the_operator_can_name_a_projector_or_refuse_it(tmp_path):
    def chosen(**settings):
        return projector_for(file, WorkerSettings(**settings))

    file = lay_out(tmp_path, ["m.gguf", "mmproj-m.gguf", "other eyes.gguf"])
    assert chosen() == tmp_path / "mmproj-m.gguf"
    assert chosen(llama_arguments=f"--mlock -mm '{tmp_path}/other eyes.gguf'") == tmp_path / "other eyes.gguf"
    assert chosen(vision=False) is chosen(llama_arguments="--no-mmproj") is None
    with pytest.raises(FatalError, match=r"There is no file nothing.gguf, which --mmproj names"):
        chosen(llama_arguments="--mmproj nothing.gguf")
    with pytest.raises(FatalError, match="cannot be split into words: no closing quotation"):
        chosen(llama_arguments="--mmproj 'm.gguf")
