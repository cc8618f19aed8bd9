"""Finds a program on PATH, or fetches conda-forge's build of it into the user's cache. No conda is needed."""

import asyncio
import logging
import shutil
from collections.abc import Callable
from pathlib import Path

from shared.errors import FatalError, brief, install_line
from shared.settings import cache_dir

logger = logging.getLogger(__name__)


def find_or_fetch(
    program: str, *alternatives: str, package: str | None = None, report: Callable[[str], None] | None = None
) -> Path:
    """`alternatives` will do if they are on PATH. The conda-forge `package` has the program's name, unless given."""
    if found := next(filter(None, map(shutil.which, (program, *alternatives))), None):
        return Path(found)
    package = package or program
    try:
        return fetch(package, package, report) / "bin" / program
    except FatalError as error:
        raise FatalError(f"{program} is not on PATH, and {error}.") from None


def fetch(spec: str, name: str, report: Callable[[str], None] | None = None, seconds: float | None = None) -> Path:
    """The folder, called `name`, that holds the package of this conda match spec and all that it needs."""
    prefix = cache_dir() / "programs" / name
    # Packages have their prefix written into them, so the folder cannot be made elsewhere and then renamed.
    finished = prefix / ".complete"
    if finished.exists():
        return prefix
    if report:
        report(f"fetching {name}")
    try:
        from filelock import FileLock

        prefix.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{prefix}.lock"):
            if not finished.exists():
                logger.info("Fetching %s from conda-forge, once.", name)
                shutil.rmtree(prefix, ignore_errors=True)  # What an interrupted attempt left.
                asyncio.run(asyncio.wait_for(_install(spec, prefix), seconds))
                finished.touch()
    except ImportError:
        raise FatalError(f"fetching {name} takes more packages ({install_line('all')})") from None
    except TimeoutError:
        raise FatalError(f"fetching {name} timed out") from None
    except Exception as error:
        raise FatalError(f"fetching {name} failed ({brief(error)})") from None
    return prefix


async def _install(spec: str, prefix: Path) -> None:
    from rattler import Gateway, VirtualPackage, install, solve

    downloads = cache_dir() / "downloads"
    records = await solve(
        ["conda-forge"], [spec], gateway=Gateway(downloads / "index"), virtual_packages=VirtualPackage.detect()
    )
    await install(records, prefix, cache_dir=downloads / "packages", show_progress=False)
