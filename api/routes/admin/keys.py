"""`/v1/admin/keys`"""

from fastapi import APIRouter

from api.gateway import Gateway


def routes(gateway: Gateway) -> APIRouter:
    return APIRouter()
