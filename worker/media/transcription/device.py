"""Where CTranslate2 runs."""

import ctypes
from importlib.metadata import distributions

import ctranslate2

from shared.errors import FatalError
from worker.engine.fallbacks import Fallbacks

# CTranslate2 opens this at its first product. A build of torch for CUDA 13 brings only the next version.
_CUBLAS, _CUBLAS_PACKAGE = "libcublas.so.12", "nvidia-cublas-cu12"


def choose_device(asked: str, fallbacks: Fallbacks) -> tuple[str, int]:
    """CTranslate2's device and its index, for --device."""
    kind, _, index = asked.partition(":")
    has_gpu = kind != "cpu" and ctranslate2.get_cuda_device_count() > 0
    if has_gpu and not _opens_cublas():
        cause = f"CTranslate2 needs {_CUBLAS} (install it with: pip install {_CUBLAS_PACKAGE})"
        if kind != "auto":
            raise FatalError(f"--device is {asked}, but {cause}.")
        fallbacks.add("the GPU", cause)
        return "cpu", 0
    if kind == "auto":
        return "cuda" if has_gpu else "cpu", 0
    return kind, int(index or 0)


def _opens_cublas() -> bool:
    """pip puts it where the system does not look. Once it is open, CTranslate2 finds it by its name."""
    files = (file for package in distributions(name=_CUBLAS_PACKAGE) for file in package.files or ())
    try:
        ctypes.CDLL(next((str(file.locate()) for file in files if file.name == _CUBLAS), _CUBLAS))
    except OSError:
        return False
    return True
