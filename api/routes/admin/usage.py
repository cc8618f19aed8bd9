"""`/v1/admin/usage`"""

from fastapi import APIRouter

from api.gateway import Gateway


def routes(gateway: Gateway) -> APIRouter:
    return APIRouter()
