"""Drawing and editing through the official client, against diffusers called directly."""

import base64
import io
import json
import signal

import diffusers
import openai
import pytest
import torch
from PIL import Image

from bench.harness.pipelines import write_tiny_flux, write_tiny_pipeline
from bench.harness.processes import wait_until
from bench.harness.stack import Stack
from tests.client import http
from tests.team import Team, bearer

ASKED = {"model": "sd", "prompt": "A cat", "size": "64x64", "seed": 7, "steps": 4}
ENDLESS = ASKED | {"n": 10, "steps": 200, "size": "256x256"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines")
    return {"sd": write_tiny_pipeline(root / "sd"), "flux": write_tiny_flux(root / "flux")}


def start(stack, source, name, **settings):
    usual = {"redis_url": stack.redis_url, "device": "cpu", "dtype": "float32", "threads": 1}
    return stack.baton("worker", str(source), name=name, **usual | settings)


class Studio(Team):
    def __init__(self, stack, folders):
        super().__init__(stack, None)
        limits = {"max_output_pixels": 512 * 512, "max_image_pixels": 100_000}
        workers = {name: start(stack, folder, name, **limits) for name, folder in folders.items()}
        self.gateway = stack.gateway()
        self.images = self.client(self.gateway).images
        for name, worker in workers.items():
            stack.wait_until_ready(worker, name)

    def post(self, body, path="/v1/images/generations", **options):
        return http.post(self.gateway.url + path, json=body, **options)


@pytest.fixture(scope="module")
def studio(folders, tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("studio")) as stack:
        yield Studio(stack, folders)


def direct(folder, auto=diffusers.AutoPipelineForText2Image, seed=7, **arguments):
    pipeline, threads = auto.from_pretrained(folder), torch.get_num_threads()
    arguments = {"prompt": "A cat", "width": 64, "height": 64, "num_inference_steps": 4} | arguments
    torch.set_num_threads(1)  # As the workers have it: sums depend on how they are shared out.
    try:
        return pipeline(**arguments, generator=torch.Generator().manual_seed(seed)).images[0].tobytes()
    finally:
        torch.set_num_threads(threads)


def opened(text):
    return Image.open(io.BytesIO(base64.b64decode(text)))


def pixels(reply):
    return [opened(one["b64_json"]).tobytes() for one in reply.raise_for_status().json()["data"]]


def png(image):
    image.save(file := io.BytesIO(), "png")
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(png(image)).decode()


def mask(mode, keep, redraw):
    image = Image.new(mode, (64, 64), keep)
    image.paste(redraw, (0, 0, 32, 64))
    return image


PHOTO = Image.radial_gradient("L").resize((64, 64)).convert("RGB")
WHITE_MASK, CLEAR_MASK = mask("L", 0, 255), mask("RGBA", "white", (0, 0, 0, 0))


@pytest.mark.parametrize(("model", "more"), [("sd", {}), ("flux", {"true_cfg_scale": 4.0})])
def test_each_picture_is_the_one_that_diffusers_draws_from_its_seed(studio, folders, model, more):
    extra = {"seed": 7, "steps": 4, "guidance": 3, "negative_prompt": "A dog"}
    reply = studio.images.generate(model=model, prompt="A cat", n=2, size="96x64", extra_body=extra)
    wanted = {"width": 96, "guidance_scale": 3, "negative_prompt": "A dog"} | more
    drawn = [opened(one.b64_json).tobytes() for one in reply.data]
    assert drawn == [direct(folders[model], seed=seed, **wanted) for seed in (7, 8)]
    assert drawn[0] != drawn[1]
    assert [(one.seed, one.url) for one in reply.data] == [(7, None), (8, None)]
    assert (reply.size, reply.usage.input_tokens, reply.usage.output_tokens) == ("96x64", 3, 48)


@pytest.mark.parametrize("model", ["sd", "flux"])
def test_an_edit_is_diffusers_own_whether_it_comes_as_a_form_or_as_json(studio, folders, model):
    extra = {"seed": 7, "steps": 4, "strength": 0.75}

    def edit(**files):
        [one] = studio.images.edit(model=model, prompt="A cat", extra_body=extra, **files).data
        return opened(one.b64_json).tobytes()

    given = {"image": PHOTO, "strength": 0.75}
    whole = direct(folders[model], diffusers.AutoPipelineForImage2Image, **given)
    part = direct(folders[model], diffusers.AutoPipelineForInpainting, mask_image=WHITE_MASK, **given)
    assert edit(image=png(PHOTO)) == edit(image=[png(PHOTO)]) == whole != part
    assert edit(image=png(PHOTO), mask=png(CLEAR_MASK)) == part
    body = ASKED | extra | {"model": model}
    as_json = {"images": [{"image_url": data_url(PHOTO)}], "mask": {"image_url": data_url(CLEAR_MASK)}}
    assert pixels(studio.post(body | as_json, "/v1/images/edits")) == [part]
    assert pixels(studio.post(body | {"file": base64.b64encode(png(PHOTO)).decode()})) == [whole]
    files = {"image": png(PHOTO), "mask": png(WHITE_MASK)}
    assert pixels(studio.post(None, "/v1/images/inpainting", data=body, files=files)) == [part]


def test_an_edit_keeps_its_images_shape_within_the_models_size(studio):
    reply = studio.images.edit(model="sd", prompt="A cat", image=png(PHOTO.resize((301, 75))), extra_body={"steps": 1})
    assert opened(reply.data[0].b64_json).size == (128, 32)
    assert reply.usage.input_tokens_details.image_tokens == 16


@pytest.mark.parametrize("kind", ["jpeg", "webp"])
def test_a_picture_comes_in_the_format_and_quality_asked_for(studio, kind):
    replies = [studio.post(ASKED | {"output_format": kind, "output_compression": quality}) for quality in (10, 90)]
    low, high = (reply.json()["data"][0]["b64_json"] for reply in replies)
    assert opened(low).format == kind.upper()
    assert len(low) < len(high)


@pytest.mark.parametrize("model", ["sd", "flux"])
def test_a_stream_has_previews_that_do_not_change_the_picture(studio, folders, model):
    asked = {"model": model, "prompt": "A cat", "size": "64x64", "stream": True, "partial_images": 2}
    *previews, last = studio.images.generate(**asked, extra_body={"seed": 7, "steps": 4})
    assert [(one.type, one.partial_image_index, opened(one.b64_json).size) for one in previews] == [
        ("image_generation.partial_image", number, (64, 64)) for number in (0, 1)
    ]
    assert (last.type, last.usage.output_tokens) == ("image_generation.completed", 16)
    assert opened(last.b64_json).tobytes() == direct(folders[model])
    events = studio.images.edit(**asked, image=png(PHOTO), extra_body={"steps": 6, "strength": 0.5, "progress": True})
    assert [(one.step, one.steps) for one in events if one.type == "image_edit.progress"] == [(1, 3), (2, 3), (3, 3)]


def test_localais_habits_hold(studio, folders):
    body = {"model": "sd", "prompt": "A cat | A dog", "step": 3, "seed": 7, "cfg_scale": 2}
    [one] = studio.post(body, "/images/generations").json()["data"]
    wanted = direct(folders["sd"], negative_prompt="A dog", num_inference_steps=3, guidance_scale=2)
    assert Image.open(io.BytesIO(http.get(one["url"]).content)).tobytes() == wanted
    unsplit = studio.post(ASKED | {"prompt": "A | B", "negative_prompt": ""})
    assert pixels(unsplit) == [direct(folders["sd"], prompt="A | B")]


def test_a_model_from_one_of_localais_files_draws_with_its_steps(studio, folders, tmp_path):
    file = tmp_path / "painter.yaml"
    file.write_text(f"name: painter\nbackend: diffusers\nstep: 2\nparameters:\n  model: {folders['sd']}\n")
    studio.command("models", "add", str(file))
    studio.stack.wait_until_ready(start(studio.stack, "painter", "painter"), "painter")
    [one] = studio.images.generate(model="painter", prompt="A cat", extra_body={"seed": 7}).data
    assert Image.open(io.BytesIO(http.get(one.url).content)).tobytes() == direct(folders["sd"], num_inference_steps=2)


def test_a_url_works_on_any_gateway_with_only_its_own_token_until_it_expires(studio):
    locked = studio.stack.gateway(api_keys="secret", result_ttl=600)
    reply = studio.client(locked, "secret").images.generate(model="sd", prompt="A", n=2, response_format="url")
    first, second = (one.url for one in reply.data)
    fetched = http.get(first)
    assert (fetched.headers["content-type"], reply.data[0].b64_json) == ("image/png", None)
    assert http.get(first.replace(locked.url, studio.gateway.url)).content == fetched.content
    address, _, token = first.partition("?token=")
    assert [http.get(url).status_code for url in (address, f"{address}?{second.partition('?')[2]}")] == [404, 404]
    assert token not in locked.process.log
    key = f"baton:image:{address.rpartition('/')[2]}"
    assert 500 < studio.redis.client.ttl(key) <= 600
    studio.redis.client.pexpire(key, 1)
    wait_until(lambda: "kept for 600 s" in http.get(first).text)
    again = {"json": ASKED | {"response_format": "url"}, "headers": bearer("secret") | {"idempotency-key": "k"}}
    other = studio.stack.gateway(api_keys="secret")
    one, two = (http.post(f"{gateway.url}/v1/images/generations", **again).json() for gateway in (locked, other))
    assert one["data"] == two["data"]


def test_an_asynchronous_job_shows_its_progress_and_cancelling_frees_the_worker(studio):
    def submit(body):
        return studio.gateway.url + studio.post(body, headers={"prefer": "respond-async"}).json()["url"]

    endless = submit(ENDLESS)
    assert wait_until(lambda: http.get(endless).json().get("progress"))["steps"] == 200
    short = submit(ASKED | {"response_format": "url"})
    # The only worker is busy, so this refusal is the gateway's.
    assert "over the limit" in studio.post(ASKED | {"size": "1024x1024"}, timeout=5).text
    assert http.delete(endless).json()["status"] == "cancelled"
    result = wait_until(lambda: http.get(short).json()["result"], 15)
    assert Image.open(io.BytesIO(http.get(result["data"][0]["url"]).content)).size == (64, 64)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"size": "big"}, "size: It must be auto, or"),
        ({"size": "0x64"}, "positive multiple of 8"),
        ({"size": "72x64", "model": "flux"}, "multiple of 16"),
        ({"size": "99992x99992"}, "--max-output-pixels"),
        ({"steps": 201}, "steps: Input should be less than or equal to 200"),
        ({"n": 11}, "n: Input should be less"),
        ({"prompt": "a" * 32_001}, "prompt: String should have at most 32000"),
        ({"prompt": " | A dog"}, "prompt: It says nothing"),
        ({"background": "transparent"}, "background: Baton does not support"),
        ({"output_format": "svg"}, "output_format:"),
        ({"strength": 0.5}, "strength: It needs an image"),
        ({"stream": True, "response_format": "url"}, "response_format:"),
        ({"file": "no image!"}, "file: It is not base64"),
    ],
)
def test_a_request_that_cannot_be_drawn_is_told_why(studio, change, said):
    reply = studio.post(ASKED | change)
    assert (reply.status_code, said in reply.json()["error"]["message"]) == (400, True), reply.text


