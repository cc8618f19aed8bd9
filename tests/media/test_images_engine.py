"""Loading a pipeline safely, its defaults, and the engine's thread."""

import io
import json
import shutil
import threading
import time

import diffusers
import pytest
import torch
from PIL import Image

from bench.harness.pipelines import write_tiny_flux, write_tiny_pipeline
from bench.harness.processes import wait_until
from shared.chunks import encode
from shared.errors import FatalError
from shared.media.images import DrawJob, Size
from shared.models.spec import Defaults
from shared.settings import WorkerSettings
from worker.backends.source import Source
from worker.engine.protocol import Request
from worker.media import images
from worker.media.images.drawing import draw
from worker.media.images.previews import _denoised
from worker.runner import prove


@pytest.fixture(scope="module")
def sd(tmp_path_factory):
    return write_tiny_pipeline(tmp_path_factory.mktemp("sd"))


@pytest.fixture
def copy(sd, tmp_path):
    return shutil.copytree(sd, tmp_path / "copy")


def load(folder, defaults=None, **settings):
    settings = WorkerSettings(threads=torch.get_num_threads(), **{"device": "cpu", "dtype": "float32"} | settings)
    engine, _ = images.load(Source(str(folder), folder, settings, {}, None, print), Defaults(**defaults or {}))
    prove(engine, Request("proof", [0]))
    return engine


def add(engine, **fields):
    job = DrawJob(model="m", dialect="", created=0, seed=7, prompt="A cat", **fields)
    engine.add(Request("job", [], media=engine.planner.plan(job)))


def finish(engine):
    while not (ends := [one.media for one in engine.step() if one.media.finish_reason]):
        pass
    engine.abort("job")
    return Image.open(io.BytesIO(ends[0].blobs[0].data))


def change_index(folder, changes):
    index = folder / "model_index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | changes))


def test_a_models_defaults_fill_in_what_a_request_leaves_unset(sd):
    defaults = {"steps": 3, "guidance": 2, "negative_prompt": "A dog", "size": "32x48", "seed": 5, "clip_skip": 1}
    engine = load(sd, defaults | {"scheduler": "k_dpmpp_2m", "pipeline": "StableDiffusionImg2ImgPipeline"})
    pipeline = diffusers.StableDiffusionPipeline.from_pretrained(sd)
    vars(pipeline.text_encoder)["text_model"] = pipeline.text_encoder  # Or diffusers' own clip_skip raises.
    config = pipeline.scheduler.config
    pipeline.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(config, use_karras_sigmas=True)

    def direct(seed, steps, guidance, negative, size):
        arguments = {"num_inference_steps": steps, "guidance_scale": guidance, "negative_prompt": negative}
        generator = torch.Generator().manual_seed(seed)
        return pipeline("A cat", **arguments, **size._asdict(), clip_skip=1, generator=generator).images[0].tobytes()

    add(engine)
    assert finish(engine).tobytes() == direct(5, 3, 2, "A dog", Size(32, 48))
    add(engine, is_seeded=True, steps=2, guidance=0, negative_prompt="", size=Size(16, 16))
    assert finish(engine).tobytes() == direct(7, 2, 0, None, Size(16, 16))


@pytest.mark.parametrize(
    "changes",
    [
        {"_class_name": ["own", "OwnPipeline"]},
        {"_class_name": "utils"},
        {"scheduler": ["own", "Own"]},
        {"scheduler": ["subprocess", "Popen"]},
        {"text_encoder": ["transformers", "AutoModel"]},
        {"../scheduler": ["diffusers", "DDIMScheduler"]},
        {"vae": ["diffusers", "AutoencoderKL"]},
    ],
)
def test_an_index_cannot_name_code_without_trust(copy, changes):
    for file in ("own.py", "scheduler/own.py", *(["vae/diffusers.py"] if "vae" in changes else [])):
        (copy / file).write_text(f"open({str(copy / 'ran')!r}, 'w')")
    change_index(copy, changes)
    with pytest.raises(FatalError, match="--trust-remote-code"):
        load(copy)
    assert not (copy / "ran").exists()


def test_with_trust_a_pipeline_may_bring_its_own_code(copy, tmp_path, monkeypatch):
    monkeypatch.setattr("diffusers.utils.dynamic_modules_utils.HF_MODULES_CACHE", str(tmp_path))
    (copy / "scheduler/own.py").write_text("import diffusers\nclass Own(diffusers.DDIMScheduler): pass\n")
    change_index(copy, {"scheduler": ["own", "Own"]})
    assert type(load(copy, trust_remote_code=True).planner.pipelines["generate"].scheduler).__name__ == "Own"


