"""`/v1/admin`: the routes that change a running fleet, or show all of it."""

from fastapi import APIRouter, Depends

from api.gateway import Gateway
from api.http.admin import require_admin
from api.http.errors import ErrorBody
from api.routes.admin import keys, models, usage, work


def admin_routes(gateway: Gateway) -> APIRouter:
    router = APIRouter(
        prefix="/v1/admin",
        dependencies=[Depends(require_admin)],
        responses={"4XX": {"model": ErrorBody}},
    )
    for module in (models, keys, usage, work):
        router.include_router(module.routes(gateway))
    return router
