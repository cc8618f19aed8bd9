"""The last release, beside the working tree and on the same packages."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from bench.harness.processes import BATON
from bench.harness.stack import Gateway, flags

COMMIT = "5b129f9"
ROOT = Path(__file__).parents[2]
_WORKER = """
import json, pathlib, sys
from bench.harness.workers import Quirks, run_worker
name, folder, step_seconds, settings = json.loads(sys.argv[1])
run_worker(name, pathlib.Path(folder), Quirks(step_seconds), settings)
"""


class Release:
    def __init__(self, folder):
        self.folder, self._environment = folder, {"PYTHONPATH": str(folder)}

    def python(self, stack, code, *arguments):
        return stack.run([sys.executable, "-P", "-c", code, *arguments], self._environment)

    def baton(self, stack, *words, **settings):
        return stack.run([*BATON, *words, *flags({"redis_url": stack.redis_url} | settings)], self._environment)

    def gateway(self, stack, **settings):
        process = self.baton(stack, "api", port=0, **settings)
        return Gateway(process, int(process.wait_for_log(r"Listening on \S+ port (\d+)")[1]))

    def worker(self, stack, folder, step_seconds=0, name="tiny", **settings):
        """It is still loading when this returns."""
        settings = {"redis_url": stack.redis_url, "device": "cpu", "dtype": "float32", "threads": 1} | settings
        return self.python(stack, _WORKER, json.dumps([name, str(folder), step_seconds, settings]))


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout has no history, so the release {COMMIT} cannot be installed")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    where = [sys.executable, "-P", "-c", "import api, cli, shared, worker; print(*cli.__path__, *worker.__path__)"]
    found = subprocess.check_output(where, env={"PYTHONPATH": str(folder)}, text=True)
    assert {Path(path).parent for path in found.split()} == {folder}
    return Release(folder)
