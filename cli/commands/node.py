"""`baton node`"""

import argparse
import asyncio
import logging

from cli.flags import flag_of
from cli.models import OF_ONE_MODEL, require_packages
from cli.supervisor import Supervisor
from shared.errors import FatalError
from shared.redis.link import Link
from shared.settings import NodeSettings

logger = logging.getLogger(__name__)


def run(settings: NodeSettings, _: argparse.Namespace) -> None:
    require_packages("worker")
    if own := [name for name in ("name", *OF_ONE_MODEL) if getattr(settings, name)]:
        raise FatalError(
            f"{flag_of(own[0])} belongs to one model, and a node serves all; give it to `baton models set`."
        )
    if settings.models_dir and not settings.models_dir.is_dir():
        raise FatalError(f"--models-dir is {settings.models_dir}, which is not a folder.")
    supervisor = Supervisor()
    try:
        asyncio.run(_serve(settings, supervisor))
    finally:
        supervisor.stop()


async def _serve(settings: NodeSettings, supervisor: Supervisor) -> None:
    from cli.node.node import Node  # These need the packages just checked for.
    from cli.node.running import has_started, tend_until

    link = Link(settings.redis_url)
    node = Node(settings, link, supervisor.start())
    try:
        if await tend_until(supervisor, lambda: has_started(node)):
            logger.info("Joined as %s. The fleet's models: %s.", node.id, ", ".join(node.models) or "none yet")
            await tend_until(supervisor)
    finally:
        await node.close()
        await link.close()