BAD_EDITS = {
    "image: The file is empty": {"image": b""},
    "image: It is not a PNG": {"image": b"Hello"},
    "image: It cannot be decoded": {"image": png(PHOTO)[:200]},
    "image: It has 400x400 pixels, over the limit of 100000": {"image": png(PHOTO.resize((400, 400)))},
    "image: Baton edits one image at a time": {"image": [png(PHOTO)] * 2},
    "mask: It is 32x32, but the image is 64x64": {"mask": png(WHITE_MASK.resize((32, 32)))},
    "mask: It marks nothing": {"mask": png(Image.new("RGBA", (64, 64), "black"))},
    "mask: It cannot be decoded": {"mask": png(PHOTO)[:200]},
    "less than one step": {"extra_body": {"steps": 2, "strength": 0.1}},
}


@pytest.mark.parametrize("said", BAD_EDITS)
def test_a_bad_edit_is_told_why(studio, said):
    with pytest.raises(openai.BadRequestError, match=said):
        studio.images.edit(**{"model": "sd", "prompt": "A cat", "image": png(PHOTO)} | BAD_EDITS[said])


def test_pictures_count_against_a_keys_tokens(studio):
    gateway = studio.stack.gateway(auth=True)
    images = studio.client(gateway, studio.key("ada", gateway, tpm=100)).images
    images.generate(model="sd", prompt="A cat", size="256x256", extra_body={"steps": 1})

    def is_refused():
        try:
            images.generate(model="sd", prompt="A", size="8x8", extra_body={"steps": 1})
        except openai.RateLimitError:
            return True

    assert any(is_refused() for _ in range(10))


