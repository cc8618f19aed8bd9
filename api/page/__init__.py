"""The page at `/`: a playground, and the fleet with its controls. Its files are served as they lie here."""

from importlib.resources import files

from fastapi import APIRouter, Request
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse, Response

from api.http.static import StaticFolder


def page_routes() -> APIRouter:
    router, parts = APIRouter(include_in_schema=False), StaticFolder(files(__name__))

    @router.get("/page/{name}")
    async def part(name: str) -> Response:
        return parts.response(name)

    @router.get("/")
    @router.head("/")
    async def page(request: Request) -> Response:
        looks_for_ollama = _looks_for_ollama(request.headers)
        response = PlainTextResponse("Ollama is running") if looks_for_ollama else parts.response("index.html")
        response.headers["vary"] = "accept, user-agent"
        return response

    return router


def _looks_for_ollama(headers: Headers) -> bool:
    """Its clients check this route for a server. One that gives no sign of itself gets the page."""
    accepted = headers.get("accept", "")
    is_program = "json" in accepted or "text/plain" in accepted or "ollama" in headers.get("user-agent", "").lower()
    return is_program and "html" not in accepted
