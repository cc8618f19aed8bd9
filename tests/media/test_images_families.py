"""What the pipelines of SDXL, Flux Kontext, Qwen-Image and their schedulers do that Stable Diffusion's does not."""

import io
import threading

import diffusers
import pytest
import transformers
from PIL import Image

from bench.harness.pipelines import write_tiny_flux, write_tiny_pipeline
from shared.blobs import Blob
from shared.errors import RequestError
from shared.media.images import DrawJob, Size
from shared.models.spec import Defaults
from shared.settings import WorkerSettings
from tests.media.test_images_engine import add, finish, load
from worker.media.images.classes import scheduler_for
from worker.media.images.plan import Planner


@pytest.fixture(scope="module")
def sd(tmp_path_factory):
    return write_tiny_pipeline(tmp_path_factory.mktemp("sd"))


def write_sdxl(sd, folder, *, is_refiner=False):
    """Of Stable Diffusion's parts. The refiner has only the second text encoder, and five sizes in place of six."""
    base = diffusers.DiffusionPipeline.from_pretrained(sd)
    width, config = base.text_encoder.config.hidden_size, base.text_encoder.config
    config.projection_dim = width
    unet = diffusers.UNet2DConditionModel.from_config(
        {name: value for name, value in base.unet.config.items() if not name.startswith("_")},
        cross_attention_dim=width if is_refiner else 2 * width,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=width + 8 * (5 if is_refiner else 6),
    )
    parts = {"unet": unet, "vae": base.vae, "scheduler": base.scheduler, "tokenizer_2": base.tokenizer}
    parts["text_encoder_2"] = transformers.CLIPTextModelWithProjection(config)
    if is_refiner:
        more = {"text_encoder": None, "tokenizer": None, "requires_aesthetics_score": True}
        diffusers.StableDiffusionXLImg2ImgPipeline(**parts, **more).save_pretrained(folder)
    else:
        more = {"text_encoder": base.text_encoder, "tokenizer": base.tokenizer}
        diffusers.StableDiffusionXLPipeline(**parts, **more).save_pretrained(folder)
    return folder


def picture(size=(32, 16)):
    Image.new("RGB", size, "red").save(file := io.BytesIO(), "png")
    return Blob.of(file.getvalue())


@pytest.mark.parametrize(("dtype", "half"), [("float16", "decoder"), ("bfloat16", "encoder")])
def test_sdxl_draws_the_same_after_a_job_was_cancelled_inside_its_vae(sd, tmp_path, dtype, half):
    engine, small = load(write_sdxl(sd, tmp_path), dtype=dtype), {"steps": 2, "size": Size(16, 16)}
    add(engine, **small)
    wanted, aborted = finish(engine).tobytes(), threading.Event()

    def abort(*_):
        engine.abort("job")
        hook.remove()
        aborted.set()

    hook = getattr(engine.planner.pipelines["generate"].vae, half).conv_in.register_forward_hook(abort)
    add(engine, **small, image=picture())
    assert aborted.wait(60)
    add(engine, **small)
    assert finish(engine).tobytes() == wanted


def test_sdxls_refiner_edits_and_says_that_it_needs_a_picture(sd, tmp_path):
    engine = load(write_sdxl(sd, tmp_path, is_refiner=True))
    with pytest.raises(RequestError, match="only edits"):
        add(engine)
    add(engine, steps=2, image=picture())
    assert finish(engine).size == (32, 16)


def test_flux_kontext_draws_and_edits_at_the_size_asked_for_with_previews(tmp_path):
    engine, lengths = load(write_tiny_flux(tmp_path), {"pipeline": "FluxKontextPipeline"}), []
    embedder = engine.planner.pipelines["edit"].transformer.x_embedder
    embedder.register_forward_pre_hook(lambda _, given: lengths.append(given[0].shape[1]))
    for more in ({"size": Size(32, 16)}, {"image": picture()}):
        add(engine, steps=2, partial_images=1, **more)
        assert finish(engine).size == (32, 16)
    assert lengths == [2, 2, 4, 4]  # Patches of 16 by 16: the picture's, and then as many of the one that it edits.


@pytest.mark.parametrize(
    ("given", "negative"), [({}, " "), ({"guidance": 6}, " "), ({"negative_prompt": "Fog"}, "Fog")]
)
def test_qwen_image_gets_the_negative_prompt_without_which_it_ignores_its_guidance(given, negative):
    pipeline = diffusers.QwenImagePipeline(None, None, None, None, None)
    planner = Planner({"generate": pipeline}, Defaults(), WorkerSettings())
    arguments = planner.plan(DrawJob(model="m", dialect="", created=0, seed=7, prompt="A cat", **given)).arguments
    assert (arguments["negative_prompt"], arguments.get("true_cfg_scale", 4)) == (negative, given.get("guidance", 4))


def test_arguments_that_a_pipeline_refuses_are_the_requests_fault(sd):
    engine = load(sd, {"scheduler": "LCMScheduler"})
    add(engine, steps=51)
    while not (outputs := engine.step()):
        pass
    assert (outputs[0].error.code, "num_inference_steps" in outputs[0].error.message) == ("invalid_request", True)


@pytest.mark.parametrize("name", ["dpmpp_2m", "k_dpmpp_sde", "DPMSolverSinglestepScheduler"])
@pytest.mark.parametrize(
    ("own", "method"), [("DEISMultistepScheduler", "deis"), ("DPMSolverMultistepScheduler", "sde-dpmsolver++")]
)
def test_a_scheduler_takes_the_models_noise_schedule_but_not_its_method(name, own, method):
    config = scheduler_for(name, getattr(diffusers, own)(beta_end=0.012, algorithm_type=method)).config
    assert (config.algorithm_type, config.beta_end) == ("dpmsolver++", 0.012)