def test_a_takeover_gives_the_same_pictures_and_events_and_counts_each_once(studio, folders):
    stack = studio.stack
    workers = [start(stack, folders["sd"], "pair", worker_ttl=2) for _ in range(2)]
    for worker in workers:
        stack.wait_until_ready(worker, "pair")
    body = ASKED | {"model": "pair", "n": 3, "steps": 40, "stream": True, "progress": True, "partial_images": 3}

    def events(is_disturbed):
        with http.stream("POST", f"{studio.gateway.url}/v1/images/generations", json=body) as reply:
            if is_disturbed:
                job = f"baton:{{pair}}:job:{reply.headers['x-request-id']}"
                owner = studio.redis.client.hget(job, "owner")
                [victim] = [one for one in workers if stack.status_of(one, "pair").id == owner]
            for line in reply.iter_lines():
                if line.startswith("data: "):
                    yield (event := json.loads(line[6:]) | {"created_at": 0})
                    if is_disturbed and (event["image_index"], event.get("partial_image_index")) == (1, 0):
                        victim.signal(signal.SIGKILL)

    calm, disturbed = list(events(False)), list(events(True))
    assert any("taking over" in worker.log for worker in workers)
    assert disturbed == calm
    assert [one["seed"] for one in calm if one["type"].endswith("completed")] == [7, 8, 9]
    usage = studio.redis.client.hgetall("baton:{pair}:usage")
    assert (usage[":images"], usage[":completion_tokens"]) == ("6", "96")
    wait_until(lambda: not stack.leaks(studio.redis.client, "pair"))
