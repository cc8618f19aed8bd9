"""`baton up`"""

import argparse
import asyncio
from typing import TYPE_CHECKING

from api.http.listening import listen
from cli.assignment import BATON
from cli.flags import as_environment, flag_of, variable_of
from cli.models import OF_ONE_MODEL, Served, find_models, require_packages
from cli.supervisor import Child, Supervisor
from cli.welcome import reachable, welcome
from shared.errors import FatalError
from shared.models.files import scan_models_dir
from shared.queue.job_queue import JobQueue
from shared.redis.link import Link, RedisUnavailableError, RedisUnsuitableError
from shared.settings import DEFAULT_MODEL, UpSettings

if TYPE_CHECKING:
    from cli.embedded_redis import EmbeddedRedis


def run(settings: UpSettings, arguments: argparse.Namespace) -> None:
    require_packages("all")
    from cli.embedded_redis import EmbeddedRedis, outside_address  # They need the packages just checked for.

    given = _choose_models(arguments.models, settings)
    with listen(settings.host, settings.port) as listener:  # Fails now, not after a download, if the port is taken.
        settings.port = listener.getsockname()[1]
    is_shared, redis = settings.share or settings.share_address, None
    if "redis_url" not in settings.model_fields_set:
        address = str(settings.share_address or outside_address()) if is_shared else None
        redis = EmbeddedRedis(settings.data_dir, settings.redis_port, address)
        settings.redis_url = redis.url
    elif is_shared:
        raise FatalError("--share is for the embedded Redis. With a --redis-url, give `baton node` the same one.")
    supervisor = Supervisor()
    try:
        asyncio.run(_serve(settings, given, redis, supervisor))
    finally:
        supervisor.stop()


async def _serve(
    settings: UpSettings, given: list[Served], redis: "EmbeddedRedis | None", children: Supervisor
) -> None:
    from cli.embedded_redis import REDIS_ENVIRONMENT
    from cli.node.node import Node
    from cli.node.running import has_started, tend_until

    if redis:
        hint = f" Its log is {redis.log_file}."
        children.start(Child("Redis server", redis.command, REDIS_ENVIRONMENT, hint=hint, on_error=redis.recover))
        if not await tend_until(children, lambda: _answers(redis.url)):
            return
    else:
        await _answers(settings.redis_url)  # Refuses an unsuitable server. One that is down may start later.
    link = Link(settings.redis_url)
    node = Node(settings, link, children.start(), given)
    # The node is the one to watch the folder.
    environment = as_environment(settings) | {variable_of("models_dir"): ""}

    async def join() -> bool:
        return await has_started(node, owns_redis=bool(redis))

    async def is_ready() -> bool:
        return node.is_ready and await _listens(settings)

    try:
        has_joined = await join()  # First, so that the gateway knows every name from its first request.
        children.start(Child("gateway", [*BATON, "api"], environment, stop_timeout=settings.shutdown_grace + 3))
        if (has_joined or await tend_until(children, join)) and await tend_until(children, is_ready):
            # Not before, so that it takes no time from the loading of the models.
            children.start(Child("batch worker", [*BATON, "batch-worker"], environment, is_optional=True))
            model = next(iter(node.models), None)
            print(welcome(settings, model, await JobQueue(link, model).read_card() if model else {}, redis), flush=True)
        await tend_until(children)
    finally:
        await node.close()
        await link.close()


def _choose_models(given: list[str], settings: UpSettings) -> list[Served]:
    """Those that stay loaded here."""
    models = find_models(given or ([] if settings.models_dir else [DEFAULT_MODEL]), settings)
    if len({model.name for model in models}) < len(names := [model.name for model in models]):
        raise FatalError(f"Two models would share the name {max(names, key=names.count)}; use --workers for copies.")
    if own := [name for name in OF_ONE_MODEL if getattr(settings, name)]:
        in_folder = scan_models_dir(settings.models_dir)[0] if settings.models_dir else []
        if (count := len({*names, *(spec.name for spec in in_folder)})) > 1:
            raise FatalError(f"{flag_of(own[0])} belongs to one model, and {count} were given.")
    return models


async def _answers(url: str) -> bool:
    link = Link(url, quiet=True)
    try:
        await link.call("PING")
        await link.check_scripts()
    except RedisUnsuitableError:
        raise
    except RedisUnavailableError:
        return False
    finally:
        await link.close()
    return True


async def _listens(settings: UpSettings) -> bool:
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(reachable(settings.host), settings.port), 1)
    except OSError:
        return False
    writer.close()
    return True
