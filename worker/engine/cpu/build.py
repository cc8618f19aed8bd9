"""Compiles the kernels for this processor, once, into the user's cache."""

import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from filelock import FileLock

from shared.errors import brief
from worker.engine.options import EngineOptions
from worker.engine.protocol import UnsupportedError

_SOURCES = Path(__file__).parent / "csrc"
_FLAGS = ["-O3", "-std=c++17", "-shared", "-fPIC", "-fopenmp", "-ffp-contract=fast", "-fno-strict-aliasing"]
# Seconds to wait for another process that is compiling the same library.
_LONGEST_WAIT = 120


def build(options: EngineOptions, *, bfloat16: bool) -> Path:
    """The path of the library. Its name covers the processor's features, so machines can share a cache."""
    compiler = _find_compiler()
    target = "-march=native"
    features = _predefined(*compiler, target)
    if options.simd == "avx2" and "__AVX512F__" in features:
        target = "-march=x86-64-v3"
    flags = [*_FLAGS, target, f"-DSTORE_BF16={int(bfloat16)}"]
    sources = [source.read_text(encoding="utf-8") for source in sorted(_SOURCES.iterdir())]
    digest = hashlib.sha256(repr((sorted(features.splitlines()), flags, sources)).encode()).hexdigest()
    library = options.cache_dir / "kernels" / f"{digest[:24]}.so"
    compile_once(_SOURCES / "kernels.cpp", flags, library)
    return library


def compile_once(source: Path, flags: list[str], library: Path) -> None:
    try:
        if library.exists():
            return
        library.parent.mkdir(parents=True, exist_ok=True)
        with _turn_at(library):
            if library.exists():
                return
            # It appears under its name only when it is whole.
            with tempfile.TemporaryDirectory(dir=library.parent) as folder:
                built = Path(folder) / library.name
                _run([*_find_compiler(), str(source), *flags, "-o", str(built)])
                built.replace(library)
    except OSError as error:
        raise UnsupportedError(f"the kernels cannot be saved ({brief(error)})") from error


@contextmanager
def _turn_at(library: Path) -> Iterator[None]:
    """Of workers that start together, one compiles. That only saves time, so a lock that fails is done without."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # It timed out, or the file system has no locks.
            stack.enter_context(FileLock(library.with_suffix(".lock"), timeout=_LONGEST_WAIT))
        yield


def _find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["g++"], ["clang++"], ["c++"]]:
        if shutil.which(command[0]):
            return command
    raise UnsupportedError("there is no C++ compiler (install g++, or set CXX)")


@cache
def _predefined(*compiler: str) -> str:
    """Its macros, which name its version and the processor's features."""
    return _run([*compiler, "-dM", "-E", "-x", "c++", os.devnull])


def _run(command: list[str]) -> str:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        cause = next((line for line in result.stderr.splitlines() if "error" in line), f"exit {result.returncode}")
        raise UnsupportedError(f"the C++ compiler failed ({cause.strip()[-200:]})")
    return result.stdout
