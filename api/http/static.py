"""The files of the page and of the reference, served so that a browser runs nothing else."""

from importlib.resources.abc import Traversable

from starlette.exceptions import HTTPException
from starlette.responses import Response

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
HEADERS = {
    # Nothing comes from elsewhere, and no text that finds its way into a page can run. Replies are data or blobs.
    "content-security-policy": "default-src 'self'; img-src 'self' data: blob:; media-src blob:; "
    "frame-ancestors 'none'; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


class StaticFolder:
    def __init__(self, folder: Traversable) -> None:
        types = ((file, _TYPES.get(file.name.rpartition(".")[2])) for file in folder.iterdir())
        self._files = {file.name: (file.read_bytes(), media_type) for file, media_type in types if media_type}

    def response(self, name: str) -> Response:
        if name not in self._files:
            raise HTTPException(404)
        content, media_type = self._files[name]
        return Response(content, 200, HEADERS, media_type)
