"""Keeps what g++ makes of the kernels from one run of the tests to the next, as ccache would."""

import hashlib
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from shared.settings import cache_dir
from worker.engine.cpu import build

_ROOT = bytes(Path(__file__).parents[4])
_KEPT_SECONDS = 7 * 24 * 3600
_run = build._run


def run_cached(command):
    """Stands in for `build._run`."""
    if command[-2] != "-o":
        return _run(command)
    shutil.copy(compiled(command[:-2]), command[-1])
    return ""


def compiled(command):
    """The file that a command writes, once it is given an `-o`."""
    kept = cache_dir() / "test-builds" / _digest(command)
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=kept.parent) as folder:  # It appears only when it is whole.
            _run([*command, "-o", f"{folder}/built"])
            Path(folder, "built").replace(kept)
    kept.touch()
    for other in kept.parent.iterdir():
        with suppress(OSError):  # Another run may be removing it too.
            if other.stat().st_mtime < time.time() - _KEPT_SECONDS:
                other.unlink()
    return kept


def _digest(command):
    """Of the flags, the source with every header, and the tools' versions. `-v` also spells out `-march=native`."""
    digest = hashlib.sha256()
    for question in ([*command, "-E", "-v"], ["as", "--version"], ["ld", "--version"]):
        answer = subprocess.run(question, capture_output=True, check=False)  # Compiling will say what is wrong.
        # Where the checkout is changes only the file names in messages.
        digest.update((" ".join(question).encode() + answer.stdout + answer.stderr).replace(_ROOT, b""))
    return digest.hexdigest()[:24]
