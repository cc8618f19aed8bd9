"""Each kind of model, loaded on a GPU as a worker loads it. tests/worker/engine/cuda has the kernels' own tests."""

import numpy as np
import pytest
import torch
import transformers

from bench.harness.checkpoints import byte_tokenizer, tiny_config, write_tiny
from bench.harness.pipelines import write_tiny_flux, write_tiny_pipeline
from shared.jobs import EmbedJob
from tests.media import test_images_engine as images
from tests.worker.engine.bridge.test_vision import asking
from tests.worker.engine.bridge.test_vision_families import CASES, check
from tests.worker.engine.cuda.support import needs_a_gpu
from tests.worker.engine.quantized.support import score_errors
from tests.worker.engine.support import generate, random_prompts, reference_model, reference_tokens
from tests.worker.gguf.families import write_family
from tests.worker.gguf.test_families import K_QUANTS, QUANTIZED
from tests.worker.support import job_of, load, run_jobs
from tests.worker.vision_checkpoints import write_vision

pytestmark = [needs_a_gpu, pytest.mark.gpu]


def on_the_gpu(source, path, **settings):
    model = load(source, device="auto", **settings)
    info = model.engine.info
    assert (info.device, info.name) == ("cuda:0", path)
    assert info.kind == "stock" or not info.fallback  # A model on the stock engine says why it is there.
    return model


@pytest.mark.parametrize(
    ("family", "path"),
    [*((family, "triton") for family in ("llava", "qwen3_vl", "qwen3_5", "gemma4_small")), ("qwen2_vl", "eager")],
)
def test_replies_about_images_equal_transformers(tmp_path, family, path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model = on_the_gpu(write_vision(tmp_path, family), path, max_step_tokens=48)
    replies = run_jobs(model, *(asking(messages, *pictures) for messages, pictures in CASES))
    for reply, case in zip(replies, CASES, strict=True):
        check(reply, tmp_path, *case)


@pytest.mark.parametrize(("name", "kinds"), [("mixtral", K_QUANTS), ("gpt-oss", QUANTIZED), ("qwen35", QUANTIZED)])
def test_a_gguf_file_scores_as_its_dequantised_twin_does(tmp_path, name, kinds):
    file, twin = write_family(tmp_path / "m.gguf", name, kinds=kinds)
    assert score_errors(on_the_gpu(file, "triton", max_step_tokens=16).engine, twin).max() < 2e-3


@pytest.mark.parametrize("family", ["mamba", "bloom"])
def test_the_stock_engine_equals_transformers(tmp_path, family):
    folder, prompts = write_tiny(tmp_path, family), random_prompts(30, 2, 9)
    expected = [reference_tokens(reference_model(folder), prompt, 12) for prompt in prompts]
    assert generate(on_the_gpu(folder, "eager").engine, prompts, 12) == expected


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_embeddings_point_where_a_cpus_do(tmp_path, quantize):
    transformers.AutoModel.from_config(tiny_config("bert", pad_token_id=0)).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    jobs = [job_of(prompts=[text]).recast(EmbedJob) for text in ("cat", "The baton changed hands.", "word " * 80)]
    ours, expected = (
        np.array([np.frombuffer(reply.vector, "<f4") for reply in run_jobs(model, *jobs)])
        for model in (on_the_gpu(tmp_path, "eager", dtype="auto", quantize=quantize), load(tmp_path, compile=False))
    )
    assert (ours * expected).sum(axis=1).min() > 0.995


@pytest.mark.parametrize("write", [write_tiny_pipeline, write_tiny_flux])
def test_a_seed_gives_nearly_the_picture_that_it_gives_on_a_cpu(tmp_path, write):
    def drawn(**settings):
        engine = images.load(folder, **settings)
        images.add(engine, is_seeded=True, steps=2)
        return engine.info.device, np.asarray(images.finish(engine), np.float32)

    folder = write(tmp_path)
    (device, ours), (_, expected) = drawn(device="auto", dtype="auto"), drawn(dtype="bfloat16")
    assert device == "cuda:0"
    assert np.abs(ours - expected).mean() < expected.std() / 5
