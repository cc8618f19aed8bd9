"""Finding the files of models that hear, speak and draw, also by way of LocalAI's model files."""

from pathlib import Path

import pytest
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import save_file
from torch import zeros

from shared.errors import FatalError
from shared.models.files import read_model_file, scan_models_dir
from worker.loading import hub
from worker.loading.checkpoint import fingerprint, locate


def read(folder, text):
    (file := folder / "model.yaml").write_text(text)
    [spec] = read_model_file(file)
    return spec


@pytest.mark.parametrize(
    ("text", "source", "defaults"),
    [
        (
            "backend: faster-whisper\nparameters: {model: Systran/faster-whisper-small.en, language: en}",
            "openai/whisper-small.en",
            {"language": "en"},
        ),
        ("backend: cuda12-faster-whisper\nparameters: {model: turbo}", "openai/whisper-large-v3-turbo", {}),
        (
            "backend: whisper\nsource: openai/whisper-base\nparameters: {model: ggml-base.bin, translate: true}",
            "openai/whisper-base",
            {"translate": True},
        ),
        ("backend: piper\nparameters: {model: de_DE-thorsten-low.onnx}", "rhasspy/piper-voices:de_DE-thorsten-low", {}),
        ("backend: piper\nparameters: {model: own.onnx}\ntts: {voice: 3}", "FOLDER/own.onnx", {"voice": "3"}),
        ("backend: bark\ntts: {voice: v2/en_speaker_4}", "suno/bark", {"voice": "v2/en_speaker_4"}),
        (
            "backend: diffusers\nf16: true\nstep: 25\nparameters: {model: org/paint, negative_prompt: blur, seed: -1}\n"
            "diffusers: {cuda: true, pipeline_type: StableDiffusionPipeline, scheduler_type: k_dpmpp_2m, cfg_scale: 8}",
            "org/paint",
            {"steps": 25, "guidance": 8, "negative_prompt": "blur"}
            | {"scheduler": "k_dpmpp_2m", "pipeline": "StableDiffusionPipeline"},
        ),
    ],
)
def test_localais_files_for_speech_and_images_name_a_source_and_its_defaults(tmp_path, text, source, defaults):
    spec = read(tmp_path, text)
    assert spec.source == source.replace("FOLDER", str(tmp_path))
    assert spec.defaults.model_dump(exclude_defaults=True) == defaults


@pytest.mark.parametrize(
    ("backend", "model", "advice"),
    [
        ("whisper", "ggml-small.en-q5_1.bin", "whisper.cpp's format.* openai/whisper-small.en"),
        ("faster-whisper", "someone/own-ct2", "the checkpoint that it was made from"),
        ("parakeet-cpp", "parakeet.gguf", "openai/whisper-base"),
        ("stablediffusion-ggml", "flux.gguf", "a diffusers pipeline"),
        ("diffusers", "dreams.safetensors", "a diffusers pipeline"),
        ("transformers-musicgen", "org/music", "a Piper voice"),
        ("bark-cpp", "ggml_weights.bin", "suno/bark-small"),
    ],
)
def test_weights_that_cannot_be_read_are_never_a_text_model_and_the_file_is_told_what_to_use(
    tmp_path, backend, model, advice
):
    with pytest.raises(FatalError, match=f"line 2, parameters.model: {model} .*{advice}"):
        read(tmp_path, f"backend: {backend}\nparameters: {{model: {model}}}")
    (tmp_path / "other.yaml").write_text("source: org/model")
    models, problems = scan_models_dir(tmp_path)
    assert ([one.name for one in models], list(problems)) == (["other"], [tmp_path / "model.yaml"])


def test_whisper_cpps_file_and_a_voice_without_its_config_are_named_for_what_they_are(tmp_path):
    (tmp_path / "base.bin").write_bytes(b"lmgg" + (51865).to_bytes(4, "little"))
    (tmp_path / "voice.onnx").touch()
    for name, words in (("base.bin", "such as openai/whisper-base"), ("voice.onnx", "no voice.onnx.json beside it")):
        with pytest.raises(FatalError, match=words):
            locate(str(tmp_path / name), print)


def test_a_voice_is_found_on_the_hub_by_its_name():
    voice = locate("rhasspy/piper-voices:en_US-ljspeech-medium", print)
    assert voice.parts[-5:] == ("en", "en_US", "ljspeech", "medium", "en_US-ljspeech-medium.onnx")


def test_one_copy_of_each_part_of_a_pipeline_is_fetched_and_each_counts_in_its_fingerprint(tmp_path, monkeypatch):
    wanted = ["model_index.json", "tokenizer/merges.txt", "unet/config.json", "unet/weights.safetensors"]
    wanted += ["vae/weights.fp16.safetensors"]
    names = [*wanted, "whole.safetensors", "unet/weights.fp16.safetensors", "unet/weights.non_ema.safetensors"]
    names += ["unet/weights.bin", "pipeline.py"]

    def download(_, allow_patterns, ignore_patterns, **__):
        for name in filter_repo_objects(names, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns):
            (file := tmp_path / name).parent.mkdir(exist_ok=True)
            save_file({"w": zeros(1)}, file) if file.suffix == ".safetensors" else file.write_text("{}")
        return tmp_path

    monkeypatch.setattr(hub, "snapshot_download", download)
    monkeypatch.setattr(hub, "list_repo_files", lambda *_, **__: names)
    assert locate("org/paint", print) == tmp_path
    assert sorted(str(file.relative_to(tmp_path)) for file in filter(Path.is_file, tmp_path.rglob("*"))) == wanted
    before = fingerprint([tmp_path], None, with_weights=True)
    save_file({"w": zeros(2)}, tmp_path / wanted[-1])
    assert fingerprint([tmp_path], None, with_weights=True) != before
