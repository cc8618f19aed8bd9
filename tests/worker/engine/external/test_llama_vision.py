"""SmolVLM-256M and its projector on a real llama-server."""

from contextlib import closing

import pytest
from PIL import Image, ImageDraw

from shared.chunks import Delta
from shared.errors import FatalError, RequestError
from shared.jobs import Constraint
from tests.client import outcome, post
from tests.worker.engine.external.gguf_files import finish, language_model, projector
from tests.worker.support import about, admitted, data_url, job_of, load, noise, prompt_of, run_jobs, saved
from worker.loading.checkpoint import locate

SMALL = {"engine": "llama.cpp", "max_model_len": 504, "kv_cache_tokens": 1536}
COLOUR = "What colour is the circle?"


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    smolvlm, folder = locate("HuggingFaceTB/SmolVLM-256M-Instruct", print), tmp_path_factory.mktemp("smolvlm")
    finish(language_model(folder / "smolvlm-Q8_0.gguf", smolvlm, "Q8_0"))
    finish(projector(folder / "mmproj-smolvlm-f16.gguf", smolvlm))
    return folder / "smolvlm-Q8_0.gguf"


@pytest.fixture(scope="module")
def model(file):
    model = load(file, **SMALL)
    yield model
    model.engine.close()


def circle(colour):
    image = Image.new("RGB", (400, 400), "white")
    ImageDraw.Draw(image).ellipse((50, 50, 350, 350), colour)
    return image


def asking(*images, question=COLOUR, **fields):
    return job_of(messages=[about(*(None for _ in images), question)], images=list(map(saved, images)), **fields)


def test_a_client_is_told_what_is_in_each_image(stack, file):
    stack.redis()
    stack.worker(file, **SMALL)
    gateway = stack.gateway()
    # The prompts are the same but for their pixels, and llama.cpp itself reads no WebP.
    for colour, kind in [("red", "png"), ("blue", "webp")]:
        image = {"type": "image_url", "image_url": {"url": data_url(saved(circle(colour), kind), kind)}}
        messages = [{"role": "user", "content": [image, {"type": "text", "text": COLOUR}]}]
        reply = post(gateway, {"model": "tiny", "messages": messages, "temperature": 0, "max_tokens": 20})
        [(text, reason)], _, _ = outcome(reply.json())
        assert (colour in text.lower(), reason) == (True, "stop"), text


def test_a_reply_about_an_image_goes_on_after_a_takeover_and_obeys_a_constraint(model):
    job = asking(circle("red"), question="Describe this image.", max_tokens=8)
    [whole] = run_jobs(model, job)
    [rest] = run_jobs(model, job, committed=[Delta(0, whole.ids[:3])])
    assert rest.ids == whole.ids[3:]
    schema = Constraint("colour", "json", {"enum": ["green", "red", "blue"]})
    [bound] = run_jobs(model, asking(circle("red"), constraint=schema, ignore_eos=False))
    assert bound.text.strip() == '"red"'


@pytest.mark.parametrize("sizes", [[(400, 400)], [(30, 900), (1, 1)]])
def test_a_prompts_length_is_the_one_that_the_server_counts(model, sizes):
    job = asking(*(noise(*size) for size in sizes))
    [request], server = admitted(job, model).requests(), model.engine._server
    # It says how long a prompt is when it refuses one, which spares it the work of embedding the images.
    padding = " a" * 600
    prompt = request.images.inputs["prompt"].as_json(server._marker, padding)
    counted = server._post("/completion", {"prompt": prompt}, 60).json()["error"]["n_prompt_tokens"]
    assert len(request.prompt) == counted - 600 > 16 * len(sizes)


def test_a_request_that_cannot_be_run_is_refused_before_it_reaches_the_server(model):
    broken = job_of(messages=[about(None, COLOUR)], images=[saved(circle("red"))[:200]])
    for job, words in [
        (broken, "Image 1 "),
        (asking(*[circle("red")] * 16), "maximum context length is 504"),
    ]:
        with pytest.raises(RequestError, match=words):
            prompt_of(model, job)


def test_the_servers_marker_of_an_image_is_text_in_a_message(model):
    quoting, silent = (asking(circle("red"), question=text) for text in ("<__media__>", "Hi"))
    assert 0 < len(prompt_of(model, quoting)) - len(prompt_of(model, silent)) < 16
    [reply] = run_jobs(model, quoting)
    assert reply.ids


def test_no_vision_leaves_the_projector_out_and_is_another_model(model, file):
    blind = load(file, **SMALL, vision=False)
    with closing(blind.engine):
        assert (blind.text.images, blind.engine.info.capacity, model.engine.info.capacity) == (None, 3, 2)
        assert blind.fingerprint != model.fingerprint


def test_a_damaged_projector_is_left_out_with_a_warning_unless_it_was_asked_for(file, tmp_path, caplog):
    (linked := tmp_path / file.name).symlink_to(file)
    with file.with_name("mmproj-smolvlm-f16.gguf").open("rb") as whole:
        (cut := tmp_path / "mmproj.gguf").write_bytes(whole.read(10**6))
    blind = load(linked, **SMALL)
    with closing(blind.engine):
        assert f"{cut} is damaged, or is not a projector that this llama-server knows. The model is" in caplog.text
        assert len(run_jobs(blind, asking(max_tokens=2))[0].ids) == 2
        # Another worker of this model may have vision, so the gateway lets an image through.
        with pytest.raises(RequestError, match="takes no images"):
            prompt_of(blind, asking(circle("red")))
    with pytest.raises(FatalError, match=r"mmproj.gguf is damaged"):
        load(linked, **SMALL, llama_arguments=f"--mmproj {cut}")


def test_a_projector_that_is_served_as_a_model_gets_one_sentence(file):
    with pytest.raises(FatalError, match="is a projector; serve the model's own file"):
        load(file.with_name("mmproj-smolvlm-f16.gguf"), **SMALL)
