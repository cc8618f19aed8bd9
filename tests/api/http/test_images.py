"""Images over HTTP."""

import base64
import io
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pillow_heif
import pytest
from PIL import ExifTags, Image

from bench.harness.stack import Stack
from bench.harness.workers import Quirks
from tests.client import Stream, http, outcome, post, story
from tests.worker.support import data_url, noise, saved
from tests.worker.vision_checkpoints import write_vision
from worker.text.images import as_seen, open_image

PICTURE = noise(48, 48)
PNG = saved(PICTURE)


def asking(*urls, text="What is this?", **fields):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
    return story(None, 8, messages=messages, logprobs=True) | fields


@pytest.fixture(scope="module")
def host():
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            redirects = {
                "/moved": "/cat.png",
                "/loop": "/loop",
                "/away": f"http://localhost:{self.server.server_port}/x",
            }
            body = {"/cat.png": PNG, "/huge": PNG + bytes(300_000), "/page": b"<html>"}.get(self.path)
            self.send_response(302 if self.path in redirects else 200 if body else 404)
            self.send_header("location", redirects.get(self.path, ""))
            self.end_headers()
            self.wfile.write(body or b"")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield SimpleNamespace(place=f"127.0.0.1:{server.server_port}", asked=asked)
        server.shutdown()


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, tiny_llava, tiny, host):
    with Stack(tmp_path_factory.mktemp("vision")) as stack:
        stack.redis()
        stack.worker(tiny_llava, max_image_pixels=10**6, worker_ttl=10)
        stack.worker(tiny, name="text", worker_ttl=10)
        yield SimpleNamespace(gateway=stack.gateway(image_hosts=host.place, max_image_bytes=200_000), stack=stack)


def choices(gateway, body):
    return post(gateway, body).raise_for_status().json()["choices"]


def test_one_picture_gives_one_reply_however_it_is_sent(fleet, host):
    bare = base64.b64encode(PNG).decode()
    expected = choices(fleet.gateway, asking(data_url(PNG)))
    for url in [
        bare,
        base64.encodebytes(PNG).decode(),
        base64.urlsafe_b64encode(PNG).decode().rstrip("="),
        data_url(PNG, "jpeg"),
        data_url(saved(PICTURE, "WEBP", lossless=True), "webp"),
        data_url(saved(PICTURE.convert("RGBA"))),
        f"http://{host.place}/cat.png",
        f"http://{host.place}/moved",
    ]:
        assert choices(fleet.gateway, asking(url)) == expected
    assert choices(fleet.gateway, asking(data_url(saved(noise(48, 48, 1), "JPEG"), "jpeg"))) != expected


def test_colours_under_transparent_pixels_are_not_seen(fleet):
    hidden = Image.merge("RGBA", (*PICTURE.split(), Image.new("L", PICTURE.size, 0)))
    white = choices(fleet.gateway, asking(data_url(saved(Image.new("RGB", PICTURE.size, "white")))))
    assert choices(fleet.gateway, asking(data_url(saved(hidden)))) == white


@pytest.mark.parametrize("kind", ["HEIF", "AVIF", "BMP", "TIFF"])
def test_the_pictures_that_people_have_are_read_upright(fleet, kind):
    picture = Image.new("RGB", (64, 32), "red")
    picture.paste("blue", (32, 0, 64, 32))
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    if kind == "HEIF":  # Registered as a plug-in, the encoder would also take the place of the worker's decoder.
        pillow_heif.from_pillow(picture).save(buffer := io.BytesIO(), exif=exif.tobytes())
        file = buffer.getvalue()
    else:
        file = saved(picture.rotate(-90, expand=True) if kind == "BMP" else picture, kind, exif=exif)
    seen = as_seen(open_image(file, 1, 10**6), 1)
    assert (seen.size, seen.getpixel((8, 8))[0] > 200, seen.getpixel((8, 56))[2] > 200) == ((32, 64), True, True)
    assert choices(fleet.gateway, asking(data_url(file))) == choices(fleet.gateway, asking(data_url(saved(seen))))


