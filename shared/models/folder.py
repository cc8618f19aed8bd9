"""Keeps the definitions in Redis equal to the files in `--models-dir`."""

from shared.redis.link import Link
from shared.settings import GatewaySettings


async def watch_models_dir(link: Link, settings: GatewaySettings) -> None:
    pass
