"""Finds a program on PATH, or fetches conda-forge's build of it into the user's cache. No conda is needed."""

import asyncio
import logging
import shutil
from pathlib import Path

from shared.errors import FatalError, brief, install_line
from shared.settings import cache_dir

logger = logging.getLogger(__name__)


def find_or_fetch(program: str, *alternatives: str, package: str | None = None) -> Path:
    """`alternatives` will do if they are on PATH. The conda-forge `package` has the program's name, unless given."""
    if found := next(filter(None, map(shutil.which, (program, *alternatives))), None):
        return Path(found)
    package = package or program
    prefix = cache_dir() / "programs" / package
    finished = prefix / ".complete"
    if not finished.exists():
        try:
            from filelock import FileLock

            prefix.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{prefix}.lock"):
                if not finished.exists():
                    logger.info("Fetching %s from conda-forge, once.", package)
                    asyncio.run(_install(package, prefix))
                    finished.touch()
        except ImportError:
            message = f"{program} is not on PATH. Install it, or let Baton fetch it: {install_line('all')}"
            raise FatalError(message) from None
        except Exception as error:
            raise FatalError(
                f"{program} is not on PATH, and fetching it failed ({brief(error)}); install it."
            ) from None
    return prefix / "bin" / program


async def _install(package: str, prefix: Path) -> None:
    from rattler import Gateway, VirtualPackage, install, solve

    downloads = cache_dir() / "downloads"
    records = await solve(
        ["conda-forge"], [package], gateway=Gateway(downloads / "index"), virtual_packages=VirtualPackage.detect()
    )
    await install(records, prefix, cache_dir=downloads / "packages", show_progress=False)
