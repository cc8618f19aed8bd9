"""Turns a request's image URLs into files. They are decoded on the worker, which checks their pixels."""

import asyncio
import base64
import binascii
import re
from functools import cache
from typing import Any
from urllib.parse import unquote

import httpx
import msgspec

from api.http.body import Share, refusal
from shared.blobs import Blob
from shared.errors import Code, RequestError, brief
from shared.jobs import Job, PromptJob
from shared.settings import GatewaySettings

MAX_IMAGES = 32
FETCH_SECONDS = 10
_MAX_REDIRECTS = 3
_SIGNATURES = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP|....ftyp(?:he[iv][cxms]|mif1|msf1|avi[fs])|BM.{13}\0\0\0|II[*+]\0|MM\0[*+]",
    re.DOTALL,
)
_NOT_AN_IMAGE = "It is not a PNG, JPEG, WebP, GIF, HEIC, AVIF, BMP or TIFF file"
_REMOTE = re.compile(r"\s*+https?:", re.IGNORECASE)
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n=")


class _RefusedError(Exception):
    pass


def stand_in(kind: str, problem: object) -> str:
    return f"[{kind} was here, but could not be read. {problem}.]"


async def with_images(job: PromptJob, urls: list[tuple[str, str]], settings: GatewaySettings, share: Share) -> Job:
    """An image outside the user's last message is never refused, as that would refuse every later turn too."""
    earlier = job.messages[: job.newest_user_turn]
    contents = [message["content"] for message in earlier if isinstance(message["content"], list)]
    num_earlier = sum(part["type"] == "image" for content in contents for part in content)
    images = await read_images(urls, settings, share, num_earlier)
    files, remaining = [image for image in images if isinstance(image, bytes)], iter(images)

    def shown(message: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(message["content"], list):
            return message
        parts = [
            {"type": "text", "text": line}
            if part["type"] == "image" and isinstance(line := next(remaining), str)
            else part
            for part in message["content"]
        ]
        has_image = any(part["type"] == "image" for part in parts)
        return message | {"content": parts if has_image else "\n".join(part["text"] for part in parts)}

    messages = job.messages if len(files) == len(images) else list(map(shown, job.messages))
    return msgspec.structs.replace(job, messages=messages, images=files)


async def read_images(
    urls: list[tuple[str, str]], settings: GatewaySettings, share: Share, num_earlier: int = 0
) -> list[bytes | str]:
    """Any of the first `num_earlier` that cannot be read, or that newer ones leave no room for, is a line of text."""
    if (num_new := len(urls) - num_earlier) > MAX_IMAGES:
        message = f"A request may have at most {MAX_IMAGES} images; this one has {num_new}."
        raise RequestError(Code.INVALID_REQUEST, message, urls[num_earlier + MAX_IMAGES][0])
    images: list[bytes | str] = [stand_in("An image", f"Only the last {MAX_IMAGES} are shown")] * len(urls)
    room = settings.max_image_bytes
    # A small body can name large images, so room is taken for the most that they may come to.
    may_grow, body_size = settings.image_hosts and any(_REMOTE.match(url) for _, url in urls), share.size
    if may_grow and not share.is_taken:
        await share.take(room)
    for index in [*range(num_earlier, len(urls)), *reversed(range(num_earlier))][:MAX_IMAGES]:
        field, url = urls[index]
        try:
            if _REMOTE.match(url):
                image = await _fetch(url.strip(), settings.image_hosts, room)
            else:
                image = await share.run(_decode, url)
            if len(image) > room and index < num_earlier:
                raise _RefusedError("Newer images have taken all the room")
            if len(image) > room:
                raise _too_large(field, settings)
            if not _SIGNATURES.match(image):
                raise _RefusedError(_NOT_AN_IMAGE)
        except _RefusedError as error:
            if index >= num_earlier:
                raise RequestError(Code.INVALID_REQUEST, f"{field}: {error}.", field) from None
            images[index] = stand_in("An image", error)
        else:
            images[index], room = image, room - len(image)
    if may_grow:
        share.resize(body_size + settings.max_image_bytes - room)
    return images


async def read_files(sources: list[tuple[str, Blob | str]], settings: GatewaySettings, share: Share) -> list[Blob]:
    """Uploads and URLs alike, each given with the field that it came in."""
    urls = [(field, source) for field, source in sources if isinstance(source, str)]
    fetched = iter([image for image in await read_images(urls, settings, share) if isinstance(image, bytes)])
    files, room = [], settings.max_image_bytes
    for field, source in sources:
        file = source if isinstance(source, Blob) else await share.run(Blob.of, next(fetched))
        if (room := room - file.size) < 0:
            raise _too_large(field, settings)
        if not _SIGNATURES.match(file.data):
            raise refusal(field, _NOT_AN_IMAGE if file.size else "The file is empty")
        files.append(file)
    return files


def _too_large(field: str, settings: GatewaySettings) -> RequestError:
    message = f"{field}: The request's images are over the limit of {settings.max_image_bytes} bytes."
    return RequestError(Code.REQUEST_TOO_LARGE, message, field)


def from_base64(url: str) -> bytes:
    """A data URL's bytes. Bare base64 will do too, and so will line breaks, lost padding and the URL-safe alphabet."""
    header = re.match(r"\s*+data:[^,]{0,200};base64,", url, re.IGNORECASE)
    text = unquote(url[header.end() if header else 0 :]).translate(_URL_SAFE)
    return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)


def _decode(url: str) -> bytes:
    try:
        return from_base64(url)
    except (binascii.Error, ValueError):
        raise _RefusedError(
            "It is not base64, a whole data URL, as in data:image/png;base64,…, or an http(s) URL"
        ) from None


async def _fetch(address: str, hosts: list[str], limit: int) -> bytes:
    """Stops reading just past `limit`."""
    try:
        url = httpx.URL(address)
        async with asyncio.timeout(FETCH_SECONDS):
            for _ in range(_MAX_REDIRECTS + 1):
                _check_allowed(url, hosts)
                request = httpx.Request("GET", url, headers={"accept-encoding": "identity", "user-agent": "baton"})
                response = await _client().send(request, stream=True)
                try:
                    if response.next_request is None:
                        return await _body(response, limit)
                    url = response.next_request.url
                finally:
                    await response.aclose()
    except TimeoutError:
        raise _RefusedError(f"It did not arrive within {FETCH_SECONDS} s") from None
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise _RefusedError(f"It could not be fetched: {brief(error)}") from None
    raise _RefusedError(f"It redirects more than {_MAX_REDIRECTS} times")


@cache
def _client() -> httpx.AsyncClient:
    return httpx.AsyncClient(timeout=None)


def _check_allowed(url: httpx.URL, hosts: list[str]) -> None:
    if not hosts:
        raise _RefusedError("This server fetches no images (see --image-hosts); send the image as a data URL")
    place = url.netloc.decode().lower()  # With its port, unless that is the scheme's own.
    allowed = (place.endswith(host[1:]) if host.startswith("*.") else place == host for host in map(str.lower, hosts))
    if url.scheme not in ("http", "https") or not any(allowed):
        raise _RefusedError(f"{place[:200]} is not among the hosts that this server fetches images from")


async def _body(response: httpx.Response, limit: int) -> bytes:
    if not response.is_success:
        raise _RefusedError(f"Its host answered {response.status_code}")
    content = bytearray()
    async for part in response.aiter_raw():
        content += part
        if len(content) > limit:
            break
    return bytes(content)
