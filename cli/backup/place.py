"""The Redis that a backup comes from or goes to: one that is running, or the data folder of a stopped `baton up`."""

import argparse
import os
import signal
import subprocess
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import platformdirs

from cli.connection import RefusedError, UnreachableError, with_link
from cli.models import require_packages
from shared.errors import FatalError
from shared.redis.link import Link
from shared.settings import RedisSettings
from shared.system.children import dying_with_parent

T = TypeVar("T")


def add_data_dir(parser: argparse.ArgumentParser) -> None:
    text = "The data folder of a `baton up` that is stopped, in place of --redis-url."
    parser.add_argument("--data-dir", type=Path, metavar="DIR", help=text)


def with_redis(settings: RedisSettings, arguments: argparse.Namespace, work: Callable[[Link], Awaitable[T]]) -> T:
    if arguments.data_dir:
        if "redis_url" in vars(arguments):
            raise FatalError("Give --data-dir or --redis-url, not both.")
        with _embedded(arguments.data_dir) as url:
            return with_link(url, work)
    try:
        return with_link(settings.redis_url, work)
    except UnreachableError as error:
        if isinstance(error, RefusedError) or "redis_url" in settings.model_fields_set:
            raise
        raise FatalError(
            f"{error} While it is stopped, add --data-dir {platformdirs.user_data_path('baton')}"
        ) from None


@contextmanager
def _embedded(data_dir: Path) -> Iterator[str]:
    """Runs the folder's server for the moment, on a port of its own, and gives its URL."""
    require_packages("all")
    from filelock import Timeout  # These need the packages just checked for.

    from cli.embedded_redis import REDIS_ENVIRONMENT, EmbeddedRedis

    try:
        redis = EmbeddedRedis(data_dir, 0)
    except FatalError as error:
        if isinstance(error.__context__, Timeout):
            raise FatalError(f"`baton up` is running on {data_dir}, so give its --redis-url instead.") from None
        raise
    for _ in range(2):  # The second time, its data has been repaired.
        server = subprocess.Popen(
            redis.command,
            env=os.environ | REDIS_ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            preexec_fn=dying_with_parent(signal.SIGTERM),
        )
        try:
            if _comes_up(server, redis.url):
                yield redis.url
                break
        finally:
            server.terminate()  # It writes what it has to the disk first.
            server.wait()
        redis.recover()
    if server.returncode:
        raise FatalError(f"The Redis server of {data_dir} failed. Its log is {redis.log_file}.")


def _comes_up(server: "subprocess.Popen[bytes]", url: str) -> bool:
    while server.poll() is None:
        try:
            with_link(url, lambda link: link.call("DBSIZE"))
        except UnreachableError:  # It is still loading.
            time.sleep(0.05)
        else:
            return True
    return False
