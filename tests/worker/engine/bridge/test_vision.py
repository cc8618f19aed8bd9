"""Images give transformers' own answers, in a batch and from the cache."""

import msgspec
import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoConfig, AutoModelForImageTextToText

from shared.chunks import Delta
from shared.errors import RequestError
from tests.worker.support import about, assert_same_reply, job_of, load, noise, prompt_of, run_jobs, saved
from tests.worker.vision_checkpoints import write_vision
from worker.engine.bridge.vision import VisionTower
from worker.loading.checkpoint import locate
from worker.loading.placement import Placement
from worker.text.images import as_seen, open_image
from worker.text.processor import load_processor

FIRST, SECOND = noise(70, 40, 1), noise(33, 90, 2)
ONE = [about(None, "What is this?")]
TWO = [*ONE, about("A cat.") | {"role": "assistant"}, about("And", None, "this?")]


def asking(messages, *images, **fields):
    return job_of(messages=messages, images=list(map(saved, images)), logprobs=0, **fields)


def check(delta, folder, messages, images, **options):
    processor = load_processor(folder, AutoConfig.from_pretrained(folder))
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=[images] if images else None, return_tensors="pt", **options)
    assert_same_reply(delta, AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32), inputs)


@pytest.mark.parametrize(
    ("family", "engine", "path"),
    [
        ("llava", "batching", "fused"),
        ("llava", "batching", "packed"),
        ("llava", "batching", "triton"),
        ("internvl", "batching", "fused"),
        ("internvl", "batching", "eager"),
        ("gemma3", "stock", "eager"),
        ("qwen2_vl", "stock", "eager"),
    ],
)
def test_several_images_and_turns_in_one_batch_equal_transformers(tmp_path, family, engine, path):
    forced = {"path": path} if path in ("packed", "triton", "triton-attention") else {"compile": path != "eager"}
    model = load(write_vision(tmp_path, family), max_step_tokens=11, **forced)
    assert (model.engine.info.kind, model.engine.info.name) == (engine, path)
    cases = [(ONE, [FIRST]), (TWO, [FIRST, SECOND]), (ONE, [SECOND]), ([about("No image.")], [])]
    jobs = [asking(messages, *images) for messages, images in cases]
    replies = run_jobs(model, *jobs)
    for reply, case in zip(replies, cases, strict=True):
        check(reply, tmp_path, *case)
    assert replies[0].scores != replies[2].scores, "the image must matter"
    [rest] = run_jobs(model, jobs[1], committed=[Delta(0, replies[1].ids[:5])])
    assert rest.ids == replies[1].ids[5:], "after a takeover"


def test_smolvlm_equals_transformers_and_sees_what_is_there():
    folder, image = locate("HuggingFaceTB/SmolVLM-256M-Instruct", print), Image.new("RGB", (900, 450), "white")
    ImageDraw.Draw(image).ellipse((300, 75, 600, 375), "red")
    messages = [about(None, "What colour is the circle?")]
    model = load(folder, max_image_tiles=4)
    [reply] = run_jobs(model, asking(messages, image, max_tokens=4))
    assert model.engine.info.name == "fused"
    assert "red" in reply.text.lower()
    check(reply, folder, messages, [image], size={"longest_edge": 1024})


def test_a_cached_image_is_not_embedded_again_and_another_never_hits_its_cache(tiny_llava, monkeypatch):
    model, embedded, embed = load(tiny_llava), [], VisionTower._embed
    monkeypatch.setattr(VisionTower, "_embed", lambda self, tile: (embedded.append(tile), embed(self, tile))[1])
    run_jobs(model, asking(ONE, FIRST, n=3))
    assert len(embedded) == 1
    [later] = run_jobs(model, asking(TWO, FIRST, SECOND))
    assert (later.cached_tokens, len(embedded)) == (32, 2)
    [other] = run_jobs(model, asking(ONE, SECOND))
    assert other.cached_tokens == 0


