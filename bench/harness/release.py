"""The last release, unpacked beside the working tree and run on the same packages."""

import dataclasses
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from bench.harness.processes import BATON, Process
from bench.harness.stack import MODEL, Gateway, Stack, flags
from bench.harness.workers import Quirks

COMMIT = "5b129f9"
_PACKAGES = ("api", "bench", "cli", "shared", "worker")


class NoHistoryError(Exception):
    pass


def unpack(folder: Path) -> "Release":
    """Into a folder that it makes."""
    archive = subprocess.run(["git", "archive", COMMIT], cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        raise NoHistoryError(f"this checkout has no history, so the release {COMMIT} cannot be installed")
    folder.mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return Release(folder)


class Release:
    """Runs the source in a folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._environment = folder, {"PYTHONPATH": str(folder)}
        where = [sys.executable, "-P", "-c", "import api, cli, shared, worker; print(*cli.__path__, *worker.__path__)"]
        found = subprocess.check_output(where, env=self._environment, text=True)
        assert {Path(path).parent for path in found.split()} == {folder}

    def python(self, stack: Stack, code: str, *arguments: str) -> Process:
        return stack.run([sys.executable, "-P", "-c", code, *arguments], self._environment)

    def baton(self, stack: Stack, *words: str, forked: bool = False, **settings: Any) -> Process:
        """A forked one starts at once, even if it needs torch."""
        given = [*words, *flags({"redis_url": stack.redis_url} | settings)]
        return stack.fork(_run_baton, self.folder, given) if forked else stack.run([*BATON, *given], self._environment)

    def gateway(self, stack: Stack, **settings: Any) -> Gateway:
        process = self.baton(stack, "api", forked=False, **{"port": 0} | settings)
        return Gateway(process, int(process.wait_for_log(r"Listening on \S+ port (\d+)")[1]))

    def worker(
        self, stack: Stack, folder: Path, quirks: Quirks | None = None, name: str = MODEL, **settings: Any
    ) -> Process:
        """It is still loading when this returns."""
        settings = {"redis_url": stack.redis_url, "device": "cpu", "dtype": "float32", "threads": 1} | settings
        # Only those that are set, since the release does not know the newer ones.
        given = {name: value for name, value in dataclasses.asdict(quirks or Quirks()).items() if value}
        return stack.fork(_run_worker, self.folder, name, folder, given, settings)


def _run_worker(source: Path, name: str, folder: Path, quirks: dict[str, Any], settings: dict[str, Any]) -> None:
    workers = _import_from(source, "bench.harness.workers")
    workers.run_worker(name, folder, workers.Quirks(**quirks), settings)


def _run_baton(source: Path, words: list[str]) -> None:
    sys.argv = ["baton", *words]
    _import_from(source, "cli.main").main()


def _import_from(source: Path, name: str) -> Any:
    """In a fork that has imported torch already. Baton's own modules are forgotten, and read again from `source`."""
    for module in [module for module in sys.modules if module.partition(".")[0] in _PACKAGES]:
        del sys.modules[module]
    sys.path.insert(0, str(source))
    assert Path(str(import_module("worker.main").__file__)).is_relative_to(source)
    return import_module(name)
