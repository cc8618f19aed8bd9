"""Pictures that are kept in Redis for a while, so that their URLs work on any gateway."""

import hashlib
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Path, Query
from starlette.responses import Response

from api.dialects.base import Context
from api.gateway import Gateway
from api.http.errors import ErrorBody
from shared.errors import Code, RequestError
from shared.redis.names import image_key


@dataclass(frozen=True)
class ImageLink:
    """A browser sends no API key for an <img>, so the token is the permission. It goes in the query, which is not
    logged, and the file's name is its hash."""

    token: str
    extension: str

    @classmethod
    def of(cls, secret: str, index: int, extension: str) -> "ImageLink":
        return cls(_hashed(f"{secret} {index}"), extension)

    @property
    def name(self) -> str:
        return f"{_hashed(self.token)}.{self.extension}"

    def url(self, origin: str) -> str:
        return f"{origin}/generated-images/{self.name}?token={self.token}"

    async def keep(self, file: bytes, context: Context) -> None:
        await context.link.call(
            "SET", image_key(self.name), file, "PX", max(int(context.settings.result_ttl * 1000), 1), "NX"
        )


def link_routes(gateway: Gateway) -> APIRouter:
    router = APIRouter(tags=["Images"], responses={"4XX": {"model": ErrorBody}})

    @router.get("/generated-images/{name}", response_class=Response, openapi_extra={"security": []})
    async def read_image(
        name: Annotated[str, Path(description="The file's name, from its `url`.")],
        token: Annotated[str, Query(description="The permission to fetch it, from the same `url`.")] = "",
    ) -> Response:
        """Fetch a picture. Use the `url` in its reply as it stands. This needs no API key."""
        link = ImageLink(token, name.rpartition(".")[2])
        if link.name != name or not (file := await gateway.link.call("GET", image_key(name))):
            message = f"There is no such image. Each is kept for {gateway.settings.result_ttl:g} s."
            raise RequestError(Code.NOT_FOUND, message)
        return Response(file, media_type=f"image/{link.extension}", headers={"cache-control": "private"})

    return router


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
