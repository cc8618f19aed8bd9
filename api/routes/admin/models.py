"""`/v1/admin/models`"""

from fastapi import APIRouter

from api.gateway import Gateway


def routes(gateway: Gateway) -> APIRouter:
    return APIRouter()
