"""The page at `/`: a playground, and the fleet with its controls. Its files are served as they lie here."""

from importlib.resources import files

from fastapi import APIRouter, Request
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse, Response

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    # Nothing comes from elsewhere, and no text that finds its way into the page can run.
    "content-security-policy": "default-src 'self'; img-src 'self' data:; media-src blob:; frame-ancestors 'none'; "
    "base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def page_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    contents = {
        file.name: file.read_bytes() for file in files(__name__).iterdir() if file.name.rpartition(".")[2] in _TYPES
    }

    @router.get("/page/{name}")
    async def part(name: str) -> Response:
        if name not in contents:
            raise HTTPException(404)
        return Response(contents[name], 200, _HEADERS, _TYPES[name.rpartition(".")[2]])

    @router.get("/")
    @router.head("/")
    async def page(request: Request) -> Response:
        looks_for_ollama = _looks_for_ollama(request.headers)
        response = PlainTextResponse("Ollama is running") if looks_for_ollama else await part("index.html")
        response.headers["vary"] = "accept, user-agent"
        return response

    return router


def _looks_for_ollama(headers: Headers) -> bool:
    """Its clients check this route for a server. One that gives no sign of itself gets the page."""
    accepted = headers.get("accept", "")
    is_program = "json" in accepted or "text/plain" in accepted or "ollama" in headers.get("user-agent", "").lower()
    return is_program and "html" not in accepted
