"""Qwen's and Gemma's images, whose tokens have positions or masks of their own, give transformers' own answers."""

import dataclasses
import weakref
from functools import cache

import msgspec
import pytest
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from shared.chunks import Delta
from shared.errors import RequestError
from tests.worker.engine.bridge.test_lora import adapted
from tests.worker.engine.bridge.test_vision import ONE, TWO, asking
from tests.worker.engine.cuda.support import replayed_graphs
from tests.worker.support import about, assert_same_reply, load, noise, prompt_of, run_jobs
from tests.worker.vision_checkpoints import write_vision
from worker.engine.batching.scheduler import Scheduler
from worker.engine.batching.speculation import PromptLookup
from worker.engine.bridge.embedding_cache import EmbeddingCache
from worker.engine.bridge.vision import VisionTower
from worker.engine.cpu.fused import FusedModel
from worker.engine.protocol import Request
from worker.text.processor import load_processor

QWENS = ["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"]
GEMMAS = ["gemma3", "gemma4_small", "gemma4_large", "gemma4_unified"]
WIDE, TALL = noise(112, 64, 3), noise(48, 96, 4)
TEXT = [about("No image.")]
CASES = [(ONE, [WIDE]), (TWO, [WIDE, TALL]), (ONE, [TALL]), (TEXT, [])]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda family: write_vision(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def embedded(monkeypatch):
    tiles, embed = [], VisionTower._embed
    monkeypatch.setattr(VisionTower, "_embed", lambda self, tile: (tiles.append(tile), embed(self, tile))[1])
    return tiles


@cache
def reference_of(folder):
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    if model.config.model_type == "gemma4_unified":
        # Its forward pass also lets the full layers look ahead. Gemma 4 does not, and nor do this class's own masks.
        model.model.register_forward_pre_hook(lambda _, args, given: with_own_masks(model, given), with_kwargs=True)
    return model, load_processor(folder, AutoConfig.from_pretrained(folder))


def with_own_masks(model, given):
    if (types := given.get("mm_token_type_ids")) is not None:
        cache = given.get("cache", given.get("past_key_values"))
        masks = model.create_masks_for_generate(model.config, types[..., None].float(), None, cache, None, types)
        given["attention_mask"] = masks


def inputs_of(folder, messages, images):
    processor = reference_of(folder)[1]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    return processor(text=text, images=[images] if images else None, return_tensors="pt")


def check(reply, folder, messages, images):
    assert_same_reply(reply, reference_of(folder)[0], inputs_of(folder, messages, images))


def assert_same(reply, expected, skipped=0):
    assert reply.ids == expected.ids[skipped:]
    logprobs = [[score.token.logprob for score in one.scores] for one in (reply, expected)]
    assert logprobs[0] == pytest.approx(logprobs[1][skipped:], abs=2e-3)


def batching(folder, path="fused", **settings):
    model = load(folder, **settings | ({} if path == "fused" else {"path": path}))
    assert (model.engine.info.kind, model.engine.info.name, model.engine.info.fallback) == ("batching", path, "")
    return model


@pytest.mark.parametrize("family", QWENS + GEMMAS)
def test_images_equal_transformers_however_they_are_scheduled(folder_of, family, embedded, monkeypatch):
    folder, jobs = folder_of(family), [asking(messages, *images) for messages, images in CASES]
    model = batching(folder, max_step_tokens=256)
    alone = [run_jobs(model, job)[0] for job in jobs]
    for reply, case in zip(alone, CASES, strict=True):
        check(reply, folder, *case)
    assert alone[0].scores != alone[2].scores, "the image must matter"
    assert alone[1].cached_tokens > prompt_of(model, jobs[0]).index(258) + 16, "the next turn hits"
    assert alone[2].cached_tokens == 0, "another image does not"

    [again] = run_jobs(model, jobs[1])
    assert again.cached_tokens > len(prompt_of(model, jobs[1])) - 32
    assert_same(again, alone[1])
    other = [about(None, "Another question.")]
    check(run_jobs(model, asking(other, WIDE))[0], folder, other, [WIDE])
    assert len(embedded) == 2, "each image is embedded once"

    # Steps that end inside an image, with text beside it, and a cache that the two longest outgrow together.
    lengths = sorted(len(prompt_of(model, job)) for job in jobs)
    room = sum(-(-length // 16) * 16 for length in lengths[-2:])
    model = batching(folder, max_step_tokens=11, kv_cache_tokens=room, max_model_len=room)
    for reply, expected in zip(run_jobs(model, *jobs), alone, strict=True):
        assert_same(reply, expected)

    preempted, preempt = [], Scheduler._preempt
    monkeypatch.setattr(Scheduler, "_preempt", lambda self, seq: (preempted.append(seq), preempt(self, seq)))
    cases = [(TWO, [TALL, WIDE]), (ONE, [WIDE])]
    replies = run_jobs(model, *(asking(messages, *images, max_tokens=36) for messages, images in cases))
    assert any(one.tiles and len(one.tokens) > len(one.request.prompt) for one in preempted)
    for reply, case in zip(replies, cases, strict=True):
        check(reply, folder, *case)


@pytest.mark.parametrize("family", QWENS + GEMMAS)
def test_a_reply_about_images_is_the_same_after_a_takeover_and_after_rejected_drafts(folder_of, family, monkeypatch):
    folder, job, guesses = folder_of(family), asking(TWO, WIDE, TALL), []
    reference, inputs = reference_of(folder)[0], inputs_of(folder, TWO, [WIDE, TALL])
    reference.generation_config.eos_token_id = None
    whole = reference.generate(**inputs, max_new_tokens=16, do_sample=False)[0].tolist()
    model, start = batching(folder), inputs["input_ids"].shape[1]
    [rest] = run_jobs(model, job, committed=[Delta(0, whole[start : start + 5])])

    def one_right_and_one_wrong(_, tokens, limit):
        return [whole[len(tokens)], whole[len(tokens) + 1] ^ 1][:limit]

    monkeypatch.setattr(PromptLookup, "propose", one_right_and_one_wrong)
    monkeypatch.setattr(PromptLookup, "learn", lambda _, *counts: guesses.append(counts))
    [drafted] = run_jobs(model, job)
    assert (2, 1) in guesses
    assert_same_reply(drafted, reference, inputs)
    assert_same(rest, drafted, skipped=5)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5", "gemma4_large"])
def test_images_equal_transformers_on_triton_and_decode_on_its_graphs(folder_of, family, monkeypatch):
    replayed = replayed_graphs(monkeypatch)
    folder, cases = folder_of(family), [(ONE, [TALL]), (TEXT, [])]
    model = batching(folder, "triton", max_step_tokens=32)
    replies = run_jobs(model, *(asking(one, *images, max_tokens=3) for one, images in cases))
    for reply, case in zip(replies, cases, strict=True):
        check(reply, folder, *case)
    assert None not in replayed[-2:]


@pytest.mark.parametrize(("family", "field"), [("qwen3_vl", "coordinates"), ("gemma3", "horizons")])
def test_a_path_that_ignores_an_images_positions_or_mask_is_not_used(folder_of, family, field, monkeypatch):
    forward = FusedModel.forward
    monkeypatch.setattr(
        FusedModel, "forward", lambda self, one: forward(self, dataclasses.replace(one, **{field: None}))
    )
    info = load(folder_of(family)).engine.info
    assert info.kind == "stock"
    assert "logits differ" in info.fallback


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4_small"])
def test_without_the_kernels_images_take_the_stock_engine_and_text_alone_still_batches(folder_of, family):
    folder = folder_of(family)
    model = load(folder, compile=False)
    assert model.engine.info.kind == "stock"
    assert "only on the fused and triton paths" in model.engine.info.fallback
    check(run_jobs(model, asking(ONE, WIDE))[0], folder, ONE, [WIDE])
    model = load(folder, compile=False, vision=False)
    assert model.engine.info.kind == "batching"
    check(run_jobs(model, asking(TEXT))[0], folder, TEXT, [])


def test_the_same_patches_in_another_grid_are_another_image(folder_of):
    folder, wide, tall = folder_of("qwen3_vl"), Image.new("RGB", (128, 48), "teal"), Image.new("RGB", (48, 128), "teal")
    first, second = (inputs_of(folder, ONE, [image]) for image in (wide, tall))
    assert all(first[name].equal(second[name]) for name in ("input_ids", "pixel_values"))
    model = batching(folder)
    run_jobs(model, asking(ONE, wide))
    [reply] = run_jobs(model, asking(ONE, tall))
    assert reply.cached_tokens == 0
    check(reply, folder, ONE, [tall])


def test_an_image_of_native_resolution_is_scaled_down_to_the_cap_on_tiles(folder_of):
    model = batching(folder_of("qwen3_vl"), max_model_len=2048, max_image_tiles=6)

    def pixels(image, **changes):
        return prompt_of(model, msgspec.structs.replace(asking(ONE, image), **changes)).count(258) * 16**2

    huge = Image.new("RGB", (3000, 2000))
    assert pixels(WIDE) == 112 * 64
    assert 0.9 * 6 * 256**2 < pixels(huge) <= 6 * 256**2
    assert 0.9 * 512**2 < pixels(huge, max_tiles=1) <= 512**2
    with pytest.raises(RequestError, match="aspect ratio"):  # Scaling it down rounds its short side, past 200 to 1.
        pixels(Image.new("RGB", (8000, 40)))


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "gemma4_small"])
def test_image_tokens_in_a_text_are_plain_tokens_and_in_a_message_are_text(folder_of, family):
    folder, model = folder_of(family), batching(folder_of(family))
    prompt = prompt_of(model, asking(ONE, WIDE))
    [plain] = run_jobs(model, msgspec.structs.replace(asking([]), prompts=[prompt]))
    assert len(plain.ids) == 12
    [reply] = run_jobs(model, asking(ONE, WIDE))
    assert reply.cached_tokens == 0
    check(reply, folder, ONE, [WIDE])
    quoting, silent = (asking([about(None, text)], WIDE) for text in (model.text.vocabulary.decode([258]), "Hi"))
    assert prompt_of(model, quoting).count(258) == prompt_of(model, silent).count(258) > 0


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4_small"])
def test_an_adapter_of_tower_and_decoder_equals_peft_and_shares_no_embeddings(folder_of, family, tmp_path):
    folder = folder_of(family)
    reference = adapted(folder, tmp_path, AutoModelForImageTextToText, r=2, lora_alpha=1, target_modules="all-linear")
    model = batching(folder, lora=f"a={tmp_path}")
    plain, tuned = run_jobs(model, asking(ONE, WIDE), asking(ONE, WIDE, adapter="a"))
    check(plain, folder, ONE, [WIDE])
    assert_same_reply(tuned, reference, inputs_of(folder, ONE, [WIDE]))


def test_an_adapter_that_was_made_on_the_decoder_alone_equals_peft(folder_of, tmp_path):
    reference = adapted(folder_of("qwen3_5"), tmp_path, target_modules=["q_proj", "in_proj_z"])
    model, job = batching(folder_of("qwen3_5"), lora=f"a={tmp_path}"), asking(TEXT, adapter="a")
    assert_same_reply(*run_jobs(model, job), reference, {"input_ids": torch.tensor([prompt_of(model, job)])})


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5", "gemma4_small"])
def test_a_quantised_model_still_sees_its_image(folder_of, family):
    folder = folder_of(family)
    [reply] = run_jobs(batching(folder, quantize="int8"), asking(ONE, WIDE))

    def error_given(image):
        inputs, ids = inputs_of(folder, ONE, [image]), torch.tensor([reply.ids])
        for name, more in (("input_ids", ids), ("attention_mask", 0 * ids + 1), ("mm_token_type_ids", 0 * ids)):
            inputs[name] = torch.cat([inputs[name], more], dim=1)
        logprobs = reference_of(folder)[0](**inputs).logits[0, -13:-1].log_softmax(-1).gather(1, ids.T).flatten()
        return (logprobs - torch.tensor([score.token.logprob for score in reply.scores])).abs().mean()

    assert error_given(WIDE) < error_given(Image.new("RGB", WIDE.size, "red")) / 4


def test_gemma_4s_audio_tower_is_not_kept(folder_of):
    folder = folder_of("gemma4_small")
    assert any("audio" in name for name, _ in reference_of(folder)[0].named_parameters())
    kept = [name for name, _ in batching(folder).engine._vision._model.named_parameters()]
    assert {name.split(".")[1] for name in kept} == {"vision_tower", "embed_vision"}


def test_unified_gemma_gets_each_square_of_pixels_as_one_patch(folder_of):
    image = noise(120, 84)  # It has the most tokens that an image may have, so it is not resized.
    inputs = inputs_of(folder_of("gemma4_unified"), ONE, [image])
    assert inputs["image_position_ids"][0, 23].tolist() == [3, 2]
    assert (inputs["pixel_values"][0, 23] * 255).round().tolist() == list(image.crop((36, 24, 48, 36)).tobytes())


def test_the_cache_of_embeddings_keeps_the_end_of_a_tile_longer_than_the_rest_and_is_bounded():
    tiles, recent = torch.randn(9, 64, 1, 1), EmbeddingCache(2 * 4 * 128)
    for key, tile in enumerate(tiles):
        recent.put(key, tile)
    assert [key for key in range(9) if recent.last_rows(key, 17) is not None] == [7, 8]
    assert [key for key in range(9) if recent.last_rows(key, 15) is not None] == list(range(1, 9))
    assert recent.last_rows(1, 15).equal(tiles[1, -15:])
    assert recent.last_rows(7, 40).equal(tiles[7, -40:])


def beside_a_stream(folder, monkeypatch):
    """An engine with a stream under way, whose tower pauses after every module; and a request with two images."""
    monkeypatch.setattr("worker.engine.batching.pacing._MOST_SLOWDOWN", 1)
    model = batching(folder, speculate=False)
    inputs = inputs_of(folder, TWO, [WIDE, TALL])
    requests, add = [], model.engine.add
    with monkeypatch.context() as patch:
        patch.setattr(model.engine, "add", lambda request: (requests.append(request), add(request)))
        [alone] = run_jobs(model, asking(TWO, WIDE, TALL))
    assert_same_reply(alone, reference_of(folder)[0], inputs)
    model.engine.add(Request("stream", [5, 6, 7]))
    for _ in range(3):
        model.engine.step()
    return model.engine, dataclasses.replace(requests[0], id="image", salt="new"), alone.ids


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4_large"])
def test_a_stream_goes_on_while_the_tower_reads_an_image(folder_of, family, monkeypatch):
    engine, request, expected = beside_a_stream(folder_of(family), monkeypatch)
    engine.add(request)
    tokens, most_layers, steps_in_tower = [], 0, 0
    while len(tokens) < len(expected):
        before = engine._vision.progress.count
        outputs = {output.id: output.tokens for output in engine.step()}
        assert outputs["stream"]
        tokens += outputs.get("image", [])
        most_layers = max(most_layers, engine._vision.progress.count - before)
        steps_in_tower += engine._vision._paused is not None
    assert tokens == expected
    assert most_layers == 1
    assert steps_in_tower > 10


def test_a_paused_tower_ends_with_its_request_and_finishes_once_the_streams_have(folder_of, monkeypatch):
    def pause():
        engine.add(request)
        while not engine._vision._paused:
            engine.step()
        return engine._vision._paused[1]

    engine, request, expected = beside_a_stream(folder_of("qwen3_5"), monkeypatch)
    thread = weakref.ref(pause())
    engine.abort("image")
    assert thread() is None, "it must not wait for the collector, since it holds the tower's activations"
    pause()
    engine.abort("stream")
    tokens = []
    while len(tokens) < len(expected):
        tokens += [token for output in engine.step() for token in output.tokens]
    assert tokens == expected


def test_a_fault_in_a_paused_tower_fails_the_step_and_leaves_no_thread(folder_of, monkeypatch):
    engine, request, _ = beside_a_stream(folder_of("qwen3_5"), monkeypatch)
    monkeypatch.setattr(engine._vision._family, "features", lambda _: 1 / 0)
    engine.add(request)
    with pytest.raises(ZeroDivisionError):
        [engine.step() for _ in range(500)]
    assert engine._vision._paused is None
