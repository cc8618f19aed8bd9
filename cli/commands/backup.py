"""`baton backup FILE`"""

import argparse
import time
from pathlib import Path

from cli.backup.archive import writing
from cli.backup.contents import Kind, in_words
from cli.backup.losses import losses_since
from cli.backup.place import add_data_dir, with_redis
from cli.backup.saving import Saving
from shared import audit
from shared.errors import FatalError
from shared.redis.link import Link
from shared.settings import RedisSettings


def add_arguments(parser: argparse.ArgumentParser) -> list[argparse.ArgumentParser]:
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="Where to save it. An earlier backup there is replaced."
    )
    parser.add_argument("--force", action="store_true", help="Replace it even if it has data that Redis has lost.")
    add_data_dir(parser)
    return [parser]


def run(settings: RedisSettings, arguments: argparse.Namespace) -> None:
    checks_earlier = arguments.file.expanduser().exists() and not arguments.force

    async def save(link: Link) -> str:
        with writing(arguments.file, int(time.time())) as write:
            counts = await Saving(link, write).run()
            # A nightly backup of a Redis that has lost its data must not destroy the copy that could bring it back.
            if not any(counts[kind] for kind in (Kind.DEFINITIONS, Kind.KEYS, Kind.USAGE, Kind.FILE, Kind.BATCH)):
                raise FatalError("This Redis has no definitions, keys, usage, files or batches, so nothing was saved.")
            if checks_earlier and (lost := await losses_since(link, arguments.file)):
                raise FatalError(
                    f"{arguments.file} has data that this Redis lacks ({', '.join(lost)}), so it is left as it is. "
                    "`baton restore --merge` brings that back. Or else give another name, or --force."
                )
        await audit.record(link, audit.operator(), "backup", str(arguments.file), in_words(counts), is_quiet=True)
        return in_words(counts)

    if arguments.data_dir and not (arguments.data_dir.expanduser() / "redis").is_dir():
        raise FatalError(f"{arguments.data_dir} is not a data folder of `baton up`: it has no redis folder.")
    print(f"Saved {with_redis(settings, arguments, save)} to {arguments.file}.")