def test_tiles_are_capped_and_a_step_embeds_only_one(tmp_path):
    model, job = load(write_vision(tmp_path, "internvl"), max_image_tiles=4), asking(ONE, noise(640, 480))
    assert prompt_of(model, job).count(258) == 4 * (4 + 1)
    assert prompt_of(model, msgspec.structs.replace(job, max_tiles=1)).count(258) == 4
    steps, step = [], model.engine.step
    model.engine.step = lambda: steps.append(1) or step()
    run_jobs(model, msgspec.structs.replace(job, max_tokens=1))
    assert len(steps) == 5


def test_without_vision_a_vision_model_runs_only_its_text(tmp_path):
    model = load(write_vision(tmp_path, "gemma3"), vision=False)
    assert model.engine.info.name == "fused"
    check(run_jobs(model, asking([about("Hello")]))[0], tmp_path, [about("Hello")], [])
    with pytest.raises(RequestError, match="takes no images"):
        run_jobs(model, asking(ONE, FIRST))


def seen(file):
    return np.asarray(as_seen(open_image(file, 1, 10**8), 1)).astype(int)


def test_every_colour_mode_reads_as_a_viewer_shows_it():
    grey = FIRST.convert("L")
    hidden = Image.merge("RGBA", (*FIRST.split(), Image.new("L", FIRST.size, 0)))
    palette = Image.new("P", FIRST.size, 1)
    palette.putpalette([0, 0, 0, 200, 0, 0])
    white, teal = Image.new("RGB", FIRST.size, "white"), Image.new("RGB", FIRST.size, "teal")
    for file, expected in [
        (saved(hidden), white),
        (saved(hidden.convert("LA")), white),
        (saved(hidden, "WEBP", lossless=True, exact=True), white),
        (saved(palette, transparency=1), white),
        (saved(palette, "GIF", transparency=1), white),
        (saved(grey), grey),
        (saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), grey),
        (saved(grey.convert("1")), grey.convert("1")),
        (saved(teal.convert("CMYK"), "JPEG"), teal),
        (saved(teal, "GIF", save_all=True, append_images=[white]), teal),
        (saved(teal, "MPO", quality=100, save_all=True, append_images=[white]), teal),
    ]:
        assert np.abs(seen(file) - np.asarray(expected.convert("RGB"))).max() <= 2


def test_a_photo_from_a_phone_is_turned_upright_and_a_huge_one_scaled_down():
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = saved(FIRST.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=100, subsampling=0)
    assert np.abs(seen(sideways) - np.asarray(FIRST)).mean() < 2
    assert seen(saved(Image.new("L", (8192, 100)))).shape == (50, 4096, 3)


@pytest.mark.parametrize("path", ["eager", "triton-attention"])
def test_a_vision_model_that_is_split_equals_transformers(tiny_llava, tmp_path, monkeypatch, path):
    """The disk stands in for a second device. On a real one, only a list can pick the rows of the last layer."""
    places = {"model.vision_tower": "cpu", "model.multi_modal_projector": "cpu", "lm_head": "disk"}
    places |= {f"model.language_model.{name}": "cpu" for name in ("embed_tokens", "rotary_emb", "layers.0")}
    places |= {f"model.language_model.{name}": "disk" for name in ("layers.1", "norm")}
    arguments = {"dtype": torch.float32, "device_map": places, "offload_folder": tmp_path}
    monkeypatch.setattr(Placement, "loading_arguments", lambda *_: arguments)
    monkeypatch.setattr(Placement, "is_split", True)
    model, kinds = load(tiny_llava, path=path), set()
    language = model.engine._model._model
    language.register_forward_pre_hook(lambda *given: kinds.add(type(given[2]["logits_to_keep"])), with_kwargs=True)
    check(run_jobs(model, asking(ONE, FIRST, max_tokens=4))[0], tiny_llava, ONE, [FIRST])
    assert kinds == {list}
