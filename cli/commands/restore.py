"""`baton restore FILE`"""

import argparse
from functools import partial
from pathlib import Path

from cli.backup.archive import Archive, reading
from cli.backup.contents import Kind, in_words, is_known
from cli.backup.place import add_data_dir, with_redis
from cli.backup.restoring import Restoring, signs_of_use
from shared import audit
from shared.errors import FatalError, RedisCallError
from shared.redis.link import Link
from shared.settings import RedisSettings
from shared.times import show_moment


def add_arguments(parser: argparse.ArgumentParser) -> list[argparse.ArgumentParser]:
    parser.add_argument("file", type=Path, metavar="FILE", help="What `baton backup` wrote.")
    parser.add_argument("--merge", action="store_true", help="Add to a Redis that has data. What it has stays.")
    add_data_dir(parser)
    return [parser]


def run(settings: RedisSettings, arguments: argparse.Namespace) -> None:
    with reading(arguments.file, is_known) as archive:
        done = with_redis(settings, arguments, partial(_restore, archive=archive, arguments=arguments))
    print(f"Restored {in_words(done.restored)} from the backup of {show_moment(archive.made_at)}.")
    for reason, counts in (("Already here, and left as they are", done.kept), ("Expired since", done.expired)):
        if (words := in_words(counts)) != "nothing":
            print(f"{reason}: {words}.")
    for note in done.notes:
        print(note)
    if done.restored[Kind.KEYS]:
        print("A key that was revoked or rotated after that time is back as it was then: check `baton keys list`.")


async def _restore(link: Link, archive: Archive, arguments: argparse.Namespace) -> Restoring:
    if not arguments.merge and (found := await signs_of_use(link)):
        raise FatalError(
            f"This Redis already has data ({', '.join(found)}), so nothing was restored. "
            "--merge adds what it lacks, and keeps what it has."
        )
    await link.call("PING")  # A server that cannot be reached is no restore that stopped halfway.
    restoring = Restoring(link)
    try:
        await restoring.run(archive.pieces())
    except RedisCallError as error:
        raise FatalError(f"{error}. The restore is not complete; run it again with --merge to finish it.") from None
    details = f"{in_words(restoring.restored)}, as of {show_moment(archive.made_at)}"
    await audit.record(link, audit.operator(), "restore", str(arguments.file), details, is_quiet=True)
    return restoring
