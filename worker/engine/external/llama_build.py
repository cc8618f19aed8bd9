"""Which llama-server to run, and how it comes to use the processor's vector instructions.

conda-forge builds llama.cpp without them. Its package of Ollama has the same inner loops, ggml's, built once for each
kind of processor. llama_kernels.cpp makes the one call the other.
"""

import hashlib
import logging
import os
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from shared.errors import FatalError
from shared.settings import cache_dir
from shared.system.programs import fetch, find_or_fetch
from worker.engine.cpu.build import compile_once
from worker.engine.protocol import Report, UnsupportedError

logger = logging.getLogger(__name__)

# What /proc/cpuinfo calls the instructions that matter most, and what llama.cpp calls them.
_VECTOR_INSTRUCTIONS = {"avx2": "AVX2", "avx512f": "AVX512"}
_KERNELS = "ollama ==0.24.0[sha256=e392b5db5354c3e8870faf8585141b164b55049af3cbd5cc3bbfe4c30bac35a9]"
# The server works without them, so a network that does not answer must not keep it from starting.
_KERNELS_PATIENCE = 120.0
_BRIDGE = Path(__file__).with_name("llama_kernels.cpp")
_ABOUT_ATTENTION = {"-fa", "--flash-attn", "LLAMA_ARG_FLASH_ATTN", "-ctv", "--cache-type-v", "LLAMA_ARG_CACHE_TYPE_V"}


@dataclass(frozen=True)
class LlamaBuild:
    program: Path
    # Variables that it must be started with.
    environment: dict[str, str] = field(default_factory=dict)
    # Why it is slow on a CPU, as a sentence for the operator.
    fallback: str = ""

    def cpu_arguments(self, given: list[str]) -> list[str]:
        """Flash attention's loops are inlined, so the kernels cannot replace them, and it slows a long reply down
        several times. It is left on if the operator's arguments choose it, or a type of cache that needs it."""
        is_chosen = not _ABOUT_ATTENTION.isdisjoint([*(word.replace("_", "-") for word in given), *os.environ])
        return ["--flash-attn", "off"] if self.environment and not is_chosen else []


def find_program(report: Report) -> Path:
    return find_or_fetch("llama-server", package="llama.cpp", report=report)


def find_build(report: Report) -> LlamaBuild:
    """One on PATH is run as it is."""
    program = find_program(report)
    is_fetched = not shutil.which("llama-server")
    info = next((line for line in _start_empty(program, {}) if "system_info" in line), "")
    unused = unused_instructions(info, _processor_features())
    # If it does not say what it uses, the operator's own build is trusted, and conda-forge's is known to use none.
    if not (unused and (info or is_fetched)):
        return LlamaBuild(program)
    remedy = "Replace it with a build for this processor, or take it off PATH so that Baton fetches one."
    if is_fetched:
        try:
            return LlamaBuild(program, _with_kernels(program, report))
        except (UnsupportedError, FatalError) as error:
            remedy = f"Baton cannot give it faster kernels: {str(error).rstrip('.')}."
    problem = f"{program} does not use the processor's {' or '.join(unused)}"
    return LlamaBuild(program, fallback=f"{problem}, so on a CPU it is slower than it could be. {remedy}")


def unused_instructions(system_info: str, features: list[str]) -> list[str]:
    return [
        name for flag, name in _VECTOR_INSTRUCTIONS.items() if flag in features and f"{name} = 1" not in system_info
    ]


def _with_kernels(program: Path, report: Report) -> dict[str, str]:
    """The variables that preload them, once `program` has been seen to start with those."""
    digest = hashlib.sha256(_BRIDGE.read_bytes()).hexdigest()
    bridge = cache_dir() / "kernels" / f"llama-{digest[:24]}.so"
    compile_once(_BRIDGE, ["-O2", "-std=c++17", "-shared", "-fPIC", "-ldl"], bridge)
    variants = fetch(_KERNELS, "ggml-kernels", report, _KERNELS_PATIENCE) / "lib" / "ollama"
    # LD_PRELOAD cannot hold a path with a space in it, so the folder is given apart.
    searched = {"LD_PRELOAD": bridge.name, "LD_LIBRARY_PATH": str(bridge.parent)}
    environment = {name: ":".join(filter(None, [ours, os.environ.get(name)])) for name, ours in searched.items()}
    environment["GGML_VARIANTS_FOLDER"] = str(variants)
    lines = _start_empty(program, environment)
    if not (in_use := [line for line in lines if line.startswith("kernels in use: ")]):
        causes = (line.removeprefix("kernels failed: ") for line in lines if line.startswith("kernels failed: "))
        raise UnsupportedError(next(causes, "it does not start with them"))
    logger.info("llama-server has ggml's %s.", in_use[0])
    return environment


def _start_empty(program: Path, environment: Mapping[str, str]) -> list[str]:
    """The log of a verbose run, which ends at once because its model is empty. The real run cannot be verbose: older
    builds then log every token."""
    with tempfile.TemporaryDirectory(prefix="baton-") as folder, suppress(subprocess.TimeoutExpired):
        run = subprocess.run(
            [program, "--verbose", "--model", os.devnull, "--device", "none", "--host", f"{folder}/llama.sock"],
            # These could silence the log, or name a model to download.
            env={name: value for name, value in {**os.environ, **environment}.items() if not name.startswith("LLAMA_")},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=30,
            check=False,
        )
        return run.stdout.decode(errors="replace").splitlines()
    return []


def _processor_features() -> list[str]:
    info = Path("/proc/cpuinfo")
    return info.read_text().split() if info.exists() else []