@pytest.mark.parametrize(
    ("defaults", "said"),
    [
        ({"pipeline": "os.system"}, "is not one of diffusers'"),
        ({"pipeline": "DDIMScheduler"}, "is not one of diffusers'"),
        ({"scheduler": "subprocess.Popen"}, "nor one of these: ddim"),
        ({"scheduler": "UNet2DModel"}, "nor one of these: ddim"),
        ({"scheduler": "FlowMatchEulerDiscreteScheduler"}, "only one does flow matching"),
        ({"size": "30x30"}, "default size: .* multiple of 8"),
    ],
)
def test_a_default_that_cannot_be_followed_is_named_even_with_trust(sd, defaults, said):
    with pytest.raises(FatalError, match=said):
        load(sd, defaults, trust_remote_code=True)


def test_a_folder_that_has_only_fp16_weights_loads(sd, tmp_path):
    diffusers.DiffusionPipeline.from_pretrained(sd, dtype=torch.float16).save_pretrained(tmp_path, variant="fp16")
    add(engine := load(tmp_path), steps=2)
    assert finish(engine).size == (64, 64)


def test_a_flow_matching_model_keeps_its_own_euler(tmp_path):
    engine = load(write_tiny_flux(tmp_path), {"scheduler": "euler"})
    assert isinstance(engine.planner.pipelines["generate"].scheduler, diffusers.FlowMatchEulerDiscreteScheduler)


@pytest.mark.parametrize("name", ["EulerDiscrete", "DDIM", "DPMSolverMultistep", "FlowMatchEulerDiscrete"])
@pytest.mark.parametrize("spacing", ["leading", "trailing"])
def test_a_preview_of_a_perfect_prediction_is_the_finished_picture(name, spacing):
    scheduler = getattr(diffusers, f"{name}Scheduler").from_config({"timestep_spacing": spacing})
    scheduler.set_timesteps(10)
    (clean, noise), at = torch.randn(2, 1, 4, 8, 8), scheduler.timesteps[4:5]
    is_flow = name.startswith("Flow")
    noisy = scheduler.scale_noise(clean, at, noise) if is_flow else scheduler.add_noise(clean, noise, at)
    estimate = _denoised(scheduler, noise - clean if is_flow else noise, float(at), noisy)
    torch.testing.assert_close(estimate, clean, atol=0.01, rtol=0)


def test_a_long_layer_shows_progress_while_it_computes_and_none_once_it_is_stuck(sd):
    engine, entered, stop_computing, go_on = load(sd), threading.Event(), threading.Event(), threading.Event()

    def long_layer(*_):
        entered.set()
        while not stop_computing.is_set():
            torch.ones(64, 64).sum()
        go_on.wait()

    def moves():
        before = engine.progress
        time.sleep(0.2)  # As the watchdog looks.
        return engine.progress != before

    engine.planner.pipelines["generate"].unet.conv_in.register_forward_hook(long_layer)
    add(engine, steps=1)
    try:
        assert entered.wait(30)
        assert [moves(), moves()] == [True, True]
        stop_computing.set()
        wait_until(lambda: not moves())
    finally:
        stop_computing.set()
        go_on.set()
    assert finish(engine).size == (64, 64)


def test_an_aborted_job_stops_within_its_step_and_leaves_nothing_to_the_next(sd):
    engine, steps = load(sd, {"scheduler": "dpmpp_2m"}), []
    add(engine, steps=3)
    wanted = finish(engine).tobytes()

    def abort_in_the_second_step(*_):
        steps.append(1)
        if len(steps) == 2:
            engine.abort("job")

    engine.planner.pipelines["generate"].unet.conv_in.register_forward_hook(abort_in_the_second_step)
    add(engine, steps=100, n=5)
    wait_until(lambda: len(steps) == 2 and not engine._runs)
    add(engine, steps=3)
    assert (finish(engine).tobytes(), len(steps)) == (wanted, 5)


def test_a_takeover_at_any_point_sends_just_the_steps_previews_and_tokens_that_were_left(sd):
    job = DrawJob(model="m", dialect="", created=0, seed=7, prompt="A cat", n=2, steps=2, partial_images=1)
    plan, whole = load(sd).planner.plan(job), []
    draw(plan, whole.append)
    assert [len(delta.blobs) for delta in whole] == [1, 0, 1] * 2
    for count in range(1, len(whole)):
        draw(plan.after(whole[:count]), (rest := []).append)
        assert list(map(encode, rest)) == list(map(encode, whole[count:]))


def test_a_pipeline_that_raises_fails_only_its_job(sd):
    def run_out(*_):
        raise MemoryError("No room")

    engine = load(sd)
    hook = engine.planner.pipelines["generate"].vae.decoder.register_forward_hook(run_out)
    add(engine, steps=1)
    with pytest.raises(RuntimeError, match="No room"):
        finish(engine)
    engine.abort("job")
    hook.remove()
    add(engine, steps=1)
    assert finish(engine).size == (64, 64)
