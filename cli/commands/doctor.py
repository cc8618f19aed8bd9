"""`baton doctor`"""

import argparse
import shutil
import sys
from collections.abc import Iterator

from cli.connection import UnreachableError, with_link
from cli.models import require_packages
from cli.redis_checks import Finding, examine
from shared.errors import FatalError
from shared.settings import RedisSettings, cache_dir

_GIB = 2**30


def run(settings: RedisSettings, _: argparse.Namespace) -> None:
    checks = {"Redis": _redis(settings)}
    try:
        require_packages("worker")
        checks |= {"Device": _device(), "Compiler": _compiler(), "Memory": _memory()}
    except FatalError as error:
        checks["Worker"] = iter([("note", f"This install can run a gateway, but no worker. {error}")])
    has_failed = False
    for subject, findings in checks.items():
        for verdict, text in findings:
            print(f"{verdict:5} {subject:9} {text}", flush=True)
            has_failed |= verdict == "FAIL"
    sys.exit(int(has_failed))


def _redis(settings: RedisSettings) -> Iterator[Finding]:
    try:
        yield from with_link(settings.redis_url, examine)
    except FatalError as error:
        if type(error) is UnreachableError and "redis_url" not in settings.model_fields_set:
            yield (
                "note",
                f"None answers at {settings.redis_url}. `baton up` starts one; to check another, give --redis-url.",
            )
        else:
            yield "FAIL", str(error)


def _device() -> Iterator[Finding]:
    import torch

    for index in range(torch.cuda.device_count()):
        free, total = torch.cuda.mem_get_info(index)
        name = torch.cuda.get_device_name(index)
        yield "ok", f"cuda:{index} is {name}, with {free / _GIB:.1f} of {total / _GIB:.1f} GiB free."
    if not torch.cuda.is_available():
        if shutil.which("nvidia-smi"):
            advice = "Check the driver, and install a CUDA build."
            yield "note", f"NVIDIA's tools are here, but torch {torch.__version__} sees no GPU. {advice}"
        yield "ok", f"The CPU, with {torch.backends.cpu.get_cpu_capability()}."


def _compiler() -> Iterator[Finding]:
    from worker.engine.cpu.build import build
    from worker.engine.options import EngineOptions
    from worker.engine.protocol import UnsupportedError

    try:
        build(EngineOptions(cache_dir=cache_dir()), bfloat16=True)
    except UnsupportedError as error:
        yield "note", f"A CPU worker will be several times slower, because {error}."
    else:
        yield "ok", "The CPU kernels compile for this processor."


def _memory() -> Iterator[Finding]:
    from worker.loading.hardware import available_cores, available_memory

    free = available_memory()
    summary = f"{free / _GIB:.1f} GiB are free, and {available_cores()} cores within reach."
    if free < 2 * _GIB:
        yield "FAIL", f"{summary} A worker needs about 2 GiB; free some, or raise the container's limit."
    else:
        billions = free * 0.6 / 2e9
        yield "ok", f"{summary} That holds about {billions:.0f}B parameters in 16 bits, or twice as many in int8."
