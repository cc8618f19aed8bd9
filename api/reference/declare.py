"""How a route tells the reference of what it reads by itself, which FastAPI cannot see in its signature."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

JSON = "application/json"
FORM = "multipart/form-data"

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])


class Body(NamedTuple):
    schema: type
    media_type: str = JSON
    is_required: bool = True


def takes(schema: type, media_type: str = JSON, *, is_required: bool = True) -> Callable[[Endpoint], Endpoint]:
    """Decorates an endpoint that reads such a body. It checks nothing."""

    def declare(endpoint: Endpoint) -> Endpoint:
        vars(endpoint)["body"] = Body(schema, media_type, is_required)
        return endpoint

    return declare


def body_of(endpoint: object) -> Body | None:
    return getattr(endpoint, "body", None)


def parameters(place: str, descriptions: Mapping[str, str]) -> dict[str, Any]:
    """For a route's `openapi_extra`. `place` is query, header or path."""
    shared = {"in": place, "required": place == "path", "schema": {"type": "string"}}
    return {"parameters": [{"name": name, "description": text, **shared} for name, text in descriptions.items()]}