def prompt_for(fleet, body):
    ids = http.post(f"{fleet.gateway.url}/tokenize", json=body).json()["tokens"]
    return http.post(f"{fleet.gateway.url}/detokenize", json={"model": body["model"], "tokens": ids}).json()["prompt"]


def test_a_placeholder_in_a_users_text_is_text(fleet):
    body = asking(data_url(PNG), text="Is <image> a tag?")
    assert post(fleet.gateway, body).status_code == 200
    assert "Is <\u200bimage> a tag?" in prompt_for(fleet, body)


@pytest.mark.parametrize(("model", "size"), [("text", None), ("tiny", 20), ("tiny", 1500)])
def test_an_earlier_image_that_the_model_cannot_see_does_not_end_the_chat(fleet, model, size):
    body = asking(data_url(PNG[:size]), model=model)
    body["messages"] += [{"role": "assistant", "content": "Hm."}, {"role": "user", "content": "And?"}]
    assert post(fleet.gateway, body).status_code == 200
    prompt = prompt_for(fleet, body)
    assert ("An image is left out here" in prompt, "What is this?" in prompt) == (True, True)


def test_a_bad_image_gets_an_error_that_says_why(fleet, host):
    for body, status, words in [
        (asking(data_url(PNG)[:2002]), 400, "Image 1 cannot be decoded"),
        (asking(data_url(PNG), data_url(PNG[:20])), 400, "Image 2 is not a whole"),
        (asking("cat.png"), 400, "data:image/png;base64"),
        (asking("file:///cat.png"), 400, "data:image/png;base64"),
        (asking(data_url(saved(PICTURE, "PPM"))), 400, "not a PNG, JPEG, WebP, GIF, HEIC, AVIF, BMP or TIFF"),
        (asking(data_url(saved(Image.new("1", (9000, 9000))))), 400, "9000x9000 pixels, over the limit of 1000000"),
        (asking(data_url(saved(Image.new("1", (9000, 1))))), 400, "at most 200 times"),
        (asking(*[data_url(PNG)] * 33), 400, "at most 32 images"),
        (asking(*[data_url(PNG)] * 30), 413, "limit of 200000 bytes"),
        (asking(data_url(PNG), model="text"), 400, "takes no images"),
        (asking(f"http://{host.place}/huge"), 413, "limit of 200000 bytes"),
        (asking(f"http://{host.place}/page"), 400, "not a PNG"),
        (asking(f"http://{host.place}/gone"), 400, "answered 404"),
        (asking(f"http://{host.place}/loop"), 400, "redirects more than"),
    ]:
        response = post(fleet.gateway, body)
        assert (response.status_code, words in response.json()["error"]["message"]) == (status, True), response.text


def test_only_listed_hosts_are_ever_asked(fleet, host):
    host.asked.clear()
    refusal = post(fleet.stack.gateway(), asking(f"http://{host.place}/cat.png")).json()["error"]
    assert "--image-hosts" in refusal["message"]
    other_name = host.place.replace("127.0.0.1", "localhost")
    for url in (
        f"http://{other_name}/cat.png",
        f"http://{host.place}@{other_name}/cat.png",
        f"http://{host.place}/away",
    ):
        assert "not among the hosts" in post(fleet.gateway, asking(url)).json()["error"]["message"]
    assert host.asked == ["/away"]


@pytest.mark.parametrize("family", ["llava", "qwen3_5", "gemma4_large"])
def test_a_reply_about_images_survives_its_worker(stack, family, tmp_path):
    folder = write_vision(tmp_path / family, family)
    stack.redis()
    body = asking(data_url(PNG), data_url(saved(noise(60, 30))), max_tokens=100)
    first, gateway = stack.worker(folder, Quirks(0.02), speculate=False), stack.gateway()
    stream = Stream(gateway, body).started()
    first.kill()
    second = stack.worker(folder)
    assert stream.outcome == outcome(post(gateway, body).json())
    assert "taking over" in second.log
    assert post(gateway, body).json()["usage"]["prompt_tokens_details"]["cached_tokens"], "on the batching engine"
